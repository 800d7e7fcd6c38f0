"""``paddle_mobile::wrap::Net``, with every call checked before the library sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fdhw import casting
from fdhw.errors import InputError
from fdhw.formats.fluid_files import read_model
from fdhw.host import HostArray, as_host_array, cleaned
from fdhw.info import TensorInfo
from fdhw.paddle_mobile.checked_program import CheckedProgram
from fdhw.paddle_mobile.library import Library, find_library
from fdhw.paddle_mobile.options import LoadOptions
from fdhw.paddle_mobile.predictor import FLOAT32, PathLike, Predictor
from fdhw.resources import SerialResource
from fdhw.shapes import ShapeLike, reshaped
from fdhw.sources import Source


class Net(SerialResource):
    """One model on the CPU or on OpenCL. Load it once, then feed, predict and fetch.

    A model or a shape that the library would compute wrongly is refused.
    """

    noun = "net"

    def __init__(
        self, device: Literal["cpu", "opencl"] = "cpu", *, library: PathLike | Library | None = None
    ) -> None:
        if not isinstance(device, str) or device not in ("cpu", "opencl"):
            raise InputError(f'device must be "cpu" or "opencl", not {device!r}')
        self.device = device
        self.library = library if isinstance(library, Library) else find_library(library)
        self._fed: dict[str, HostArray] = {}
        self._predicted = False
        self._predictor = Predictor(self.library, device)
        super().__init__()

    @property
    def loaded(self) -> bool:
        """Whether a model is loaded."""
        return self._predictor.loaded and not self.closed

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What the loaded model takes, in order."""
        return self._loaded().checked.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """What the loaded model gives, in order."""
        return self._loaded().checked.outputs

    def set_thread_num(self, count: int) -> None:
        """Let a prediction use up to ``count`` threads. A build without OpenMP uses one."""
        with self.exclusively():
            self._predictor.set_threads(count)

    def set_cl_path(self, path: PathLike) -> None:
        """Name the folder that holds ``cl_kernel``. Only a process's first choice counts."""
        with self.exclusively():
            self._predictor.set_cl_path(path)

    def load(
        self,
        model: PathLike,
        params: PathLike | None = None,
        *,
        optimize: bool = False,
        quantification: bool = False,
        batch_size: int = 1,
        lod_mode: bool = True,
    ) -> None:
        """Load a folder, or a program's file and its parameters' file."""
        self._load(model, params, optimize, quantification, batch_size, lod_mode)

    def load_memory(
        self,
        model: bytes | bytearray | memoryview,
        params: bytes | bytearray | memoryview = b"",
        *,
        optimize: bool = False,
        quantification: bool = False,
        batch_size: int = 1,
        lod_mode: bool = True,
    ) -> None:
        """Load a program and its combined parameters, whose buffers are free again on return."""
        self._load(model, params, optimize, quantification, batch_size, lod_mode)

    def feed(self, name: str, array: object) -> None:
        """Give an input for the predictions to come. A clean array is borrowed, not copied."""
        with self.exclusively():
            self._fed[name] = self._admit(_place("input", self.inputs, name), array)

    def predict(self, array: object = None) -> None:
        """Run on what was fed, or on ``array`` if the model has one input."""
        with self.exclusively():
            predictor = self._loaded()
            if array is not None:
                self.feed(_only("input", self.inputs, "feed each by name").name, array)
            if missing := [info.name for info in self.inputs if info.name not in self._fed]:
                raise InputError(f"input {missing[0]!r} was not fed")
            arrays = [self._fed[info.name] for info in self.inputs]
            predictor.reshape([each.shape for each in arrays])
            self._predicted = False
            if array is None:
                predictor.infer(arrays, ())
            else:
                predictor.predict_tensor(arrays[0])
            self._predicted = True

    def predict_vector(self, values: object, dims: ShapeLike | None = None) -> HostArray:
        """Run a model of one input and one output on ``values``, and return the flat result."""
        with self.exclusively():
            predictor = self._loaded()
            name = _only("input", self.inputs, "use feed and predict").name
            _only("output", self.outputs, "use predict and fetch")
            if isinstance(values, list | tuple):
                values = _from_list(values)
            if dims is not None:
                flat = as_host_array(values, f"input {name!r}")
                values = flat.reshape(reshaped(flat.shape, dims))
            array = self._admit(0, values)
            predictor.reshape([array.shape])
            self._predicted = False
            result = predictor.predict_vector(array)
            self._predicted = True
            return result

    def fetch(self, name: str) -> HostArray:
        """Return a copy of an output of the last prediction."""
        with self.exclusively():
            place = _place("output", self.outputs, name)
            if not self._predicted:
                raise InputError(f"output {name!r} has no value until a prediction has succeeded")
            return self._loaded().fetch(place)

    def _load(self, source: object, params: object, *flags: object) -> None:
        options = LoadOptions(**dict(zip(LoadOptions.declared(), flags, strict=True)))  # type: ignore[arg-type]
        with self.exclusively():
            if self.loaded:
                raise InputError(
                    "this net has a model loaded already, and would keep it; make a new Net"
                )
            source = Source(source)
            model = read_model(source, params, quantised=options.quantification)
            self._predictor.load(model, CheckedProgram(model.program, options, str(source)))

    def _admit(self, place: int, value: object) -> HostArray:
        what = f"input {self.inputs[place].name!r}"
        array = as_host_array(value, what)
        if array.dtype.kind != "f" or array.dtype.itemsize != 4:
            raise InputError(f"{what} has dtype {array.dtype}, but paddle-mobile takes float32")
        self._loaded().checked.check_input(place, array.shape)
        # A view of its own, so that the caller cannot change the shape that was checked.
        return cleaned(array, FLOAT32).view()

    def _loaded(self) -> Predictor:
        self.check_open()
        if not self._predictor.loaded:
            raise InputError("this net has no model: call load or load_memory first")
        return self._predictor

    def on_release(self) -> None:
        self._predictor.destroy()
        self._fed.clear()


def _place(role: str, infos: Sequence[TensorInfo], name: object) -> int:
    names = [info.name for info in infos]
    if not isinstance(name, str) or name not in names:
        raise InputError(
            f"there is no {role} {name!r}; the model has {', '.join(map(repr, names))}"
        )
    return names.index(name)


def _only(role: str, infos: Sequence[TensorInfo], advice: str) -> TensorInfo:
    if len(infos) != 1:
        raise InputError(f"the model has {len(infos)} {role}s: {advice}")
    return infos[0]


def _from_list(values: Sequence[object]) -> HostArray:
    try:
        array = np.array(values)
    except ValueError as error:
        raise InputError(f"the values are not an array: {error}") from None
    info = TensorInfo("values", None, FLOAT32)
    casting.check_castable(array.dtype, info, "the values")
    return casting.cast(array, FLOAT32, "the values")
