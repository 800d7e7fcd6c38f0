"""Sophgo's C API with little in between, for the stub and for the real runtime alike."""

from contextlib import ExitStack, contextmanager

import numpy as np

from fdhw import TensorInfo, dtypes, testing
from tests.support import DATA


def model_file(name):
    return (DATA / "sophgo" / f"{name}.bmodel").read_bytes()


def tiny_model(shape=(1, 4), **options):
    """Network ``main``, from float32 ``x`` to ``y`` of the same shape."""
    x, y = (TensorInfo(name, shape, "float32") for name in "xy")
    return testing.bmodel([x], [y], **options)


class Raw:
    """A handle on one device. Leaving its block frees what ``malloc`` and ``runtime`` made."""

    def __init__(self, library, device=0):
        self.library, self.lib, self.ffi = library, library.lib, library.ffi
        self.new_layout = library.has("bmrt_launch_tensor_multi_cores")
        handle = self.ffi.new("bm_handle_t *")
        assert self.lib.bm_dev_request(handle, device) == 0
        self.handle = handle[0]
        self._undo = ExitStack()
        self._undo.callback(self.lib.bm_dev_free, self.handle)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._undo.close()

    def try_malloc(self, size):
        """Return the status, and memory that is the caller's to free."""
        mem = self.ffi.new("bm_device_mem_t *")
        return self.lib.bm_malloc_device_byte(self.handle, mem, size), mem[0]

    def malloc(self, size):
        status, mem = self.try_malloc(size)
        assert status == 0
        self._undo.callback(self.free, mem)
        return mem

    def free(self, mem):
        self.lib.bm_free_device(self.handle, mem)

    def part(self, mem, offset, size):
        return self.ffi.new("bm_device_mem_t *", {"address": mem.address + offset, "size": size})[0]

    def write(self, mem, data):
        data = np.asarray(data).tobytes()
        return self.lib.bm_memcpy_s2d_partial(self.handle, mem, data, len(data))

    def upload(self, array):
        mem = self.malloc(array.nbytes)
        assert self.write(mem, array) == 0
        return mem

    def read(self, mem, dtype=np.uint8, size=None):
        data = np.zeros(mem.size if size is None else size, np.uint8)
        self.lib.bm_memcpy_d2s_partial(self.handle, self.ffi.from_buffer(data), mem, data.size)
        return data.view(dtype)

    def runtime(self, model=None, flags=0):
        runtime = self.lib.bmrt_create(self.handle)
        self._undo.callback(self.lib.bmrt_destroy, runtime)
        if flags:
            self.lib.bmrt_set_flags(runtime, flags)
        if model is not None:
            assert self.lib.bmrt_load_bmodel_data(runtime, model, len(model))
        return runtime

    def stages(self, info):
        struct = "bm_stage_info_t *" if self.new_layout else "bm_stage_info_small_t *"
        return self.ffi.cast(struct, info.stages)[0 : info.stage_num]

    def launch(self, runtime, inputs, outputs, network="main", cores=None):
        """Each input is memory, a shape and a dtype. Return the output tensors, or ``None``."""
        given = self.ffi.new(
            "bm_tensor_t[]",
            [
                (dtypes.SOPHGO.from_numpy(np.dtype(dtype)), (len(shape), shape), mem, 0)
                for mem, shape, dtype in inputs
            ],
        )
        results = self.ffi.new("bm_tensor_t[]", [{"device_mem": mem} for mem in outputs])
        call = (runtime, network.encode(), given, len(given), results, len(results), True, False)
        if cores is None:
            return results if self.lib.bmrt_launch_tensor_ex(*call) else None
        started = self.lib.bmrt_launch_tensor_multi_cores(*call, cores, len(cores))
        return results if started else None

    def start(self, runtime, source, target, shape=(1, 4), **options):
        """Launch a ``tiny_model``."""
        return self.launch(runtime, [(source, shape, "float32")], [target], **options)

    def sync(self):
        return self.lib.bm_thread_sync(self.handle)

    def maintain(self, action, mem):
        function = getattr(self.lib, f"bm_mem_{action}_device_mem")
        return function(self.handle, self.ffi.addressof(mem))

    def map(self, mem):
        """Return the status and a view."""
        host = self.ffi.new("unsigned long long *")
        status = self.lib.bm_mem_mmap_device_mem(self.handle, self.ffi.addressof(mem), host)
        if status:
            return status, None
        return 0, np.frombuffer(self.ffi.buffer(self.ffi.cast("void *", host[0]), mem.size), "u1")

    def unmap(self, view):
        return self.lib.bm_mem_unmap_device_mem(self.handle, self.ffi.from_buffer(view), view.size)

    @contextmanager
    def mapped(self, mem):
        view = self.map(mem)[1]
        yield view
        self.unmap(view)


def shape_of(shape):
    return tuple(shape.dims[0 : shape.num_dims])
