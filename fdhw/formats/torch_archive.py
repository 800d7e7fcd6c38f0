"""Describe TorchScript and ``torch.export`` files with no torch, running none of their code."""

from __future__ import annotations

import ast
import json
import pickletools
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fdhw.errors import ModelError
from fdhw.formats import zips
from fdhw.info import ModelInfo, NetworkInfo, TensorInfo
from fdhw.sources import Source

TORCHSCRIPT, EXPORTED = "torchscript", "pt2"

OutputPath = tuple[int | str, ...]

_ENTRY = re.compile(
    r"[^/]*/(data\.pkl|constants\.pkl|version|byteorder|archive_\w+|(\.?data|code|extra|models)/.*)"
)
_OLD_CHECKPOINT_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_EXPORTED_GRAPH = "models/model.json"
_EXPORTED_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64"], 1)),
    6: "float16",
    7: "float32",
    8: "float64",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    34: "uint32",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    35: "uint64",
}
_SCALAR_DTYPES = {"int": "int64", "float": "float64", "bool": "bool"}


@dataclass(frozen=True)
class Archive:
    """A torch file that is known to be whole."""

    format: str
    data: bytes
    metadata: dict[str, Any]
    uses_torchvision: bool


def recognizes(source: Source) -> bool:
    """Tell whether torch wrote ``source``. Checkpoints count, so that they can be explained."""
    first = zips.first_name(source)
    if first is None:
        return _is_bare_weights(source.head())
    if _ENTRY.fullmatch(first):
        return True
    try:  # it may have been unpacked and zipped again
        with zips.opened(source) as archive:
            return any(name.endswith(("/data.pkl", _EXPORTED_GRAPH)) for name in archive.namelist())
    except ModelError:
        return False


def checkpoint_error(what: object) -> ModelError:
    """Return the error for weights that come without the code to run them."""
    return ModelError(
        f"{what} is a checkpoint: it has weights, but no graph to run. Load it into its module, "
        "then pass that module, or export it with torch.export.save(torch.export.export(module, "
        "(x,)), 'model.pt2') or as TorchScript with torch.jit.script(module).save('model.pt')"
    )


def read(source: Source) -> Archive:
    """Return the content of ``source``, checked against its checksums, which torch ignores."""
    data = zips.as_bytes(source)
    _check_is_zip(source)
    with zips.opened(source) as archive:
        entries = _Entries(archive, source)
        zips.check_sums(archive)
        code = (entries.text(name) for name in entries.names if _is_code(name))
        uses_torchvision = any(b"ops.torchvision." in text for text in code)
        return Archive(entries.format, data, entries.extra_files(), uses_torchvision)


def describe(source: Source) -> ModelInfo:
    """Answer ``fdhw.inspect``."""
    _check_is_zip(source)
    with zips.opened(source) as archive:
        entries = _Entries(archive, source)
        network = _scripted(entries) if entries.format == TORCHSCRIPT else _exported(entries)
        return ModelInfo(entries.format, {"forward": network}, metadata=entries.extra_files())


def output_name(path: Sequence[int | str]) -> str:
    """Name the output that is reached from a module's result by the indices and keys ``path``."""
    if not path:
        return "output"
    return ("output_" if isinstance(path[0], int) else "") + ".".join(map(str, path))


class _Entries:
    """The files of an archive, which torch puts under one folder of any name."""

    def __init__(self, archive: zipfile.ZipFile, source: Source) -> None:
        self._archive = archive
        self.source = source
        self.names = {n.partition("/")[2]: n for n in archive.namelist() if not n.endswith("/")}
        if "constants.pkl" in self.names:
            self.format = TORCHSCRIPT
        elif _EXPORTED_GRAPH in self.names:
            self.format = EXPORTED
        elif "data.pkl" in self.names:
            raise checkpoint_error(source)
        else:
            raise ModelError(f"{source} holds neither TorchScript nor a torch.export program")

    def text(self, name: str) -> bytes:
        return zips.read_text(self._archive, self.names[name])

    def extra_files(self) -> dict[str, Any]:
        extras = (name for name in self.names if name.startswith("extra/"))
        return {name.removeprefix("extra/"): _decoded(self.text(name)) for name in extras}


def _check_is_zip(source: Source) -> None:
    if zips.first_name(source) is None:
        if _is_bare_weights(source.head()):
            raise checkpoint_error(source)
        raise ModelError(f"{source} is not a TorchScript, .pt2 or .poros file")


def _is_bare_weights(head: bytes) -> bool:
    is_safetensors = head[4:10] == b'\0\0\0\0{"'
    return is_safetensors or (head.startswith(b"\x80") and _OLD_CHECKPOINT_MAGIC in head[:24])


def _is_code(name: str) -> bool:
    return name == _EXPORTED_GRAPH or (name.startswith("code/") and name.endswith(".py"))


