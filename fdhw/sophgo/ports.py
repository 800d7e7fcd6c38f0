"""A network's inputs and outputs, as the ``bm_tensor_t`` structs that a launch takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fdhw.dtypes import SOPHGO
from fdhw.errors import DriverError
from fdhw.formats.bmodel import Tensor
from fdhw.formats.bmodel_table import MAX_RANK
from fdhw.shapes import Shape
from fdhw.sophgo.link import Descriptor

# How many launches with host inputs may be in flight. Each needs its own copy of them.
MAX_IN_FLIGHT = 4


class Port:
    """One struct. Its fields are mirrored here, since reading and writing them is slow.

    ``staging`` holds the blocks that stand in for host arrays, and ``staged`` is the bound one.
    """

    def __init__(self, ffi: Any, struct: Any, versions: Sequence[Tensor]) -> None:
        self.name = versions[0].name
        self.dtype = SOPHGO.to_numpy(versions[0].dtype)
        self.capacity = max(version.nbytes for version in versions)
        self.staging: list[Descriptor] = [None] * MAX_IN_FLIGHT
        self.staged: Descriptor = None
        self.address = self.size = 0
        self.fitted: int | None = None  # the address, while the size is exactly the shape's
        self.memory = struct.device_mem
        self.raw_shape = ffi.buffer(ffi.addressof(struct, "shape"))
        self._struct = struct
        struct.dtype = versions[0].dtype
        self.set_shape(versions[0].shape)

    def bind(self, address: int, size: int) -> None:
        """Point the struct at device memory. A launch reads no other field of its descriptor."""
        self.staged = self.fitted = None
        self.memory.address = self.address = address
        self.memory.size = self.size = size

    def set_shape(self, shape: Shape) -> None:
        self._struct.shape = (len(shape), shape)
        self._note(shape)

    def read_shape(self, function: str) -> None:
        """Take up the shape that a launch wrote. Until it changes, ``raw_shape`` is ``seen``."""
        rank = self._struct.shape.num_dims
        shape = tuple(self._struct.shape.dims[0:rank]) if 0 <= rank <= MAX_RANK else (-1,)
        if min(shape, default=0) < 0 or math.prod(shape) * self.dtype.itemsize > self.capacity:
            raise DriverError(
                function, detail=f"it gave {self.name!r} the impossible shape {shape}"
            )
        self._note(shape)

    def _note(self, shape: Shape) -> None:
        self.shape, self.fitted = shape, None
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.seen = self.raw_shape[:]


def make_ports(ffi: Any, stages: Sequence[Sequence[Tensor]]) -> tuple[Any, list[Port]]:
    """Return an array of structs for the inputs, or outputs, of all stages, and a port for each."""
    structs = ffi.new("bm_tensor_t[]", len(stages[0]))
    versions = zip(*stages, strict=True)
    return structs, [Port(ffi, structs[place], tensors) for place, tensors in enumerate(versions)]
