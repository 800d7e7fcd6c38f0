"""The allow-list: the operators that paddle-mobile computes as Paddle does, and their limits."""

from __future__ import annotations

import math

from fdhw.paddle_mobile import windows
from fdhw.paddle_mobile.rules import Rule, Step, differ
from fdhw.shapes import Shape

# Ignored by the library on every operator, as in ``Rule.ignores``.
IGNORED: dict[str, tuple[object, ...] | None] = {
    # Notes of Paddle's own, and hints to other libraries.
    **dict.fromkeys(["op_role", "op_role_var", "op_namescope", "op_callstack", "op_device"]),
    **dict.fromkeys(["use_cudnn", "use_mkldnn", "use_quantizer", "use_addto", "is_test", "name"]),
    **dict.fromkeys(["exhaustive_search", "workspace_size_MB", "force_fp32_output"]),
    **dict.fromkeys(["with_quant_attr", "out_threshold", "x_data_format", "y_data_format"]),
    # The parameters of fusions that are switched off below.
    **dict.fromkeys(["fuse_alpha", "fuse_beta", "fuse_brelu_threshold"]),
    **dict.fromkeys(["fuse_relu", "fuse_brelu", "fuse_with_relu"], (False,)),
    **dict.fromkeys(["fuse_residual_connection", "fuse_relu_before_depthwise_conv"], (False,)),
    "fuse_activation": ("",),
    # The scales of oneDNN's int8 kernels.
    **dict.fromkeys(["Scale_in", "Scale_out", "Scale_in_eltwise", "Scale_x", "Scale_y"], (1,)),
    **dict.fromkeys(["scale_x", "scale_y", "scale_out", "Scale_weights"], (1, (1,))),
    "mkldnn_data_type": ("float32",),
    **dict.fromkeys(["data_format", "data_layout"], ("NCHW", "AnyLayout")),
}


def _unchanged(step: Step) -> Shape:
    return step.shape()


def _leaky_relu(step: Step) -> Shape:
    if not step["alpha"] <= 1:
        step.refuse_value("alpha", "computes max(x, alpha * x), which is wrong above 1")
    return step.shape()


def _scale(step: Step) -> Shape:
    if not step.get("bias_after_scale", True) and step["bias"] != 0 and step["scale"] != 1:
        step.refuse_value("bias_after_scale", "always adds the bias last")
    return step.shape()


def _dropout(step: Step) -> Shape:
    way = step.get("dropout_implementation", "downgrade_in_infer")
    if way != "downgrade_in_infer" and step["dropout_prob"] != 0:
        step.refuse_value("dropout_implementation", "always scales by 1 - dropout_prob")
    return step.shape()


def _softmax(step: Step) -> Shape:
    shape = step.shape()
    if step.get("axis", -1) not in (-1, len(shape) - 1):
        step.refuse_value("axis", "always normalises the last axis")
    return shape


def _batch_norm(step: Step) -> Shape:
    shape = step.shape(rank=4)
    for slot in ("Scale", "Bias", "Mean", "Variance"):
        if differ(step.shape(slot), shape[1:2]):
            step.refuse(f"its {slot} has shape {step.shape(slot)}, but its X has {shape}")
    if not step.get("is_test", True) and not step.get("use_global_stats", False):
        step.refuse_value("is_test", "never uses the statistics of the batch")
    return shape


def _prelu(step: Step) -> Shape:
    shape = step.shape(rank=4)
    counts = {"all": 1, "channel": shape[1], "element": math.prod(shape[1:])}
    if step["mode"] not in counts:
        step.refuse_value("mode", f"knows only {', '.join(counts)}")
    if math.prod(step.shape("Alpha")) != counts[step["mode"]]:
        step.refuse(f"its Alpha has shape {step.shape('Alpha')}, but its X has {shape}")
    if step["mode"] != "all" and shape[0] > 1:
        step.refuse_value("mode", f"then reads past Alpha at batch {shape[0]}; use batch 1")
    return shape


