"""The native nets of one model: one for each variant that its input shapes have needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fdhw.errors import InputError
from fdhw.paddle_mobile.allow_list.checked_program import Run
from fdhw.paddle_mobile.library import Library
from fdhw.paddle_mobile.model import PreparedModel, Variant
from fdhw.paddle_mobile.predictor import PathLike, Predictor
from fdhw.shapes import Shape

MAX_NETS = 4  # each has a copy of the weights
MAX_SHAPES = 256


class Predictors:
    """Keeps the nets and the input shapes that were used last. Its owner takes turns."""

    def __init__(self, library: Library, device: str) -> None:
        self.prepared: PreparedModel | None = None
        self._library, self._device = library, device
        self._threads: int | None = None
        self._cl_path: PathLike | None = None
        # Both end with the latest. One net may have nothing loaded yet.
        self._runs: dict[tuple[Shape, ...], tuple[Predictor, Run]] = {}
        self._nets = [Predictor(library, device)]

    def destroy(self) -> None:
        self.prepared = None
        self._runs.clear()
        while self._nets:
            self._nets.pop().destroy()

    def set_threads(self, count: int) -> None:
        for net in self._nets:
            net.set_threads(count)
        self._threads = count

    def set_cl_path(self, path: PathLike) -> None:
        if self.prepared is not None and self._device == "opencl":
            raise InputError("cl_path must be set before the model is loaded")
        self._nets[0].set_cl_path(path)
        self._cl_path = path

    def load(self, prepared: PreparedModel) -> None:
        """Take a model. If its rules need sizes, the library first sees it in ``for_shapes``."""
        if prepared.general is not None:
            self._nets[0].load(prepared.model, prepared.general, prepared.options)
        # Later nets are loaded from its bytes, since the files may have changed by then.
        prepared.model = replace(prepared.model, program_path=None, parameter_path=None)
        self.prepared = prepared

    def require_model(self) -> PreparedModel:
        if self.prepared is None:
            raise InputError("this net has no model: call load or load_memory first")
        return self.prepared

    def for_shapes(self, shapes: Sequence[Shape]) -> Predictor:
        """Return a net that is ready for inputs of these shapes, or raise ``InputError``."""
        key = tuple(shapes)
        if (found := self._runs.pop(key, None)) is None:
            variant, run = self.require_model().variant_for(key)
            found = self._net_for(variant), run
        if len(self._runs) >= MAX_SHAPES:
            del self._runs[next(iter(self._runs))]
        self._runs[key] = net, run = found
        self._nets.sort(key=lambda each: each is net)
        net.reshape(key, run)
        return net

    def _net_for(self, variant: Variant) -> Predictor:
        for net in self._nets:
            if net.variant is not None and (net.variant is variant or net.variant.equals(variant)):
                return net
        if (blank := next((net for net in self._nets if net.variant is None), None)) is None:
            if len(self._nets) >= MAX_NETS:
                oldest = self._nets[0]
                self._runs = {
                    key: each for key, each in self._runs.items() if each[0] is not oldest
                }
                self._nets.pop(0).destroy()
            self._nets.append(blank := Predictor(self._library, self._device))
        if self._threads is not None:
            blank.set_threads(self._threads)
        if self._cl_path is not None:
            blank.set_cl_path(self._cl_path)
        prepared = self.require_model()
        blank.load(prepared.model, variant, prepared.options)
        return blank
