"""The backend contract on top of ``fdhw.paddle_mobile.Net``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

from fdhw.backends.base import Backend
from fdhw.cpu import CpuDevice
from fdhw.device import Device
from fdhw.errors import InputError
from fdhw.formats import fluid_files
from fdhw.host import HostArray
from fdhw.info import ModelInfo, TensorInfo
from fdhw.options import flag
from fdhw.paddle_mobile.library import Library
from fdhw.paddle_mobile.net import Net, PathLike
from fdhw.paddle_mobile.plan import LoadOptions, Plan
from fdhw.shapes import Shape
from fdhw.sources import Source

if TYPE_CHECKING:
    from typing_extensions import Self


class PaddleMobileBackend(Backend):
    """A Fluid model on paddle-mobile. What the library would compute wrongly is refused.

    ``source`` is a model's folder, its program's file, or the program's bytes. ``params`` is a
    file, a folder or bytes, and is needed only if the parameters are not beside the program.
    """

    name = "paddle_mobile"

    may_write_over_inputs = True  # outputs leave the library's memory only after the prediction

    def __init__(
        self,
        source: object,
        *,
        params: PathLike | bytes | bytearray | memoryview | None = None,
        device: str | int | Device = "cpu",
        threads: int | None = None,
        cl_path: PathLike | None = None,
        optimize: bool = False,
        quantification: bool = False,
        batch_size: int = 1,
        lod_mode: bool = True,
        library: PathLike | None = None,
        cast: bool = False,
    ) -> None:
        options = LoadOptions(optimize, quantification, batch_size, lod_mode)
        source = Source(source)
        model = fluid_files.read_model(source, params, quantised=options.quantification)
        plan = Plan(model.program, options, str(source))
        self._open(model, plan, device, threads, cl_path, library, flag("cast", cast))

    def _open(
        self,
        model: fluid_files.Model,
        plan: Plan,
        device: str | int | Device,
        threads: int | None,
        cl_path: PathLike | None,
        library: PathLike | Library | None,
        cast: bool,
    ) -> None:
        kind, host = _choose(device)
        # Even on OpenCL the library takes and gives host memory, so results are the CPU's.
        with CpuDevice.acquire(host) as cpu:
            self._net = net = Net(kind, library=library)
            try:
                if cl_path is not None:
                    net.set_cl_path(cl_path)
                if threads is not None:
                    net.set_thread_num(threads)
                self._session = net._load(model, plan)
                # A clone is loaded from these bytes, since the files may have changed by then.
                self._model = replace(model, program_path=None, parameter_path=None)
                self._threads = threads
                metadata = model.program.describe().metadata
                super().__init__(
                    inputs=model.program.inputs,
                    outputs=plan.outputs,
                    device=cpu,
                    metadata=metadata,
                    cast=cast,
                )
            except BaseException:
                net.close()
                raise
            net.hold()  # the net is never released under a call, even as the interpreter exits

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What the model takes with these options, which may fix a size that it leaves open."""
        return tuple(self._session.plan.inputs)

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        return fluid_files.recognizes(source)

    @classmethod
    def describe(cls, source: Source) -> ModelInfo:
        return fluid_files.read_program(source).describe()

    def on_shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        for place, shape in enumerate(shapes):
            self._session.plan.check_input(place, shape)
        return self._session.reshape(shapes)

    def on_infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> list[HostArray]:
        return self._session.infer(inputs, out)

    def on_clone(
        self, *, device: str | int | Device | None = None, threads: int | None = None
    ) -> Self:
        """The library cannot share weights, so a clone loads its own."""
        if device is None:
            device = self.device if self._net.device == "cpu" else self._net.device
        if threads is None and _choose(device)[0] == "cpu":
            threads = self._threads
        twin = object.__new__(type(self))
        twin._open(
            self._model,
            self._session.plan,
            device,
            threads,
            None,
            self._net.library,
            self.declared_tensors.inputs.cast,
        )
        return twin

    def on_close(self) -> None:
        self._net.close()
        self._net.drop()
        del self._model


def _choose(device: object) -> tuple[Literal["cpu", "opencl"], object]:
    """Return the net's kind of device, and the choice of the CPU that holds its arrays."""
    if isinstance(device, CpuDevice):
        return "cpu", device
    if isinstance(device, str) and device in ("opencl", "opencl:0"):
        return "opencl", 0
    if isinstance(device, str | Integral) and str(device) in ("cpu", "cpu:0", "0"):
        return "cpu", 0
    raise InputError(f'device must be "cpu" or "opencl", not {device!r}')
