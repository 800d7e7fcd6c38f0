"""TorchScript programs."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from fdhw.backends.poros.arguments import SCALARS, Form, Parameter
from fdhw.backends.poros.prewarm import Prewarm
from fdhw.backends.poros.programs import script_graph
from fdhw.backends.poros.programs.base import Module, NotPossibleError, Program, Variant
from fdhw.backends.poros.programs.onnx_export import script_to_onnx
from fdhw.backends.poros.programs.reference import CPU
from fdhw.backends.poros.results import ResultStructure
from fdhw.errors import ModelError
from fdhw.formats.torch_archive import Archive


class ScriptProgram(Program):
    """A TorchScript archive. ``parameters`` renames those of one that was traced here."""

    archive: Archive

    def __init__(self, archive: Archive, parameters: Sequence[Parameter] | None = None) -> None:
        self.archive = archive
        module = self._load()
        self._has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
        self.parameters = parameters or [
            Parameter(each.name, _form(each.type), each.has_default_value(), each.kwarg_only)
            for each in module.forward.schema.arguments[1:]
        ]

    def variants(self, fp16: bool) -> Iterator[Variant]:
        if fp16:
            yield Variant(frozen=True, precision="half")
        yield Variant(frozen=True, precision="autocast" if fp16 else "full")
        yield Variant(precision="autocast" if fp16 else "full")

    def build(self, device: torch.device, variant: Variant) -> Module:
        if not variant.frozen:
            if variant.channels_last:
                raise NotPossibleError("the module is not frozen")
            return Module(partial(copy.deepcopy, self._load(device)))
        module = self._freeze()
        graph = module.graph
        if variant.channels_last:
            script_graph.use_channels_last(graph)
        if variant.direct_kernels:
            script_graph.use_direct_kernels(graph)
        if variant.precision == "half":
            script_graph.ask_for_half(graph)
        _place(module, device, half=variant.precision == "half")
        is_pure = not script_graph.has_state(graph) and not script_graph.is_opaque(graph)
        return Module(
            partial(_forward_of, module._c, is_pure),
            needs_own_inputs=not is_pure or script_graph.writes_to_inputs(graph),
            keeps_outputs=False,
            is_pure=is_pure,
            returns_new_tensor=script_graph.returns_new_tensor(graph),
        )

    def count_operators(self) -> int:
        module = self._freeze()
        if script_graph.has_state(module.graph):
            raise NotPossibleError("the module keeps state between calls")
        if script_graph.checks_values(module.graph):
            raise NotPossibleError("the module raises an exception that depends on its data")
        return sum(node.kind() != "prim::Constant" for node in script_graph.nodes(module.graph))

    def to_onnx(
        self,
        prewarm: Prewarm,
        structure: ResultStructure,
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> bytes:
        module = self._load()
        script_graph.stack_instead_of_unflatten(module.graph)
        return script_to_onnx(module, prewarm, structure, inputs, outputs)

    def _load(self, device: torch.device = CPU) -> torch.jit.ScriptModule:
        """Return a copy with a graph of its own, which can therefore be rewritten."""
        module = torch.jit.load(io.BytesIO(self.archive.data), map_location=CPU)
        if not module._c._has_method("forward"):
            raise ModelError("the TorchScript module has no forward method")
        if hasattr(module, "training"):  # one that was saved frozen has no modes
            module.eval()
        torch._C._jit_pass_inline(module.graph)
        _place(module, device)
        return module

    def _freeze(self) -> torch.jit.ScriptModule:
        if self._has_hooks:
            raise NotPossibleError("freezing would drop the module's hooks")
        module = self._load()
        if not hasattr(module, "training"):
            return module
        # freeze's own wrapper hides the submodules whose attributes it had to keep.
        return torch.jit._recursive.wrap_cpp_module(torch.jit.freeze(module)._c)


def _forward_of(module: torch.ScriptModule, is_pure: bool) -> torch.ScriptMethod:
    # A copy shares the graph, but not the attributes, among which are attention's weights.
    return (module if is_pure else copy.deepcopy(module))._get_method("forward")


def _place(module: torch.nn.Module, device: torch.device, *, half: bool = False) -> None:
    """Move all that ``forward`` reads, be it a constant or an attribute."""
    if device != CPU:
        script_graph.follow_global_flags(module.graph)
    change = partial(_moved, device=device, half=half)
    script_graph.replace_constants(module.graph, change)
    reads = [node for node in script_graph.nodes(module.graph) if node.kind() == "prim::GetAttr"]
    names = {node.s("name") for node in reads if "Tensor" in str(node.output().type())}
    changed: dict[int, tuple[object, object]] = {}  # so that tied weights stay tied
    for part in module.modules():
        own = {*part._parameters.keys(), *part._buffers.keys()}
        for name in filter(part._c.hasattr, names | own):
            old = part._c.getattr(name)
            if id(old) not in changed:
                changed[id(old)] = old, change(old)
            if (new := changed[id(old)][1]) is not old:
                part._c.setattr(name, new)


def _moved(value: object, *, device: torch.device, half: bool) -> object:
    """Return ``value`` as it should be on ``device``; the same object if nothing changes."""
    if isinstance(value, torch.device):  # tracing records the device that it ran on
        return value if value == device else device
    if isinstance(value, list | tuple):
        items = [_moved(item, device=device, half=half) for item in value]
        same = all(new is old for new, old in zip(items, value, strict=True))
        return value if same else (items if isinstance(value, list) else tuple(items))
    if isinstance(value, dict):
        moved = {key: _moved(item, device=device, half=half) for key, item in value.items()}
        return value if all(moved[key] is item for key, item in value.items()) else moved
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach() if value.requires_grad else value
    if half and tensor.dtype == torch.float32:
        narrow = tensor.half()
        if (narrow.isinf() & tensor.isfinite()).any():
            raise NotPossibleError("a constant is too large for float16")
        tensor = narrow
    return tensor.to(device)


def _form(annotation: torch.Type) -> Form:
    """Return the simplest form of a TorchScript type, or ``None`` if it has none."""
    kind = annotation.kind()
    if kind == "TensorType" or str(annotation) in SCALARS:
        return "tensor" if kind == "TensorType" else str(annotation)
    if kind == "OptionalType":
        return _form(annotation.getElementType())
    if kind in ("ListType", "TupleType"):
        forms = [_form(item) for item in annotation.containedTypes()]
        return None if None in forms else [kind.removesuffix("Type").lower(), forms]
    return None
