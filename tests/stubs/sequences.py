"""Raw call sequences. Each returns what it saw, which must be the same on stub and runtime."""

import numpy as np

from fdhw import dtypes
from tests.stubs.raw import Raw, model_file, shape_of
from tests.support import DATA

MODELS = {
    "bm1684x": [
        "bf16_io",
        "dynamic",
        "f16_io",
        "int8_asym",
        "mixed_dtypes",
        "multi_stage",
        "two_nets",
    ],
    "bm1688": ["conv_2core_bm1688"],
    "bm1684": ["conv_f32_bm1684"],
}


def cases(model):
    """Return the network, inputs and outputs of each run that the vendor's tools recorded."""
    found = {}
    with np.load(DATA / "sophgo" / f"{model}.npz") as arrays:
        for key, array in arrays.items():
            case, role, *name = key.split("/")
            entry = found.setdefault(case, {"in": {}, "out": {}})
            if role == "net":
                entry["net"] = str(array)
            elif role in entry:
                entry[role]["/".join(name)] = array
    return list(found.values())


def device(raw):
    lib, ffi = raw.lib, raw.ffi
    count, chip = ffi.new("int *"), ffi.new("unsigned *")
    statuses = lib.bm_dev_getcount(count), lib.bm_get_chipid(raw.handle, chip)
    return statuses, count[0], chip[0], lib.bm_get_devid(raw.handle)


def descriptors(raw):
    mems = [raw.malloc(size) for size in (1, 10, 4096, 5000)]
    return [(mem.address % 4096, mem.size, mem.flags) for mem in mems]


def copies(raw):
    lib, handle = raw.lib, raw.handle
    first = raw.upload(np.arange(64, dtype="u1"))
    piece = raw.ffi.new("char[]", 5)
    statuses = [
        lib.bm_memcpy_s2d_partial_offset(handle, first, b"abc", 3, 7),
        lib.bm_memcpy_d2s_partial_offset(handle, piece, first, 5, 6),
        lib.bm_memcpy_s2d_partial(handle, first, b"", 0),
        raw.write(raw.part(first, 41, 4), np.full(4, 9, "u1")),
    ]
    return statuses, b"".join(piece).hex(), raw.read(first).tolist()


def device_copies(raw):
    source, target = raw.upload(np.arange(64, dtype="u1")), raw.upload(np.zeros(64, "u1"))
    status = raw.lib.bm_memcpy_d2d_byte(raw.handle, target, 3, raw.part(source, 2, 40), 5, 21)
    return status, raw.read(target).tolist()


def fills(raw):
    mem, seen = raw.upload(np.zeros(32, "u1")), []
    for width, offset, size in [
        (1, 1, 5),
        (2, 8, 6),
        (4, 16, 12),
        (4, 0, 10),
        (0, 0, 4),
        (8, 0, 8),
    ]:
        part = raw.part(mem, offset, size)
        status = raw.lib.bm_memset_device_ext(raw.handle, b"abcdefgh", width, part)
        seen.append((status, raw.read(mem).tolist()))
    return seen


def refusals(raw):
    lib, runtime = raw.lib, raw.runtime(model_file("multi_stage"))
    source, target = raw.upload(np.zeros((4, 8), "f4")), raw.malloc(64)
    good = (source, (1, 8), "float32")
    launches = {
        "unknown network": ([good], [target], "nobody"),
        "wrong dtype": ([(source, (1, 8), "int32")], [target], "dense"),
        "between stages": ([(source, (2, 8), "float32")], [target], "dense"),
        "wrong rank": ([(source, (8,), "float32")], [target], "dense"),
        "small input": ([(raw.part(source, 0, 16), (1, 8), "float32")], [target], "dense"),
        "extra input": ([good, good], [target], "dense"),
        "extra output": ([good], [target, target], "dense"),
        "good": ([good], [target], "dense"),
    }
    seen = {name: raw.launch(runtime, *launch) is not None for name, launch in launches.items()}
    raw.sync()
    seen["unknown info"] = bool(lib.bmrt_get_network_info(runtime, b"nobody"))
    for name, model in [("again", "multi_stage"), ("another chip", "conv_f32_bm1684")]:
        data = model_file(model)
        loaded = lib.bmrt_load_bmodel_data(runtime, data, len(data))
        seen[name] = loaded, lib.bmrt_get_network_number(runtime)
    seen["no bytes"] = lib.bmrt_load_bmodel_data(runtime, b"", 0)
    return seen