def _decoded(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _scripted(entries: _Entries) -> NetworkInfo:
    """Read ``forward``'s signature, which is all that TorchScript says of its tensors."""
    operations = islice(pickletools.genops(entries.text("data.pkl")), 4)  # lists, never runs
    root = [str(value) for code, value, _ in operations if code.name == "GLOBAL"]
    module, _, name = root[0].partition(" ")
    code = entries.text(f"code/{module.replace('.', '/')}.py").decode()
    body = code.partition(f"class {name}(")[2].partition("\nclass ")[0]
    # Only the header is parsed: the body need not be valid Python.
    header = re.search(r"^  (def forward\(.*?\) -> .*?:)$", body, re.MULTILINE | re.DOTALL)
    if header is None:
        raise ModelError(f"the module in {entries.source} has no forward method")
    try:
        function: Any = ast.parse(f"{header[1]} ...").body[0]
    except SyntaxError as error:
        raise ValueError(error.msg) from error
    parameters = function.args.args
    required = parameters[1 : len(parameters) - len(function.args.defaults)]
    inputs = [
        TensorInfo(".".join(map(str, path)), *described)
        for parameter in required
        for path, described in _annotated(parameter.annotation, (parameter.arg,), lists=True)
    ]
    try:
        results = list(_annotated(function.returns, (), lists=False))
    except LookupError:
        results = []
    outputs = [TensorInfo(output_name(path), *described) for path, described in results]
    return NetworkInfo(tuple(inputs), tuple(outputs))


def _annotated(
    annotation: Any, path: OutputPath, *, lists: bool
) -> Iterator[tuple[OutputPath, tuple[Any, ...]]]:
    """Yield a type's tensors. For a result, raise ``LookupError`` if only a run can list them."""
    text = ast.unparse(annotation)
    if text in _SCALAR_DTYPES:
        yield path, ((), _SCALAR_DTYPES[text])
    elif text.startswith("Tuple["):
        for place, item in enumerate(getattr(annotation.slice, "elts", [annotation.slice])):
            yield from _annotated(item, (*path, place), lists=lists)
    elif lists and text.startswith("List["):
        yield from _annotated(annotation.slice, (*path, 0), lists=lists)
    elif text == "Tensor" or lists:
        yield path, ()
    elif text != "NoneType":
        raise LookupError(text)


def _exported(entries: _Entries) -> NetworkInfo:
    module = json.loads(entries.text(_EXPORTED_GRAPH))["graph_module"]
    tensors, signature = module["graph"]["tensor_values"], module["signature"]
    call = module["module_call_graph"][0]["signature"]
    fields = module.get("treespec_namedtuple_fields", {})

    def described(role: str, names: list[str]) -> Iterator[TensorInfo]:
        specs = [spec[f"user_{role}"] for spec in _user_specs(signature, role)]
        for name, spec in zip(names, specs, strict=True):
            if spec is not None and "as_tensor" in spec["arg"]:
                tensor = tensors[spec["arg"]["as_tensor"]["name"]]
                shape = [size.get("as_int", -1) for size in tensor["sizes"]]
                yield TensorInfo(name, shape, _EXPORTED_DTYPES.get(tensor["dtype"]))

    positional, keywords = json.loads(call["in_spec"])[1]["children_spec"]
    arguments = positional["children_spec"] + keywords["children_spec"]
    names = call.get("forward_arg_names") or [f"arg_{place}" for place in range(len(arguments))]
    inputs = [
        ".".join(map(str, path))
        for name, argument in zip(names, arguments, strict=True)
        for path in _leaves(argument, (name,), {})
    ]
    outputs = [output_name(path) for path in _leaves(json.loads(call["out_spec"])[1], (), fields)]
    return NetworkInfo(tuple(described("input", inputs)), tuple(described("output", outputs)))


def _user_specs(signature: Any, role: str) -> Iterator[Any]:
    for spec in signature[f"{role}_specs"]:
        if f"user_{role}" in spec:
            yield spec
        elif "constant_input" in spec:
            yield {"user_input": None}


def _leaves(tree: Any, path: OutputPath, fields: Any) -> Iterator[OutputPath]:
    """Yield the path of each leaf of a serialised pytree."""
    if tree["type"] is None:
        yield path
        return
    children = tree["children_spec"]
    keys: Sequence[Any] = range(len(children))
    if tree["type"].lower().endswith("dict") and isinstance(tree["context"], str):
        keys = [str(key) for key in json.loads(tree["context"])]
    elif tree["type"].endswith("namedtuple") and tree["context"] in fields:
        keys = fields[tree["context"]]["field_names"]
    for key, child in zip(keys, children, strict=True):
        yield from _leaves(child, (*path, key), fields)
