"""The test models, and the means to write small Fluid programs."""

import ctypes
import mmap
import struct

import numpy as np
from hypothesis import strategies as st

import fdhw
from fdhw.formats.fluid_schema import messages
from tests.support import DATA

MODELS = DATA / "paddle_mobile"

_KINDS = {
    bool: (6, "b"),
    int: (0, "i"),
    float: (1, "f"),
    str: (2, "s"),
    list: (3, "ints"),
    tuple: (4, "floats"),
}

CONV = {"strides": [1, 1], "paddings": [0, 0], "dilations": [1, 1], "groups": 1}
POOL = {
    "pooling_type": "max",
    "ksize": [2, 2],
    "strides": [2, 2],
    "paddings": [0, 0],
    "ceil_mode": False,
    "global_pooling": False,
}


def sample(model, batch):
    """Return a test model's inputs and Paddle's outputs, by name, at batch 1 or 3."""
    with np.load(MODELS / model / "io.npz") as io:
        return tuple(
            {str(name): io[f"b{batch}_{side}{place}"] for place, name in enumerate(io[names])}
            for side, names in (("in", "feed_names"), ("out", "fetch_names"))
        )


def combined(model):
    """Return the bytes of a test model's program and parameters."""
    folder = MODELS / model / "combined"
    return (folder / "model").read_bytes(), (folder / "params").read_bytes()


def record(array, *, quantised=False):
    descriptor = messages()["TensorDesc"](data_type=5, dims=array.shape).SerializeToString()
    header = struct.pack("<IQIi", 0, 0, 0, len(descriptor)) + descriptor
    if not quantised:
        return header + array.astype("<f4").tobytes()
    low, high = array.min(), array.max()
    levels = np.round((array - low) / ((high - low) or 1) * 255).astype(np.uint8)
    return header + struct.pack("<ff", low, high) + levels.tobytes()


def set_attribute(operator, name, value):
    for place in reversed(range(len(operator.attrs))):
        if operator.attrs[place].name == name:
            del operator.attrs[place]
    if value is not None:
        code, field = _KINDS[type(value)]
        operator.attrs.add(name=name, type=code, **{field: value})


class Builder:
    """Writes a program whose input is ``x`` and whose output is the last value computed."""

    def __init__(self, *shape):
        self.message = messages()["Program"]()
        self.block = self.message.blocks.add(idx=0, parent_idx=-1)
        self.weights = {}
        self._random = np.random.default_rng(0)
        for name, kind in (("feed", 9), ("fetch", 10)):
            self.block.vars.add(name=name, persistable=True).type.type = kind
        self.last = self.variable(shape, "x")
        self.operator("feed", {"X": "feed"}, {"Out": "x"}, {"col": 0})

    def variable(self, shape, name=None, *, persistable=False):
        name = name or f"v{len(self.block.vars):02}"
        kind = self.block.vars.add(name=name, persistable=persistable).type
        kind.type, kind.lod_tensor.tensor.data_type = 7, 5
        kind.lod_tensor.tensor.dims.extend(shape)
        return name

    def parameter(self, *shape):
        return self.constant(self._random.uniform(0.1, 1, shape))

    def constant(self, values):
        name = self.variable(values.shape, persistable=True)
        self.weights[name] = values.astype(np.float32)
        return name

    def add(self, kind, declared=(), inputs=None, *, output="Out", notes=(), **attributes):
        """Append an operator, whose result is of shape ``declared`` in the file."""
        inputs = {"X": self.last} if inputs is None else inputs
        self.last = self.variable(declared)
        outputs = {output: self.last, **{slot: self.variable(()) for slot in notes}}
        self.operator(kind, inputs, outputs, attributes)
        return self

    def conv(self, shape, weights, kind="conv2d", **attributes):
        inputs = {"Input": self.last, "Filter": self.parameter(*weights)}
        return self.add(kind, shape, inputs, output="Output", **CONV | attributes)

    def pool(self, shape=(), **attributes):
        return self.add("pool2d", shape, **POOL | attributes)

    def binary(self, kind, other, shape=(), **attributes):
        """``other`` is a variable's name, or the shape of a new parameter."""
        other = other if isinstance(other, str) else self.parameter(*other)
        return self.add(kind, shape, {"X": self.last, "Y": other}, **attributes)

    def mul(self, weights, shape=(), rows=1):
        return self.binary("mul", weights, shape, x_num_col_dims=rows, y_num_col_dims=1)

    def bias(self, channels, shape=()):
        return self.binary("elementwise_add", (channels,), shape, axis=1)

    def batch_norm(self, channels, shape=(), **attributes):
        slots = {slot: self.parameter(channels) for slot in ("Scale", "Bias", "Mean", "Variance")}
        attributes = {"epsilon": 1e-5, "momentum": 0.9, "is_test": True} | attributes
        return self.add("batch_norm", shape, {"X": self.last, **slots}, output="Y", **attributes)

    def finish(self):
        """Return the bytes of the program and of its parameters."""
        self.operator("fetch", {"X": self.last}, {"Out": "fetch"}, {"col": 0})
        program = self.message.SerializeToString()
        del self.block.ops[-1]
        return program, b"".join(record(self.weights[name]) for name in sorted(self.weights))

    def operator(self, kind, inputs, outputs, attributes):
        operator = self.block.ops.add(type=kind)
        for slots, given in ((operator.inputs, inputs), (operator.outputs, outputs)):
            for slot, names in given.items():
                slots.add(parameter=slot, arguments=[names] if isinstance(names, str) else names)
        for name, value in attributes.items():
            set_attribute(operator, name, value)


def detections(batch=-1, **attributes):
    """A detector whose input is both its 4 boxes, and their scores in 4 classes."""
    settings = {
        "background_label": 0,
        "nms_top_k": -1,
        "keep_top_k": 5,
        "nms_threshold": 0.5,
        "nms_eta": 1.0,
        "score_threshold": 0.5,
    }
    inputs = {"BBoxes": "x", "Scores": "x"}
    return Builder(batch, 4, 4).add("multiclass_nms", (4, 6), inputs, **settings | attributes)


@st.composite
def damaged(draw, data):
    """Bytes with a few changed, and perhaps cut short."""
    changed = bytearray(data)
    random = draw(st.randoms(use_true_random=True))  # hypothesis itself favours the first bytes
    for _ in range(draw(st.integers(1, 3))):
        changed[random.randrange(len(data))] = draw(st.integers(0, 255))
    return bytes(changed[: random.choice([None, None, None, random.randrange(len(data))])])


def load(builder, **options):
    program, params = builder.finish()
    return fdhw.load(program, params=params, **options)


def ones(*shape):
    return np.ones(shape, np.float32)


def at_the_end_of_memory(array):
    """Return a copy of ``array`` that an unreadable page follows."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(pages.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
