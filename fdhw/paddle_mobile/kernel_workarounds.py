"""Keep the library away from two faulty kernels, by edits that leave a program's meaning alone.

Its 1x1 kernel overruns its scratch buffer and, built with GCC, adds a bias that was never written.
Its Winograd kernel writes the results of a whole batch over the first.
"""

from __future__ import annotations

from fdhw.formats import fluid_schema
from fdhw.formats.fluid import Program
from fdhw.paddle_mobile.windows import CONVOLUTIONS


def with_workarounds(program: Program, data: bytes, *, lod_mode: bool) -> bytes:
    """Return the bytes to load for ``program``, which are ``data`` itself if it needs no edit."""
    filters = {
        name: program.variables[name].shape or ()
        for operator in program.operators
        if operator.type in CONVOLUTIONS
        for name in operator.inputs["Filter"]
    }
    pointwise = {name for name, shape in filters.items() if shape[2:] == (1, 1)}
    wide = any(shape[2:] == (3, 3) and min(shape[:2]) >= 32 for shape in filters.values())
    if not (pointwise or (wide and lod_mode)):
        return data
    message = fluid_schema.parse("Program", data)
    if lod_mode:  # both kernels are picked only for images that are declared large enough
        for variable in message.blocks[0].vars:
            dims = variable.type.lod_tensor.tensor.dims
            if not variable.persistable and len(dims) == 4:
                dims[2:] = [-1, -1]
    else:  # a dilation means nothing to a window of one pixel, but rules out the 1x1 kernel
        for operator, written in zip(program.operators, message.blocks[0].ops, strict=True):
            if operator.type in CONVOLUTIONS and operator.inputs["Filter"][0] in pointwise:
                next(each for each in written.attrs if each.name == "dilations").ints[:] = [2, 2]
    return bytes(message.SerializeToString())