def _elementwise(step: Step) -> Shape:
    """The library repeats Y along the axes before and after it, and never stretches a size of 1."""
    x, y = step.shape("X"), step.shape("Y")
    axis = len(x) - len(y) if step["axis"] == -1 else step["axis"]
    # Trailing ones are dropped by all but addition, and where nothing is left all of them misread.
    used = y
    while step.operator.type != "elementwise_add" and len(used) > 1 and used[-1] == 1:
        used = used[:-1]
    if axis < 0 or axis + len(y) > len(x) or differ(x[axis : axis + len(used)], used):
        step.refuse(
            f"its Y has shape {y} and its X has {x} with axis={step['axis']}, but the library "
            "cannot broadcast that: the sizes of Y must be a run of those of X"
        )
    # Where three values of a run are left over from its vectors of four, the last goes astray.
    run = math.prod(x[axis + len(y) :])
    if step.operator.type == "elementwise_add" and run % 4 == 3:
        step.refuse(
            f"the library misplaces a sum where each value of Y is added to {run} of X, of shape "
            f"{x}, or to any other count that leaves 3 when divided by 4"
        )
    return x


def _sum(step: Step) -> Shape:
    first, *others = step.shapes("X")
    if any(differ(first, other) for other in others):
        step.refuse(f"its inputs have unequal shapes {step.shapes('X')}")
    return first


def _mul(step: Step) -> Shape:
    x, y = step.shape("X"), step.shape("Y")
    for attribute, shape in (("x_num_col_dims", x), ("y_num_col_dims", y)):
        if not 0 < step[attribute] < len(shape):
            step.refuse_value(attribute, f"cannot split shape {shape} there")
    rows, columns = step["x_num_col_dims"], step["y_num_col_dims"]
    if math.prod(x[rows:]) != math.prod(y[:columns]):
        step.refuse(f"its X of shape {x} cannot be multiplied by its Y of shape {y}")
    step.keeps_nan = math.prod(y[columns:]) == 1
    return x[:rows] + y[columns:]


def _axis(step: Step, shape: Shape) -> int:
    axis: int = step["axis"]
    if not 0 <= axis < len(shape):
        step.refuse_value("axis", f"takes only 0 to {len(shape) - 1} for shape {shape}")
    return axis


def _concat(step: Step) -> Shape:
    shapes = step.shapes("X")
    first, axis = shapes[0], _axis(step, shapes[0])
    before, after = first[:axis], first[axis + 1 :]
    for shape in shapes:
        if len(shape) != len(first) or differ(shape[:axis] + shape[axis + 1 :], before + after):
            step.refuse(f"shapes {shapes} cannot be joined along axis {axis}")
    if len(step.declared("Out")) != len(first):  # the library shifts the axis by the difference
        step.refuse(f"its result is declared with shape {step.declared('Out')}, of another rank")
    return (*before, sum(shape[axis] for shape in shapes), *after)


def _split(step: Step) -> list[Shape]:
    shape, count = step.shape(), len(step.operator.outputs["Out"])
    axis = _axis(step, shape)
    if step["num"]:
        if step["num"] != count or shape[axis] % count != 0:
            step.refuse_value("num", f"cannot cut shape {shape} into {count} equal parts")
        sections = [shape[axis] // count] * count
    else:
        sections = list(step.sizes("sections", count, 1))
        if sum(sections) != shape[axis]:
            step.refuse_value("sections", f"needs them to add up to {shape[axis]}")
    return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sections]


def _slice(step: Step) -> Shape:
    shape = step.shape("Input", rank=4)
    if step["axes"] != (1,) or len(step.declared("Out")) != 4:
        step.refuse_value("axes", "slices only the channels of an image")
    (start,), (end,) = step.sizes("starts", 1, 0), step.sizes("ends", 1, 1)
    if start >= end or end > shape[1]:
        step.refuse_value("ends", f"needs it above {start} and within shape {shape}")
    return (shape[0], end - start, *shape[2:])


