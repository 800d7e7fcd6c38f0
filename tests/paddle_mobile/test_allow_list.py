"""What the library would compute wrongly is refused by name, and its near neighbours are not."""

import pytest

import fdhw
from tests.paddle_mobile.programs import MODELS, Builder, load, ones

pytestmark = pytest.mark.usefixtures("stub_paddle_mobile")


def image(channels=2, height=6, width=6):
    return Builder(-1, channels, height, width)


def conv(**attributes):
    return image().conv((-1, 3, 4, 4), (3, 2, 3, 3), **attributes)


def depthwise(height, width, window, **attributes):
    shape, weights = (-1, 2, -1, -1), (2, 1, window, window)
    return image(2, height, width).conv(shape, weights, "depthwise_conv2d", groups=2, **attributes)


def deconv(window, **attributes):
    return image().conv((), (2, 3, window, window), "conv2d_transpose", **attributes)


def with_input(kind, slot, shape, **attributes):
    builder = image()
    return builder.add(kind, (), {"X": "x", slot: builder.parameter(*shape)}, **attributes)


def reshape(**attributes):
    return image().add("reshape2", (), {"X": "x", "Shape": []}, notes=["XShape"], **attributes)


def resize(**attributes):
    return image().add("nearest_interp", **{"out_h": 3, "out_w": 9} | attributes)


def pad(**attributes):
    return image().add(
        "pad2d", **{"paddings": [1, 0, 0, 2], "mode": "constant", "pad_value": 0.0} | attributes
    )


def cut(axis, start, end):
    return image(4).add("slice", (-1,) * 4, {"Input": "x"}, axes=[axis], starts=[start], ends=[end])


def joined(axis):
    return image().add("concat", (-1,) * 4, {"X": ["x", "x"]}, axis=axis)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("edge/unsupported_cos/combined", "operator cos"),
        ("edge/topk_int64/combined", "int64"),
        ("edge/cast_int32/combined", "int32"),
        ("edge/conv_same/combined", "conv2d.*padding_algorithm='SAME'"),
        ("paddle2/p2_linear", "matmul_v2"),
        ("paddle2/p2_convnet/m.pdmodel", "flatten_contiguous_range, matmul_v2"),
        ("paddle2/p2_conv/m.pdmodel", r"elementwise_add.*\(1, 4, 1, 1\)"),
    ],
)
def test_saved_models_are_refused_before_any_native_call(stub_paddle_mobile, model, words):
    with pytest.raises(fdhw.ModelError, match=words):
        fdhw.load(MODELS / model)
    assert stub_paddle_mobile.calls == []


