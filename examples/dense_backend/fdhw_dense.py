"""Dense layers from a ``.npz`` file, as a backend: ``fdhw.load("model.npz")``.

The file has ``dense_0``, ``bias_0``, ``dense_1``, ``bias_1`` and so on, in that order. A ReLU
follows each layer but the last.
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

import fdhw


class DenseBackend(fdhw.Backend):
    """Runs a multilayer perceptron with numpy."""

    name = "dense"

    def __init__(self, source: object, *, device: str = "cpu", cast: bool = False) -> None:
        if device != "cpu":
            raise fdhw.InputError(f"this backend's only device is 'cpu', not {device!r}")
        file = fdhw.Source(source)
        try:
            with np.load(io.BytesIO(file.content())) as arrays:
                self._layers = [
                    (arrays[f"dense_{n}"].astype("float32"), arrays[f"bias_{n}"].astype("float32"))
                    for n in range(len(arrays) // 2)
                ]
            (width, _), (_, classes) = self._layers[0][0].shape, self._layers[-1][0].shape
            self._compute(np.zeros((1, width), "float32"))  # the layers must fit each other
        except (ValueError, LookupError, EOFError, zipfile.BadZipFile) as error:
            raise fdhw.ModelError(f"{file} does not hold dense layers: {error}") from error
        self._interface: dict[str, Any] = {
            "inputs": [fdhw.TensorInfo("features", (-1, width), "float32")],
            "outputs": [fdhw.TensorInfo("logits", (-1, classes), "float32")],
            "cast": cast,
        }
        super().__init__(**self._interface)

    @classmethod
    def recognizes(cls, source: fdhw.Source) -> bool:
        head = source.head()
        return head.startswith(b"PK") and b"dense_0.npy" in head  # a zip names its first entry

    def on_infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Any]:
        return [self._compute(inputs[0])]

    def on_clone(self) -> DenseBackend:
        twin = self.blank_clone()  # the weights are only read, so clones share them
        fdhw.Backend.__init__(twin, **self._interface)
        return twin

    def on_close(self) -> None:
        del self._layers

    def _compute(self, x: np.ndarray) -> np.ndarray:
        for place, (weight, bias) in enumerate(self._layers):
            x = (np.maximum(x, 0) if place else x) @ weight + bias
        return x
