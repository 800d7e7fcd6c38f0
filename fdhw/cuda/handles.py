"""Find and check the raw handles of other libraries' streams."""

from __future__ import annotations

import ctypes
import mmap

from fdhw.cuda.runtime import PER_THREAD_STREAM
from fdhw.errors import InputError
from fdhw.options import integer

_libc = ctypes.CDLL(None)


def checked_handle(value: object) -> int:
    """Return a raw stream handle. CUDA dereferences one unchecked, so refuse what cannot be one."""
    handle = integer("a stream handle", value, 0, 2**64 - 1)
    if handle > PER_THREAD_STREAM and (handle % 8 or not _is_mapped(handle)):
        raise InputError(f"{handle:#x} is not the handle of a CUDA stream")
    return handle


def _is_mapped(address: int) -> bool:
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return not _libc.mincore(page, ctypes.c_size_t(1), ctypes.create_string_buffer(1))


def handle_of(stream: object) -> int:
    """Return the handle of another library's stream."""
    value = stream
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        answer = protocol() if callable(protocol) else protocol
        if not (isinstance(answer, tuple) and len(answer) == 2 and answer[0] == 0):
            raise InputError(f"__cuda_stream__ gave {answer!r}, not (0, handle)")
        value = answer[1]
    elif hasattr(stream, "cuda_stream"):  # torch
        value = stream.cuda_stream
    elif hasattr(stream, "ptr") and not hasattr(stream, "dtype"):  # CuPy and Polygraphy
        value = stream.ptr
    elif type(stream).__name__ in ("cudaStream_t", "CUstream"):  # cuda.bindings
        value = int(stream)  # type: ignore[call-overload]
    handle = checked_handle(value)
    if handle == PER_THREAD_STREAM:
        raise InputError("the per-thread default stream cannot be borrowed: each thread's differs")
    return handle