def _reshape(step: Step) -> Shape:
    shape, wanted = step.shape(), step["shape"]
    if step.get("inplace", False):
        step.refuse_value("inplace", "then reuses memory that the result still needs")
    if not wanted or min(wanted) < -1 or wanted.count(-1) > 1 or 0 in wanted[len(shape) :]:
        step.refuse_value("shape", f"cannot apply that to shape {shape}")
    # Copied sizes cancel out, so that an unknown batch does not hide the other sizes.
    count = math.prod(size for axis, size in enumerate(shape) if wanted[axis : axis + 1] != (0,))
    known = math.prod(size for size in wanted if size > 0)
    if count % known != 0 if -1 in wanted else count != known:
        step.refuse_value("shape", f"cannot apply that to shape {shape}")
    return tuple(
        count // known if size == -1 else size or shape[axis] for axis, size in enumerate(wanted)
    )


def _flatten(step: Step) -> Shape:
    shape = step.shape()
    axis = _axis(step, shape)
    if step.operator.type == "flatten2" and (len(shape), axis) != (4, 1):
        step.refuse_value("axis", f"flattens only 4 dimensions at axis 1, not shape {shape}")
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def _transpose(step: Step) -> Shape:
    shape, order = step.shape(), step["axis"]
    if len(shape) < 2 or sorted(order) != list(range(len(shape))):
        step.refuse_value("axis", f"needs an order of two or more axes of shape {shape}")
    return tuple(shape[axis] for axis in order)


def _norm(step: Step) -> Shape:
    shape = step.shape()
    if not -len(shape) <= step["axis"] < len(shape):
        step.refuse_value("axis", f"finds no such axis in shape {shape}")
    return shape


_ACTIVATION = Rule(_unchanged, in_place=True)
_ELEMENTWISE = Rule(_elementwise, ("X", "Y"), reads={"axis": "i"})

RULES: dict[str, Rule] = {
    **windows.RULES,
    **dict.fromkeys(["relu", "sigmoid", "tanh", "exp", "log"], _ACTIVATION),
    **dict.fromkeys(["elementwise_add", "elementwise_sub", "elementwise_mul"], _ELEMENTWISE),
    "relu6": Rule(_unchanged, reads={"threshold": "f"}, in_place=True),
    "leaky_relu": Rule(_leaky_relu, reads={"alpha": "f"}, in_place=True),
    "prelu": Rule(_prelu, ("X", "Alpha"), reads={"mode": "s"}),
    "scale": Rule(_scale, reads={"scale": "f", "bias": "f"}, may_read={"bias_after_scale": "b"}),
    "dropout": Rule(
        _dropout,
        reads={"dropout_prob": "f"},
        ignores={
            "is_test": (True,),
            **dict.fromkeys(["dropout_implementation", "seed", "fix_seed"]),
        },
    ),
    "softmax": Rule(_softmax, may_read={"axis": "i"}),
    "batch_norm": Rule(
        _batch_norm,
        ("X", "Scale", "Bias", "Mean", "Variance"),
        "Y",
        reads={"epsilon": "f", "momentum": "f"},
        ignores={"use_global_stats": None, "trainable_statistics": (False,)},
    ),
    "norm": Rule(_norm, scratch=("Norm",), reads={"axis": "i", "epsilon": "f"}),
    "sum": Rule(_sum, several="X"),
    "mul": Rule(_mul, ("X", "Y"), reads={"x_num_col_dims": "i", "y_num_col_dims": "i"}),
    "concat": Rule(_concat, several="X", reads={"axis": "i"}),
    "split": Rule(_split, several="Out", reads={"axis": "i", "num": "i", "sections": "ints"}),
    "slice": Rule(
        _slice,
        ("Input",),
        reads={"axes": "ints", "starts": "ints", "ends": "ints"},
        ignores={"infer_flags": None, "decrease_axis": ((),)},
    ),
    "reshape": Rule(_reshape, empty=("Shape",), reads={"shape": "ints"}, may_read={"inplace": "b"}),
    "reshape2": Rule(
        _reshape,
        empty=("Shape",),
        scratch=("XShape",),
        reads={"shape": "ints"},
        may_read={"inplace": "b"},
    ),
    **dict.fromkeys(["flatten", "flatten2"], Rule(_flatten, reads={"axis": "i"})),
    "transpose": Rule(_transpose, reads={"axis": "ints"}),
    "transpose2": Rule(_transpose, scratch=("XShape",), reads={"axis": "ints"}),
}