def _side(raw, info, side):
    count = getattr(info, f"{side}_num")
    fields = [f"{side}_dtypes", f"{side}_scales", f"{side}_zero_point", f"max_{side}_bytes"]
    return {
        "names": [
            raw.ffi.string(name).decode() for name in getattr(info, f"{side}_names")[0:count]
        ],
        **{field: list(getattr(info, field)[0:count]) for field in fields},
        "shapes": [
            [shape_of(shape) for shape in getattr(stage, f"{side}_shapes")[0:count]]
            for stage in raw.stages(info)
        ],
    }


def metadata(raw, runtime):
    names, seen = raw.ffi.new("const char ***"), []
    raw.lib.bmrt_get_network_names(runtime, names)
    for name in names[0][0 : raw.lib.bmrt_get_network_number(runtime)]:
        info = raw.lib.bmrt_get_network_info(runtime, name)
        sides = _side(raw, info, "input"), _side(raw, info, "output")
        seen.append((raw.ffi.string(info.name).decode(), info.is_dynamic, *sides))
    raw.lib.free(names[0])
    return seen


def newer_metadata(raw, runtime, network):
    info = raw.lib.bmrt_get_network_info(runtime, network.encode())
    sizes = [(stage.input_mems[0].size, stage.output_mems[0].size) for stage in raw.stages(info)]
    return info.core_num, info.addr_mode, sizes


def results(raw, runtime, case):
    info = raw.lib.bmrt_get_network_info(runtime, case["net"].encode())
    inputs, outputs = _side(raw, info, "input"), _side(raw, info, "output")
    arrays = [case["in"][name] for name in inputs["names"]]
    kinds = [dtypes.SOPHGO.to_numpy(code) for code in inputs["input_dtypes"]]
    given = [(raw.upload(a), a.shape, kind) for a, kind in zip(arrays, kinds, strict=True)]
    targets = [raw.malloc(size) for size in outputs["max_output_bytes"]]
    cores = [0, 1] if raw.new_layout and info.core_num == 2 else None
    tensors = raw.launch(runtime, given, targets, case["net"], cores)
    statuses = [raw.lib.bm_thread_sync_from_core(raw.handle, c) for c in cores or ()] or raw.sync()
    seen = []
    for tensor, target in zip(tensors, targets, strict=True):
        shape = shape_of(tensor.shape)
        size = int(np.prod(shape)) * dtypes.SOPHGO.to_numpy(tensor.dtype).itemsize
        seen.append((tensor.dtype, shape, raw.read(target, size=size).tobytes().hex()))
    return statuses, seen


# The BM1688's simulator aborts on any device copy.
MORE_SEQUENCES = {"bm1684x": [device_copies, refusals], "bm1684": [device_copies], "bm1688": []}


def observe(library, chip, before_case=lambda case: None):
    """Run every sequence for ``chip``, and return what was seen by name."""
    seen = {}
    for sequence in [device, descriptors, copies, fills, *MORE_SEQUENCES[chip]]:
        with Raw(library) as raw:
            seen[sequence.__name__] = sequence(raw)
    for model in MODELS[chip]:
        with Raw(library) as raw:
            runtime = raw.runtime(model_file(model))
            seen[f"{model}: metadata"] = metadata(raw, runtime)
            if raw.new_layout:
                seen[f"{model}: newer"] = newer_metadata(raw, runtime, cases(model)[0]["net"])
            for number, case in enumerate(cases(model)):
                before_case(case)
                seen[f"{model}: case {number}"] = results(raw, runtime, case)
    return seen
