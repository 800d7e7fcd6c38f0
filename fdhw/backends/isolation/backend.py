"""The stand-in for a model that is loaded in the child."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any

from numpy import ndarray

from fdhw import libraries
from fdhw.arrays import DeviceArray, Memory
from fdhw.backends import portable
from fdhw.backends.arguments import Array
from fdhw.backends.base import Backend
from fdhw.backends.isolation.channel import Place
from fdhw.backends.isolation.child import GRACE
from fdhw.backends.isolation.device import IsolatedDevice, check_reachable, locate
from fdhw.backends.isolation.facts import Declaration, ModelFacts
from fdhw.backends.isolation.layout import Layout, have_same_forms, refill
from fdhw.backends.isolation.supervisor import Call, Origin, Supervisor, working_folder
from fdhw.backends.learning import is_flat, map_arrays
from fdhw.backends.timing import BenchmarkResult
from fdhw.cpu import CpuDevice
from fdhw.device import Device
from fdhw.errors import InputError
from fdhw.info import TensorInfo
from fdhw.options import flag, integer
from fdhw.sources import Source


def load_isolated(source: Source, timeout: object, options: dict[str, Any]) -> IsolatedBackend:
    """Load a model in a new child, or in the one that its ``device`` option is open in."""
    seconds = _seconds(timeout)
    if kinds := libraries.substituted_kinds():
        raise InputError(
            f"isolate=True cannot be used inside a stub block ({', '.join(kinds)}): the child "
            "process would not see the stub, and would reach real hardware"
        )
    device = options.get("device")
    supervisor = device._supervisor if isinstance(device, IsolatedDevice) else Supervisor()
    return IsolatedBackend(supervisor, portable.pack_source(source), options, seconds)


class _Verbatim(list[Any]):
    """Holds a whole call that only the real backend can take apart, such as a nested one."""


class IsolatedBackend(Backend):
    """A model in another process. Its backend's own attributes and methods are passed on."""

    _may_write_over_inputs = True  # the real backend sees to it

    def __init__(
        self,
        supervisor: Supervisor,
        source: bytes | IsolatedBackend,
        options: dict[str, Any],
        timeout: float | None,
    ) -> None:
        """Load a packed source, or clone a model."""
        self._supervisor = supervisor
        self._timeout = timeout
        chosen = options.get("device")
        with ExitStack() as leases, ExitStack() as undo:
            devices = [] if isinstance(source, bytes) else [source.device]
            if isinstance(chosen, Device):
                devices = [leases.enter_context(chosen._lease(chosen))]
            self._origin, facts = self._create(source, options)
            undo.callback(supervisor.destroy, self._origin, timeout)
            device: Device | None
            if facts.on_host:
                device = chosen if isinstance(chosen, CpuDevice) else None
            else:
                device = self._stand_in_for_device(devices, facts.device_keys)
                leases.enter_context(device._lease(device))
            inputs, outputs, self._shown_inputs, self._shown_outputs = facts.declaration
            self._may_learn = self._may_nest = facts.may_learn
            self._by_name = False
            metadata = pickle.loads(facts.metadata)
            super().__init__(
                inputs=inputs, outputs=outputs, device=device, metadata=metadata, cast=facts.cast
            )
            undo.pop_all()
        vars(self).update(name=facts.name, _title=facts.title, _members=facts.members)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What the model takes, in order."""
        return self._shown_inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """What the model gives, in order."""
        return self._shown_outputs

    @property
    def pid(self) -> int | None:
        """The id of the child process, or ``None`` between a crash and the next call."""
        child = self._supervisor.child
        return None if self._closed or child is None or child.closed else child.pid

    @property
    def timeout(self) -> float | None:
        """The seconds that a call may take before it counts as hung. It can be changed."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._timeout = _seconds(seconds)
        if isinstance(self._device, IsolatedDevice):
            self._device._timeout = self._timeout

    def benchmark(
        self, inputs: Any, *, warmup: int = 50, repeats: int = 100, include_transfers: bool = False
    ) -> BenchmarkResult:
        """Time the model inside the child or, with transfers, from numpy to numpy here."""
        if flag("include_transfers", include_transfers):
            return super().benchmark(inputs, warmup=warmup, repeats=repeats, include_transfers=True)
        warmup, repeats = integer("warmup", warmup), integer("repeats", repeats, 1)
        held: list[Memory] = []
        with self._exclusive():
            try:
                arrays = self._admit_inputs(inputs, held)
                with self._supervisor.call(self._timeout) as call:
                    request = self._origin.key, self._send(call, arrays), warmup, repeats
                    result: BenchmarkResult = self._answers(call.ask("benchmark", *request))
                    return result
            finally:
                for memory in held:
                    memory._drop()

    def on_infer(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Array]:
        no_targets = out is self._no_targets  # asked now: the run may change the declaration
        with self._supervisor.call(self._timeout) as call:
            last = call.channel.layout
            if (
                last is not None
                and last.key == self._origin.key
                and not call.child.dropped
                and (out is last.out or have_same_forms(last.out, out))
                and refill(last.inputs, inputs)
            ):
                outcome = call.ask()
                results = last.results if outcome is None else self._views(call, outcome)
            else:
                results = self._infer_afresh(call, inputs, out)
            if no_targets:
                return [result.copy() for result in results]
            return list(map(_delivered, results, out))

    def on_enqueue(self, inputs: Sequence[Any], out: Sequence[Any]) -> Sequence[Array]:
        if not isinstance(self._device, IsolatedDevice):
            return self.on_infer(inputs, out)
        with self._supervisor.call(self._timeout) as call:
            targets = dict(zip(self._outputs.names, out, strict=True))
            request = self._origin.key, self._send(call, inputs), self._room_for(call, out)
            answers = self._answers(call.ask("enqueue", *request))
            return [
                targets[name] if answer is None else self._receive(call, answer)
                for name, answer in zip(self._outputs.names, answers, strict=True)
            ]

    def on_synchronize(self) -> None:
        with self._supervisor.call(self._timeout) as call:
            call.ask("synchronize", self._origin.key)

    def on_clone(self, **options: Any) -> Any:
        return IsolatedBackend(self._supervisor, self, options, self._timeout)

    def on_close(self) -> None:
        self._supervisor.destroy(self._origin, self._timeout)

    def __getattr__(self, name: str) -> Any:
        known = vars(self)
        is_method = known.get("_members", {}).get(name)
        if is_method is None:
            title = known.get("_title", "model")
            raise AttributeError(f"an isolated {title} has no attribute {name!r}")
        if is_method:
            return partial(self._invoke, name)
        with self._exclusive(), self._supervisor.call(self._timeout) as call:
            return self._unpack(call, call.ask("get", self._origin.key, name))

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self).get("_members", ()) and not hasattr(type(self), name):
            raise AttributeError(f"{name!r} cannot be set on an isolated model")
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *vars(self).get("_members", ())})

    def __repr__(self) -> str:
        title = vars(self).get("_title", "model")
        return super().__repr__().replace(type(self).__name__, f"isolated {title}", 1)

    def _create(
        self, source: bytes | IsolatedBackend, options: dict[str, Any]
    ) -> tuple[Origin, ModelFacts]:
        options, needs, device_key = dict(options), [], None
        device = options.get("device")
        if isinstance(device, IsolatedDevice) and device._supervisor is self._supervisor:
            needs.append(options.pop("device")._origin)
            device_key = device._origin.key
        elif isinstance(device, CpuDevice):
            options["device"] = device.kind
        elif isinstance(device, Device):
            raise InputError(
                f"the device {device} is open in another process; pass device={device.index}"
            )
        operation, subject = "load", source
        if isinstance(source, IsolatedBackend):
            operation, subject = "clone", source._origin.key  # type: ignore[assignment]
            needs.append(source._origin)
        limit = None if self._timeout is None else self._timeout + GRACE
        packed = portable.pack_options(options)
        return self._supervisor.create(
            operation, subject, packed, device_key, limit=limit, needs=needs
        )

    def _stand_in_for_device(self, known: list[Device], keys: list[int]) -> Device:
        for device in known:
            if isinstance(device, IsolatedDevice) and device._origin.key in keys:
                return device
        return IsolatedDevice(self._supervisor, self._origin, self._timeout)

    def _admit_inputs(self, given: Any, held: list[Memory]) -> list[Any]:
        nested = self._may_nest and not is_flat(given)
        if self._may_learn and (nested or not self._foresees(given)):
            with self._supervisor.call(self._timeout) as call:
                self._update(call.ask("learn", self._origin.key, self._pack(call, given)))
            self._by_name = isinstance(given, Mapping)  # a new child must learn the same
        return _Verbatim([given]) if nested else Backend._admit_inputs(self, given, held)

    def _foresees(self, given: Any) -> bool:
        try:
            self._inputs.in_order(given)
        except InputError:
            return False
        return bool(self._outputs.names)

    def _update(self, declaration: Declaration) -> None:
        inputs, outputs, self._shown_inputs, self._shown_outputs = declaration
        self._may_learn = False
        if (inputs, outputs) != (self._inputs.infos, self._outputs.infos):
            self.declare(inputs, outputs)

    def _pack(self, call: Call, given: Any) -> bytes:
        def refer(item: object) -> Place | None:
            return locate(call, item) if isinstance(item, ndarray | DeviceArray) else None

        return portable.dumps(map_arrays(self, given, lambda array: array), "the call", refer)

    def _send(self, call: Call, inputs: Sequence[Array]) -> Any:
        if isinstance(inputs, _Verbatim):
            return self._pack(call, inputs[0])
        places = [locate(call, array) for array in inputs]
        return dict(zip(self._inputs.names, places, strict=True)) if self._by_name else places

    def _room_for(self, call: Call, out: Sequence[Any]) -> dict[str, Place]:
        return {
            name: locate(call, target)
            if isinstance(target, DeviceArray)
            else call.channel.reserve(target.shape, target.dtype)
            for name, target in zip(self._outputs.names, out, strict=True)
            if target is not None
        }

    def _infer_afresh(self, call: Call, inputs: Sequence[Any], out: Sequence[Any]) -> list[Any]:
        sent, room, outputs = self._send(call, inputs), self._room_for(call, out), self._outputs
        results = self._views(call, call.ask("infer", self._origin.key, sent, room))
        on_device = any(isinstance(array, DeviceArray) for array in (*inputs, *out))
        if not on_device and outputs is self._outputs and not isinstance(inputs, _Verbatim):
            views = [
                call.channel.view(place) for place in (sent.values() if self._by_name else sent)
            ]
            if room:
                out = [
                    None if each is None else view for each, view in zip(out, results, strict=True)
                ]
            call.channel.layout = Layout(self._origin.key, views, out, results)
        return results

    def _views(self, call: Call, outcome: Any) -> list[Any]:
        """Return each result in the shared memory, or ``None`` for one that is on the device."""
        places = self._answers(outcome)
        return [call.channel.view(place) if place[0] is None else None for place in places]

    def _answers(self, outcome: tuple[Declaration | None, Any]) -> Any:
        declaration, answers = outcome
        if declaration is not None:
            self._update(declaration)
        return answers

    def _invoke(self, name: str, /, *positional: object, **keywords: object) -> Any:
        with self._exclusive(), self._supervisor.call(self._timeout) as call:

            def refer(item: object) -> object:
                if not isinstance(item, DeviceArray):
                    return None
                if (on_host := item._host_view()) is not None:
                    return locate(call, on_host)
                check_reachable(item, self._supervisor, f"an argument of {name}()")
                return locate(call, item)

            arguments = portable.dumps((positional, keywords), f"an argument of {name}()", refer)
            answer = call.ask("invoke", self._origin.key, name, arguments, working_folder())
            return self._unpack(call, answer)

    def _unpack(self, call: Call, answer: bytes) -> Any:
        return portable.loads(answer, lambda kept: self._keep_on_device(self._receive(call, kept)))

    def _receive(self, call: Call, kept: Any) -> DeviceArray:
        device: Any = self._device
        array: DeviceArray = device._receive(call.child, kept)
        return array

    def _close_unattended(self) -> None:
        if self._lock.acquire(timeout=1):
            self._lock.release()
        else:  # a daemon thread's hung call must not keep the program from ending
            self._interrupt()
        super()._close_unattended()

    def _interrupt(self) -> None:
        """Make a call in progress on another thread end now."""
        if (child := self._supervisor.child) is not None:
            child.kill("was killed because its calls were cancelled")


def _delivered(result: Any, target: Any) -> Any:
    if target is None:
        return result.copy()
    if result is not None:
        target[...] = result
    return target


def _seconds(timeout: object) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, Real) and not isinstance(timeout, bool) and 0 < timeout <= 1e300:  # type: ignore[operator]
        return float(timeout)
    raise InputError(f"timeout must be a positive, finite number of seconds, not {timeout!r}")
