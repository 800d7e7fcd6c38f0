"""One CUDA operator, computed by its CPU kernel.

Results must be allocated at the launch, long before the inputs have values. So the first call with
given shapes is *rehearsed* on dummy CPU tensors. That gives the results' shapes, and raises
torch's own error for bad arguments at once, as a GPU would.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fdhw.testing.torch import versions
from fdhw.testing.torch.kernels import ERRORS, Launcher, in_isolation
from fdhw.testing.torch.randomness import Draw
from fdhw.testing.torch.schemas import Arguments, Schema
from fdhw.testing.torch.views import Geometry, View, leaves, mapped

_MOST_OUTLINES = 256  # of each operator

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}
# A GPU accumulates these in float32. A CPU is very slow at them in 16 bits, or refuses.
_ACCUMULATES = re.compile(r".*(mm|mv|dot)_?|_?convolution(_backward)?|_fft_.*")


class Same(NamedTuple):
    """A result that is one of the written arguments."""

    place: int


class Outline(NamedTuple):
    """What a call does to geometries."""

    results: Any  # a Geometry for each new tensor
    written: list[Geometry]
    narrow: torch.dtype | None  # the 16-bit dtype that is computed in 32 bits


class Operator:
    """The kernel that the dispatcher calls for CUDA tensors."""

    def __init__(self, launcher: Launcher, op: Any, compute: Callable[..., Any]) -> None:
        self._launcher, self._gpu, self._compute = launcher, launcher.gpu, compute
        self._schema = Schema(op)
        self._accumulates = _ACCUMULATES.fullmatch(self._schema.short) is not None
        self._outlines: dict[object, Outline] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return in_isolation(self._call, args, kwargs)
        except AttributeError as error:
            if versions.advice():
                raise versions.mismatch(error) from error
            raise

    def _call(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        schema = self._schema
        arguments = schema.bind(args, kwargs)
        device = schema.device(arguments)
        draw = Draw(arguments.pop("generator", None), device) if schema.is_random else None
        described = mapped(_describe, arguments)
        if schema.waits(arguments):
            return self._compute_now(arguments, described, device, draw)
        try:
            outline = self._outline(described)
        except ERRORS:
            if torch.cuda.is_current_stream_capturing():
                raise
        else:
            return self._defer(arguments, described, device, draw, outline)
        # Either the arguments are bad or the dummy values were, and only the data can tell.
        return self._compute_now(arguments, described, device, draw)

    def _outline(self, described: Arguments) -> Outline:
        """Rehearse a call, unless one like it has been."""
        identify = _kind if self._schema.is_pointwise else _identity
        key = (torch.get_default_dtype(), *mapped(identify, described).items())
        if (outline := self._outlines.get(key)) is None:
            try:
                outline = self._rehearse(described, 0)  # a valid index
            except ERRORS:
                outline = self._rehearse(described, 1)  # a valid divisor or pivot
            if len(self._outlines) >= _MOST_OUTLINES:
                self._outlines.clear()
            self._outlines[key] = outline
        return outline

    def _rehearse(self, described: Arguments, integer: int) -> Outline:
        def dummy(view: View) -> torch.Tensor:
            dtype = view.geometry.dtype
            return view.geometry.filled(
                1 if dtype.is_floating_point or dtype.is_complex else integer
            )

        return self._explore(_with_tensors(dummy, described), torch.Generator)[0]

    def _explore(
        self, arguments: Arguments, generator: Callable[[], torch.Generator]
    ) -> tuple[Outline, Any]:
        """Compute a call on CPU tensors of our own, and return its outline and its results."""
        floats = {
            each.dtype
            for each in leaves(arguments)
            if torch.is_tensor(each) and (each.is_floating_point() or each.is_complex())
        }
        narrow = next(iter(floats)) if len(floats) == 1 and floats <= _WIDER.keys() else None
        try:
            used = narrow if self._accumulates else None
            results = self._run(arguments, generator, used)
        except NotImplementedError:
            if narrow is None:
                raise
            results = self._run(arguments, generator, used := narrow)
        written = self._schema.written(arguments)
        places = {id(each): Same(place) for place, each in enumerate(written)}

        def geometry(result: Any) -> Any:
            if id(result) in places:
                return places[id(result)]
            return Geometry.of(torch.empty_like(result)) if _is_plain(result) else result

        return Outline(mapped(geometry, results), [*map(Geometry.of, written)], used), results

    def _run(
        self,
        arguments: Arguments,
        generator: Callable[[], torch.Generator],
        narrow: torch.dtype | None,
    ) -> Any:
        """Call the CPU kernel."""
        if self._schema.is_random:
            arguments = {**arguments, "generator": generator()}
        if narrow is None:
            return self._compute(**arguments)

        def widen(value: Any) -> Any:
            is_narrow = torch.is_tensor(value) and value.dtype == narrow
            return value.to(_WIDER[narrow]) if is_narrow else value

        wide = mapped(widen, arguments)
        results = self._compute(**wide)
        originals = {}
        for target, value in zip(*map(self._schema.written, (arguments, wide)), strict=True):
            if target.shape != value.shape:
                target.resize_(value.shape)
            originals[id(value)] = target.copy_(value)

        def round_off(value: Any) -> Any:
            if id(value) in originals or not torch.is_tensor(value) or "out_dtype" in arguments:
                return originals.get(id(value), value)
            return value.to(_narrowed(value.dtype, narrow))

        return mapped(round_off, results)

    def _defer(
        self,
        arguments: Arguments,
        described: Arguments,
        device: int,
        draw: Draw | None,
        outline: Outline,
    ) -> Any:
        gpu, schema = self._gpu, self._schema
        if _resize(schema.written(arguments), outline.written):
            described = mapped(_describe, arguments)
        reads, changed = _views(described), schema.written(described)
        schema.check_overlap(reads, changed)
        results, made = _allocate(outline, schema.written(arguments), device)

        def work() -> None:
            tensors = _with_tensors(lambda view: view.tensor(gpu), described)
            targets = schema.written(tensors)
            addresses = [each.data_ptr() for each in targets]
            values = self._run(tensors, functools.partial(_generator, draw, gpu), outline.narrow)
            for view, target, address in zip(changed, targets, addresses, strict=True):
                if target.data_ptr() != address or Geometry.of(target) != view.geometry:
                    self._store(view, target.clone())  # the CPU kernel moved it
            self._store_results(made, values)

        writes = changed + [view for view in made if view]
        self._launcher.launch(
            schema.name, device, work, reads + (draw.reads if draw else []), writes
        )
        return results

    def _compute_now(
        self, arguments: Arguments, described: Arguments, device: int, draw: Draw | None
    ) -> Any:
        gpu, schema, tensors = self._gpu, self._schema, {}

        def fetch() -> None:
            copy = lambda view: view.geometry.over(view.elements(gpu).clone())  # noqa: E731
            tensors.update(_with_tensors(copy, described))

        self._launcher.launch(schema.name, device, fetch, _views(described), [])
        self._launcher.natively(schema.name, torch.cuda.current_stream(device).synchronize)
        outline, values = self._explore(tensors, functools.partial(_generator, draw, gpu))
        written = schema.written(arguments)
        _resize(written, outline.written)
        changed = [*map(View, written)]
        results, made = _allocate(outline, written, device)

        def store() -> None:
            for view, value in zip(changed, schema.written(tensors), strict=True):
                self._store(view, value)
            self._store_results(made, values)

        self._launcher.launch(schema.name, device, store, [], changed + [v for v in made if v])
        return results

    def _store_results(self, made: list[View | None], values: Any) -> None:
        for view, value in zip(made, leaves(values), strict=True):
            if view:
                self._store(view, value)

    def _store(self, view: View, value: torch.Tensor) -> None:
        if value.shape != view.geometry.shape:
            raise RuntimeError(
                f"a result's shape depends on the data, which the stub did not foresee: it is "
                f"{tuple(value.shape)} and not {view.geometry.shape}"
            )
        view.tensor(self._gpu).copy_(value)


def _generator(draw: Draw | None, gpu: Any) -> torch.Generator:
    return draw.generator(gpu) if draw else torch.Generator()


def _narrowed(dtype: torch.dtype, narrow: torch.dtype) -> torch.dtype:
    if dtype == torch.float32:
        return narrow.to_real()
    return torch.complex32 if dtype == torch.complex64 else dtype


def _is_plain(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return View(value) if value.is_cuda else value.clone()  # a launch copies host operands
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _identity(value: Any) -> object:
    if isinstance(value, View):
        return value.geometry
    return Geometry.of(value) if isinstance(value, torch.Tensor) else (type(value), value)


def _kind(value: Any) -> object:
    """An optimiser's factors change with each step, and change no geometry."""
    return float if type(value) is float else _identity(value)


