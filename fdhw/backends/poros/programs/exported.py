"""Programs from ``torch.export``. They run as the graph of operators that they already are."""

from __future__ import annotations

import io
import operator
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.export.passes
from torch.utils import _pytree as pytree

from fdhw.backends.poros.arguments import Form, Parameter
from fdhw.backends.poros.prewarm import Prewarm
from fdhw.backends.poros.programs.base import Module, NotPossibleError, Program, Variant
from fdhw.backends.poros.programs.eager import copy_sharing_weights, halve_weights
from fdhw.backends.poros.programs.onnx_export import exported_to_onnx
from fdhw.backends.poros.results import ResultStructure
from fdhw.formats import torch_archive
from fdhw.sources import Source

_SEES_STRIDES = ("aten::view", "aten::as_strided", "aten::_unsafe_view", "aten::sym_stride")


class ExportedProgram(Program):
    """A ``.pt2`` archive."""

    archive: torch_archive.Archive

    def __init__(self, archive: torch_archive.Archive) -> None:
        self.archive = archive
        network = torch_archive.describe(Source(archive.data)).networks["forward"]
        self.inputs = {info.name: info for info in network.inputs}
        self.outputs = network.outputs
        self.parameters = _parameters(self._load("cpu"))

    def build(self, device: torch.device, variant: Variant) -> Module:
        module = self._load(device).module().requires_grad_(False)
        graphs = _graphs(module)
        calls = [node for graph in graphs for node in graph.graph.nodes if _schema(node)]
        if variant.channels_last:
            names = [_schema(node).name for node in calls]
            if "aten::conv2d" not in names or any(n.startswith(_SEES_STRIDES) for n in names):
                raise NotPossibleError("there is no 2-D convolution, or strides matter")
            module.to(memory_format=torch.channels_last)
        if variant.precision != "full":
            for node in calls:
                if _schema(node).name == "aten::_assert_tensor_metadata":
                    node.graph.erase_node(node)
            for graph in graphs:
                graph.recompile()
        if variant.precision == "half":
            halve_weights(module)
        written = _written(graphs)
        is_pure = "get_attr" not in written
        return Module(
            (lambda: module) if is_pure else partial(copy_sharing_weights, module),
            needs_own_inputs=bool(written),
            is_pure=is_pure,
        )

    def count_operators(self) -> int:
        graphs = _graphs(self._load("cpu").module())
        if "get_attr" in _written(graphs):
            raise NotPossibleError("the module keeps state between calls")
        return sum(node.op == "call_function" for graph in graphs for node in graph.graph.nodes)

    def to_onnx(
        self,
        prewarm: Prewarm,
        structure: ResultStructure,
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> bytes:
        return exported_to_onnx(self._load("cpu"), inputs, outputs)

    def _load(self, device: torch.device) -> torch.export.ExportedProgram:
        program = torch.export.load(io.BytesIO(self.archive.data))
        return torch.export.passes.move_to_device_pass(program, device)


def _parameters(program: torch.export.ExportedProgram) -> list[Parameter]:
    kinds = torch.export.graph_signature
    forms = [
        ["fixed", spec.arg.value]
        if isinstance(spec.arg, kinds.ConstantArgument)
        else ("int" if isinstance(spec.arg, kinds.SymIntArgument) else "tensor")
        for spec in program.graph_signature.input_specs
        if spec.kind is kinds.InputKind.USER_INPUT
    ]
    args, kwargs = pytree.tree_unflatten(range(len(forms)), program.call_spec.in_spec)
    values = [*args, *kwargs.values()]
    names = program.module_call_graph[0].signature.forward_arg_names
    names = names or [f"arg_{place}" for place in range(len(values))]
    return [
        Parameter(name, _form(value, forms), keyword=place >= len(args))
        for place, (name, value) in enumerate(zip(names, values, strict=True))
    ]


def _form(value: object, leaves: Sequence[Form]) -> Form:
    if isinstance(value, int):
        return leaves[value]
    if isinstance(value, dict):
        return ["dict", {key: _form(item, leaves) for key, item in value.items()}]
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, [_form(item, leaves) for item in value]]
    return None


def _graphs(module: torch.nn.Module) -> list[torch.fx.GraphModule]:
    return [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]


def _schema(node: torch.fx.Node) -> torch.FunctionSchema:
    return getattr(node.target, "_schema", None)


def _written(graphs: Sequence[torch.fx.GraphModule]) -> set[str]:
    """Return which of "placeholder" (inputs) and "get_attr" (state) a run may change."""
    written = set()
    for graph in graphs:
        for node in filter(_schema, graph.graph.nodes):
            for target in _targets(node):
                while _is_alias(target):
                    target = target.args[0]
                if target.op == "placeholder" and graph is not graphs[0]:
                    written.add("get_attr")  # a subgraph's argument may be either
                written.add(target.op)
    return written & {"placeholder", "get_attr"}


def _targets(node: torch.fx.Node) -> Iterator[torch.fx.Node]:
    arguments = _schema(node).arguments
    given = {each.name: arg for each, arg in zip(arguments, node.args, strict=False)}
    given.update(node.kwargs)
    trains = given.get("training") or given.get("use_input_stats")
    for each in arguments:
        # Normalisation updates its statistics without saying so in its schema.
        if each.is_write or (trains and each.name == "running_mean"):
            yield from filter(_is_node, pytree.tree_leaves(given.get(each.name)))


def _is_node(value: object) -> bool:
    return isinstance(value, torch.fx.Node)


def _is_alias(node: torch.fx.Node) -> bool:
    if not node.args or not _is_node(node.args[0]):
        return False
    schema = _schema(node)
    if schema is None:
        return node.target is operator.getitem
    # Dropout is the identity at inference, though its schema does not admit it.
    return "dropout" in schema.name or any(each.alias_info for each in schema.returns)
