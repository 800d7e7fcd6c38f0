"""The protobuf messages of a Fluid program, as far as fdhw reads them.

They are described at run time, because generated code is tied to one release of protobuf.
Enumerations are read as integers, so that a code from a newer Paddle is seen and not dropped.
"""

from __future__ import annotations

from functools import cache
from typing import Any

Message = Any  # its class is made at run time

# Message: {field: (number, type)}. A type that ends in * repeats.
_MESSAGES = {
    "TensorDesc": {"data_type": (1, "int32"), "dims": (2, "int64*")},
    "LoDTensorDesc": {"tensor": (1, "TensorDesc"), "lod_level": (2, "int32")},
    "VarType": {"type": (1, "int32"), "lod_tensor": (3, "LoDTensorDesc")},
    "Var": {"name": (1, "string"), "type": (2, "VarType"), "persistable": (3, "bool")},
    "Slot": {"parameter": (1, "string"), "arguments": (2, "string*")},
    "Attr": {
        "name": (1, "string"),
        "type": (2, "int32"),
        "i": (3, "int32"),
        "f": (4, "float"),
        "s": (5, "string"),
        "ints": (6, "int32*"),
        "floats": (7, "float*"),
        "strings": (8, "string*"),
        "b": (10, "bool"),
        "bools": (11, "bool*"),
        "l": (13, "int64"),
        "longs": (15, "int64*"),
    },
    "Op": {
        "inputs": (1, "Slot*"),
        "outputs": (2, "Slot*"),
        "type": (3, "string"),
        "attrs": (4, "Attr*"),
    },
    "Block": {
        "idx": (1, "int32"),
        "parent_idx": (2, "int32"),
        "vars": (3, "Var*"),
        "ops": (4, "Op*"),
    },
    "Version": {"version": (1, "int64")},
    "Program": {"blocks": (1, "Block*"), "version": (4, "Version")},
}


@cache
def messages() -> dict[str, Message]:
    """Return the message classes by name."""
    from google.protobuf import descriptor_pb2, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="fdhw/fluid.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, spelling) in fields.items():
            kind = spelling.rstrip("*")
            label = kinds.LABEL_OPTIONAL if kind == spelling else kinds.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return dict(message_factory.GetMessages([file]))


def parse(name: str, data: bytes) -> Message:
    """Return ``data`` as the message ``name``, or ``None`` if it is not one."""
    from google.protobuf.message import DecodeError

    try:
        return messages()[name].FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None
