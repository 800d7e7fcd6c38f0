"""``paddle_mobile::wrap::Net``, with every call checked before the library sees it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fdhw import casting
from fdhw.errors import InputError, ModelError, UnavailableError
from fdhw.formats.fluid_files import Model, read_model
from fdhw.host import HostArray, as_host_array, cleaned
from fdhw.info import TensorInfo
from fdhw.options import integer
from fdhw.paddle_mobile.library import Library, find_library
from fdhw.paddle_mobile.plan import LoadOptions, Plan
from fdhw.paddle_mobile.session import FLOAT32, Session
from fdhw.paddle_mobile.steering import steered
from fdhw.resources import SerialResource
from fdhw.shapes import ShapeLike, reshaped
from fdhw.sources import Source

PathLike = str | os.PathLike[str]
MAX_THREADS = 1024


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
        self._session: Session | None = None
        self._fed: dict[str, HostArray] = {}
        self._predicted = False
        lib, made = self.library.lib, self.library.ffi.new("pm_net **")
        code = lib.PM_CPU if device == "cpu" else lib.PM_OPENCL
        self._check("Net", lib.pm_create(self.library.handle, code, made))
        self._handle = made[0]
        super().__init__()

    @property
    def loaded(self) -> bool:
        """Whether a model is loaded."""
        return self._session is not None

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What the loaded model takes, in order."""
        return self._require_session().plan.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """What the loaded model gives, in order."""
        return self._require_session().plan.outputs

    def set_thread_num(self, count: int) -> None:
        """Let a prediction use up to ``count`` threads. A build without OpenMP uses one."""
        count = integer("threads", count, 1, MAX_THREADS)
        with self.exclusively():
            if self.device != "cpu":
                raise InputError('threads is an option of device="cpu"')
            self._check("SetThreadNum", self.library.lib.pm_set_threads(self._handle, count))

    def set_cl_path(self, path: PathLike) -> None:
        """Name the folder that holds ``cl_kernel``. Only a process's first choice counts."""
        with self.exclusively():
            if self.device != "opencl":
                raise InputError('cl_path is an option of device="opencl"')
            if self.loaded:
                raise InputError("cl_path must be set before the model is loaded")
            if not isinstance(path, str | os.PathLike) or not os.path.isdir(path):
                raise InputError(f"cl_path must be a folder, not {path!r}")
            status = self.library.lib.pm_set_cl_path(self._handle, _absolute(path))
            self._check("SetCLPath", status)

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
        self._read(model, params, LoadOptions(optimize, quantification, batch_size, lod_mode))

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
        self._read(model, params, LoadOptions(optimize, quantification, batch_size, lod_mode))

    def feed(self, name: str, array: Any) -> None:
        """Give an input for the predictions to come. A clean array is borrowed, not copied."""
        with self.exclusively():
            self._fed[name] = self._admit(_place("input", self.inputs, name), array)

    def predict(self, array: Any = None) -> None:
        """Run on what was fed, or on ``array`` if the model has one input."""
        with self.exclusively():
            session = self._require_session()
            if array is not None:
                self.feed(_only("input", self.inputs, "feed each by name").name, array)
            if missing := [info.name for info in self.inputs if info.name not in self._fed]:
                raise InputError(f"input {missing[0]!r} was not fed")
            arrays = [self._fed[info.name] for info in self.inputs]
            session.reshape([each.shape for each in arrays])
            self._predicted = False
            if array is None:
                session.infer(arrays, ())
            else:
                session.predict_tensor(arrays[0])
            self._predicted = True

    def predict_vector(self, values: Any, dims: ShapeLike | None = None) -> HostArray:
        """Run a model of one input and one output on ``values``, and return the flat result."""
        with self.exclusively():
            session = self._require_session()
            name = _only("input", self.inputs, "use feed and predict").name
            _only("output", self.outputs, "use predict and fetch")
            if isinstance(values, list | tuple):
                values = _from_list(values)
            if dims is not None:
                values = as_host_array(values, f"input {name!r}")
                values = values.reshape(reshaped(values.shape, dims))
            array = self._admit(0, values)
            session.reshape([array.shape])
            self._predicted = False
            result = session.predict_vector(array)
            self._predicted = True
            return result

    def fetch(self, name: str) -> HostArray:
        """Return a copy of an output of the last prediction."""
        with self.exclusively():
            place = _place("output", self.outputs, name)
            if not self._predicted:
                raise InputError(f"output {name!r} has no value until a prediction has succeeded")
            return self._require_session().fetch(place)

    def _read(self, source: object, params: object, options: LoadOptions) -> None:
        self.check_open()
        source = Source(source)
        model = read_model(source, params, quantised=options.quantification)
        self._load(model, Plan(model.program, options, str(source)))

    def _load(self, model: Model, plan: Plan) -> Session:
        """Load a checked model, in the form in which it is stored unless it must be edited."""
        with self.exclusively():
            if self.loaded:
                raise InputError(
                    "this net has a model loaded already, and would keep it; make a new Net"
                )
            function, status = self._call_load(model, plan.options)
            lib = self.library.lib
            if status == lib.PM_FAILED and self.device == "opencl":
                raise UnavailableError(
                    f'{self.library.path} was built without OpenCL: use device="cpu", or build it '
                    "with GPU_CL=ON"
                )
            if status == lib.PM_EXCEPTION:
                error = self.library.error(function, status)
                raise ModelError(
                    f"{self.library.path} refused the model, and may have been built without one "
                    f"of its operators: {error}"
                ) from error
            self._check(function, status)
            self._session = Session(self.library, self._handle, plan)
            return self._session

    def _call_load(self, model: Model, options: LoadOptions) -> tuple[str, int]:
        lib, net = self.library.lib, self._handle
        flags = self.library.ffi.new("pm_load_options *", asdict(options))
        program, params = model.program_path, model.parameter_path
        code, weights = model.program_data, model.parameter_data
        if self.device == "cpu":
            code = steered(model.program, code, lod_mode=options.lod_mode)
        if program and params and weights and code is model.program_data:
            if not params.is_dir():
                return "Load", lib.pm_load_files(net, _absolute(program), _absolute(params), flags)
            if program == params / "__model__":
                return "Load", lib.pm_load_folder(net, _absolute(params), flags)
        status = lib.pm_load_memory(net, code, len(code), weights, len(weights), flags)
        return "LoadCombinedMemory", status

    def _admit(self, place: int, value: Any) -> HostArray:
        what = f"input {self.inputs[place].name!r}"
        array = as_host_array(value, what)
        if array.dtype.kind != "f" or array.dtype.itemsize != 4:
            raise InputError(f"{what} has dtype {array.dtype}, but paddle-mobile takes float32")
        self._require_session().plan.check_input(place, array.shape)
        # A view of its own, so that the caller cannot change the shape that was checked.
        return cleaned(array, FLOAT32).view()

    def _require_session(self) -> Session:
        self.check_open()
        if self._session is None:
            raise InputError("this net has no model: call load or load_memory first")
        return self._session

    def _check(self, function: str, status: int) -> None:
        if status:
            raise self.library.error(function, status)

    def on_release(self) -> None:
        self.library.lib.pm_destroy(self._handle)
        self._session = None
        self._fed.clear()


def _absolute(path: PathLike) -> bytes:
    return os.fsencode(Path(path).absolute())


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


def _from_list(values: Sequence[Any]) -> HostArray:
    try:
        array = np.array(values)
    except ValueError as error:
        raise InputError(f"the values are not an array: {error}") from None
    info = TensorInfo("values", None, FLOAT32)
    casting.check_castable(array.dtype, info, "the values")
    return casting.cast(array, FLOAT32, "the values")