def _views(described: Arguments) -> list[View]:
    return [each for each in leaves(described) if isinstance(each, View)]


def _with_tensors(make: Callable[[View], torch.Tensor], described: Arguments) -> Arguments:
    made: Arguments = mapped(lambda each: make(each) if isinstance(each, View) else each, described)
    return made


def _resize(tensors: list[torch.Tensor], geometries: list[Geometry]) -> bool:
    """Resize ``out`` arguments as the CPU kernel did, and tell whether any changed."""
    changed = False
    for tensor, geometry in zip(tensors, geometries, strict=True):
        if tensor.shape != geometry.shape:
            tensor.resize_(geometry.extent).as_strided_(geometry.shape, geometry.strides)
            changed = True
    return changed


def _allocate(
    outline: Outline, written: list[torch.Tensor], device: int
) -> tuple[Any, list[View | None]]:
    """Return a call's results, and for each of them its view if it is still to be filled."""
    made: list[View | None] = []

    def allocate(result: Any) -> Any:
        if isinstance(result, Geometry):
            tensor = torch.empty_strided(*result[:2], dtype=result.dtype, device=device)
            made.append(View(tensor))
            return tensor
        made.append(None)
        if isinstance(result, Same):
            return written[result.place]
        return result.to(device) if isinstance(result, torch.Tensor) else result

    return mapped(allocate, outline.results), made
