"""An ONNX model, kept so that it can be built again later."""

from __future__ import annotations

import hashlib
from pathlib import Path, PurePosixPath

from fdhw.errors import ModelError
from fdhw.formats import onnx
from fdhw.sources import Source


class OnnxSource:
    """A private copy of the model's bytes. External weights stay on disk, and are watched."""

    def __init__(self, source: Source) -> None:
        self.title = str(source)
        self.data = bytes(source.content())
        self.file = onnx.read(memoryview(self.data), self.title)
        self.path = None if source.path is None else source.path.absolute()
        for info in self.file.inputs:
            if info.shape is None:  # TensorRT's parser would take it for a scalar
                raise ModelError(f"input {info.name!r} of {self.title} declares no tensor shape")
        self._weights = [self._locate(name) for name in self.file.weight_files]
        self._stamps = self._stamp_weights()

    def digest(self) -> str:
        """Return a hash of the model and its weights."""
        return "+".join([hashlib.sha256(self.data).hexdigest(), *map(file_digest, self._weights)])

    def check_unchanged(self) -> None:
        """Refuse to go on with weights other than those that were loaded."""
        if self._stamp_weights() != self._stamps:
            raise ModelError(f"the weights of {self.title} have changed on disk: load it again")

    def _locate(self, name: str) -> Path:
        if self.path is None:
            raise ModelError(f"{self.title} keeps weights in {name!r}, so load it by its path")
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or "\0" in name:
            raise ModelError(f"{self.title} names weights outside its own folder: {name!r}")
        return self.path.parent / relative

    def _stamp_weights(self) -> list[tuple[int, int]]:
        stamps = []
        for path in self._weights:
            if not path.is_file():
                raise ModelError(f"{self.title} needs the weight file {path}, which is missing")
            status = path.stat()
            stamps.append((status.st_size, status.st_mtime_ns))
        return stamps


def file_digest(path: Path) -> str:
    """Return a file's SHA-256."""
    return hashlib.sha256(Source(path).content()).hexdigest()