REFUSED = {
    "conv2d.*data_format": conv(data_format="NHWC"),
    "conv2d.*paddings": conv(paddings=[0, 1, 0, 1]),
    "conv2d.*padding_algorithm": conv(padding_algorithm="VALID", paddings=[1, 1]),
    "conv2d.*fuse_relu": conv(fuse_relu=True),
    "conv2d.*from_the_future": conv(from_the_future=1),
    "conv2d.*groups is of a type": conv(groups=1.0),
    "conv2d.*lacks the attribute dilations": conv(dilations=None),
    r"conv2d.*strides=\[0": conv(strides=[0, 1]),
    r"conv2d.*strides=\[1, 5": conv(strides=[1, 5]),
    "conv2d.*without 3 channels": image().conv((-1, -1, 4, 4), (3, 2, 3, 3)),
    "conv2d.*smaller than its Filter": image().conv((-1, 3, 1, 1), (3, 2, 7, 7)),
    "depthwise_conv2d.*dilations": depthwise(6, 6, 3, dilations=[2, 2]),
    "depthwise_conv2d.*borders.*6, 1": depthwise(6, 1, 3, paddings=[1, 1]),
    "depthwise_conv2d.*borders.*3, 6": depthwise(3, 6, 5, paddings=[2, 2]),
    "conv2d_transpose.*even width": deconv(3, strides=[2, 2]),
    "conv2d_transpose.*output_size": deconv(2, strides=[2, 2], output_size=[13, 13]),
    "pool2d.*adaptive": image().pool(adaptive=True),
    "pool2d.*padding_algorithm": image().pool(padding_algorithm="SAME"),
    "pool2d.*strides": image().pool(strides=[1, 2]),
    "pool2d.*exclusive": image().pool(pooling_type="avg", paddings=[1, 1], exclusive=False),
    "pool2d.*ceil_mode": image(2, 5, 5).pool(paddings=[1, 1], ceil_mode=True),
    "pool2d.*borders": image(2, 1, 6).pool(ksize=[3, 3], strides=[1, 1], paddings=[1, 1]),
    "softmax.*axis=1": image().add("softmax", axis=1),
    "scale.*bias_after_scale": image().add("scale", scale=2.0, bias=1.0, bias_after_scale=False),
    "scale.*ScaleTensor": with_input("scale", "ScaleTensor", (1,), scale=1.0, bias=0.0),
    "leaky_relu.*alpha": image().add("leaky_relu", alpha=2.0),
    "dropout.*upscale_in_train": image().add(
        "dropout", dropout_prob=0.5, dropout_implementation="upscale_in_train"
    ),
    "batch_norm.*data_layout": image().batch_norm(2, data_layout="NHWC"),
    "batch_norm.*is_test": image().batch_norm(2, is_test=False),
    "batch_norm.*4 dimensions": Builder(-1, 2).batch_norm(2),
    r"elementwise_add.*\(2, 1, 1\)": image().binary("elementwise_add", (2, 1, 1), axis=1),
    r"elementwise_mul.*\(2, 1, 6\)": image().binary("elementwise_mul", (2, 1, 6), axis=1),
    "elementwise_add.*leaves 3": image(2, 3, 5).bias(2),
    "mul.*cannot be multiplied": image().mul((70, 3)),
    "concat.*axis=-1": joined(-1),
    "slice.*axes": cut(2, 0, 1),
    "slice.*ends": cut(1, 0, 5),
    "pad2d.*mode": pad(mode="reflect"),
    "pad2d.*pad_value": pad(pad_value=1.0),
    "nearest_interp.*align_corners": resize(align_corners=False),
    "nearest_interp.*out_h": resize(out_h=-1, scale=2.0),
    "reshape2.*inplace": reshape(shape=[0, -1], inplace=True),
    "reshape2.*shape": reshape(shape=[0, 7]),
    "relu.*nothing has computed": image().add("relu", (), {"X": "elsewhere"}),
    "over the limit": Builder(1, 2**14, 1).mul((1, 2**15), rows=2),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_the_library_misreads_is_refused_at_load(words):
    with pytest.raises(fdhw.ModelError, match=words):
        load(REFUSED[words])


@pytest.mark.parametrize(
    ("builder", "shape"),
    [
        (conv(padding_algorithm="VALID", data_format="AnyLayout", use_cudnn=True), (3, 4, 4)),
        (conv(dilations=[2, 2], paddings=[0, 1]), (3, 2, 4)),
        (depthwise(1, 1, 3, paddings=[1, 1]), (2, 1, 1)),
        (deconv(4, strides=[2, 2], paddings=[1, 1], output_size=[12, 12]), (3, 12, 12)),
        (image().pool(pooling_type="avg", exclusive=False), (2, 3, 3)),
        (image().pool(ksize=[3, 3], ceil_mode=True), (2, 3, 3)),
        (image().pool(ksize=[-1, -1], global_pooling=True), (2, 1, 1)),
        (image().add("softmax", axis=3), (2, 6, 6)),
        (image().add("scale", scale=2.0, bias=0.0, bias_after_scale=False), (2, 6, 6)),
        (image().binary("elementwise_mul", (2, 1, 1), axis=1), (2, 6, 6)),
        (image().batch_norm(2, is_test=False, use_global_stats=True), (2, 6, 6)),
        (image().add("transpose2", notes=["XShape"], axis=[0, 2, 3, 1]), (6, 6, 2)),
        (image().add("flatten2", axis=1), (72,)),
        (reshape(shape=[0, 4, -1]), (4, 18)),
        (joined(1), (4, 6, 6)),
        (cut(1, 1, 4), (3, 6, 6)),
        (pad(), (2, 7, 8)),
        (resize(align_corners=True), (2, 3, 9)),
    ],
)
def test_what_it_computes_correctly_runs(builder, shape):
    with load(builder) as model:
        assert model.outputs[0].shape == (-1, *shape)
        (result,) = model.infer(ones(3, *model.inputs[0].shape[1:])).values()
    assert result.shape == (3, *shape)


def residual():
    return (
        image()
        .conv((-1, 2, 6, 6), (2, 2, 3, 3), paddings=[1, 1])
        .binary("elementwise_add", "x", axis=-1)
    )


def tied():
    builder = Builder(-1, 4)
    weights = builder.parameter(4, 4)
    return builder.mul(weights).bias(4).mul(weights).bias(4)


@pytest.mark.parametrize(
    ("builder", "words"),
    [
        (conv().bias(3).batch_norm(3).add("relu"), "elementwise_add and batch_norm"),
        (residual(), "for a bias"),
        (Builder(2, 4).mul((4, 2), (2, 2)).binary("elementwise_add", (2,), axis=0), "for a bias"),
        (tied(), "rewrites its Y"),
        (Builder(-1, 3, 4).mul((4, 2), rows=2).binary("elementwise_add", (2,), axis=2), "matrices"),
    ],
)
def test_a_wrong_fusion_is_refused_only_when_optimising(builder, words):
    with pytest.raises(fdhw.ModelError, match=f"optimize=True.*{words}"):
        load(builder, optimize=True)
    load(builder).close()


def test_faults_of_large_batches_leave_batch_1_alone():
    with load(with_input("prelu", "Alpha", (2,), mode="channel")) as model:
        with pytest.raises(fdhw.InputError, match=r"prelu.*batch 2"):
            model.infer(ones(2, 2, 6, 6))
        model.infer(ones(1, 2, 6, 6))
    wide = image(32, 20, 20).conv((-1, 32, 18, 18), (32, 32, 3, 3))
    with pytest.raises(fdhw.ModelError, match="Winograd"):
        load(wide, lod_mode=False, batch_size=2)
    load(wide, lod_mode=False).close()
