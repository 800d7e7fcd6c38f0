"""Call the shim with no checks, as a careless program would."""

import numpy as np


class RawNet:
    def __init__(self, library, device=0):
        self.lib, self.ffi = library.lib, library.ffi
        made = self.ffi.new("pm_net **")
        assert self.lib.pm_create(library.handle, device, made) == 0
        self.handle = made[0]
        self._borrowed = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.lib.pm_destroy(self.handle)

    @property
    def error(self):
        return self.ffi.string(self.lib.pm_last_error()).decode()

    def load(self, program, params, **options):
        flags = self.ffi.new("pm_load_options *", {"batch_size": 1, "lod_mode": True, **options})
        return self.lib.pm_load_memory(
            self.handle, program, len(program), params, len(params), flags
        )

    def feed(self, name, array):
        self._borrowed.append(array)
        data = self.ffi.from_buffer("float[]", array)
        return self.lib.pm_feed(self.handle, name.encode(), data, array.shape, array.ndim)

    def predict(self):
        return self.lib.pm_predict(self.handle)

    def fetch(self, name, shape):
        """Return the status and the result."""
        result = np.empty(shape, np.float32)
        data = self.ffi.from_buffer("float[]", result)
        return self.lib.pm_fetch(self.handle, name.encode(), data, shape, len(shape)), result
