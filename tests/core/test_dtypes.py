import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fdhw import InputError, UnavailableError, dtypes
from fdhw.dtypes import as_dtype

# Written out code by code from the vendors' headers, apart from the tables that they check.
PADDLE = {0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64"}
PADDLE |= {20: "uint8", 21: "int8"}
CODES = {
    "SOPHGO": {0: "float32", 1: "float16", 2: "int8", 3: "uint8", 4: "int16", 5: "uint16"}
    | {6: "int32", 7: "uint32", 8: "bfloat16"},
    "TENSORRT": {0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "bool", 5: "uint8"}
    | {6: "float8_e4m3fn", 7: "bfloat16", 8: "int64", 11: "float8_e8m0fnu"},
    "FASTDEPLOY": PADDLE,
    "FLUID": PADDLE | {22: "bfloat16", 23: "complex64", 24: "complex128"},
    "PADDLE2ONNX": {0: "float32", 1: "float64", 2: "uint8", 3: "int8", 4: "int32", 5: "int64"}
    | {6: "float16"},
}


@pytest.mark.parametrize("title", CODES)
def test_a_table_holds_the_vendors_codes_and_no_others(title):
    table, codes = getattr(dtypes, title), CODES[title]
    for code in range(-3, 300):
        if code in codes:
            assert table.to_numpy(np.int32(code)).name == codes[code]
        else:
            with pytest.raises(InputError):
                table.to_numpy(code)


@pytest.mark.parametrize("title", dtypes.__all__)
def test_every_dtype_round_trips_or_is_refused(title):
    table = getattr(dtypes, title)
    for dtype in map(as_dtype, dtypes.NAMES):
        if dtype.name in table.names:
            assert table.to_numpy(table.from_numpy(dtype)) is dtype
            assert table.from_numpy(dtype.newbyteorder()) == table.from_numpy(dtype.name)
        else:
            with pytest.raises(InputError, match=dtype.name):
                table.from_numpy(dtype)


@given(
    st.sampled_from(dtypes.__all__),
    st.one_of(
        st.integers(min_value=25),
        st.integers(max_value=-1),
        st.sampled_from([None, True, False, 0.0, 1.0, "0", "float32", np.float32, (2, 32, 1)]),
        st.tuples(st.integers(), st.integers(min_value=129)),
    ),
)
def test_an_unknown_code_raises(title, code):
    with pytest.raises(InputError, match="not a known"):
        getattr(dtypes, title).to_numpy(code)


@pytest.mark.parametrize(
    ("table", "code"),
    [("SOPHGO", 9), ("SOPHGO", 10), ("TENSORRT", 9), ("TENSORRT", 10), ("DLPACK", (0, 4))],
)
def test_packed_tensors_are_refused_as_such(table, code):
    with pytest.raises(InputError, match="packed 4-bit"):
        getattr(dtypes, table).to_numpy(code)


def test_dlpack_takes_a_code_and_bits():
    assert dtypes.DLPACK.to_numpy(2, 32) == dtypes.DLPACK.to_numpy((2, 32)) == np.float32
    assert dtypes.DLPACK.from_numpy("bfloat16") == (4, 16)
    assert dtypes.DLPACK.from_numpy(bool) == (6, 8)
    assert dtypes.DLPACK.from_numpy("float8_e4m3fn") == (10, 8)


def test_torch_dtypes_hold_the_same_bits():
    import torch

    for name in dtypes.TORCH.names:
        ones = torch.ones(2).to(dtypes.TORCH.from_numpy(name))
        assert ones.view(torch.uint8).numpy().tobytes() == np.ones(2, as_dtype(name)).tobytes()


def test_the_torch_table_says_when_torch_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UnavailableError, match="'torch' extra"):
        dtypes.TORCH.from_numpy("float32")


@pytest.mark.parametrize(
    "like", [None, "", "float33", object, "U3", "M8[s]", np.longdouble, "f4,f4", "(2,)f4", 3, [1]]
)
def test_nothing_falls_back_to_a_default(like):
    with pytest.raises(InputError):
        as_dtype(like)


def test_every_spelling_gives_the_one_native_dtype():
    for like in ("int64", ">i8", "q", np.longlong, int):
        assert as_dtype(like) is np.dtype(np.int64)
