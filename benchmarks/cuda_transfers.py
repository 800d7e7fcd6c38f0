"""Copies between pageable numpy arrays and a GPU: fdhw, torch, CuPy, cudaMemcpy and the limit.

Needs a GPU. Each call ends when the copy has. Everyone's last few results stay alive, as in a real
program. A peer that is not installed is left out with a note.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import harness
import numpy as np

import fdhw
from fdhw.cuda import transfers

KIB, MIB = 2**10, 2**20
SIZES = (4 * KIB, 64 * KIB, 588 * KIB, *(n * MIB for n in (1, 4, 16, 18, 64, 256)))
KEPT = 4
LARGE = 16 * MIB
SPEED_UPS = {"upload": 3.5, "download": 3.0}
PEERS = ("torch", "cupy")
PINNED = ", pinned and reused"
TUNABLE = ("STAGED_FROM", "CHUNK_BYTES", "RING_CHUNKS", "MOST_THREADS")

Step = Callable[[], object]
Steps = dict[str, tuple[Step, Step]]  # an upload and a download


def ours(device: fdhw.cuda.Device, x: Any) -> Steps:
    resident, used, wait = device.upload(x), np.zeros_like(x), device.stream.synchronize
    pinned = resident.numpy(out=device.pinned(x.shape, x.dtype))
    if not (np.array_equal(resident.numpy(), x) and np.array_equal(resident.numpy(out=used), x)):
        raise SystemExit(f"{x.nbytes} bytes did not come back as they went")
    return {
        "fdhw": (lambda: (device.upload(x), wait()), resident.numpy),
        "fdhw, into a used array": (
            lambda: (resident.copy_from(x), wait()),
            lambda: resident.numpy(out=used),
        ),
        f"fdhw{PINNED}": (
            lambda: (resident.copy_from(pinned), wait()),
            lambda: resident.numpy(out=pinned),
        ),
    }


def plain(device: fdhw.cuda.Device, x: Any) -> Steps:
    lib, ffi = device.library.lib, device.library.ffi
    resident, stream = device.empty(x.shape, x.dtype), fdhw.cuda.Stream(device)
    pointer, native = ffi.cast("void *", resident.ptr), ffi.cast("cudaStream_t", stream.handle)
    pageable, pinned = ffi.from_buffer(x.copy()), ffi.from_buffer(device.pinned(x.shape, x.dtype))
    up, down = lib.cudaMemcpyHostToDevice, lib.cudaMemcpyDeviceToHost
    device.synchronize()

    def blocking(target: Any, source: Any, kind: int) -> None:
        # From pageable memory, cudaMemcpy can return before the device has the bytes.
        if lib.cudaMemcpy(target, source, resident.nbytes, kind) or lib.cudaDeviceSynchronize():
            raise SystemExit("cudaMemcpy failed")

    def limit(target: Any, source: Any, kind: int) -> None:
        status = lib.cudaMemcpyAsync(target, source, resident.nbytes, kind, native)
        if status or lib.cudaStreamSynchronize(native):
            raise SystemExit(f"cudaMemcpyAsync failed on {stream}")

    return {
        "cudaMemcpy, into a used array": (
            lambda: blocking(pointer, pageable, up),
            lambda: blocking(pageable, pointer, down),
        ),
        "limit: pinned, into a used array": (
            lambda: limit(pointer, pinned, up),
            lambda: limit(pinned, pointer, down),
        ),
    }


def theirs(peers: Mapping[str, Any], x: Any) -> Steps:
    steps: Steps = {}
    if torch := peers.get("torch"):
        tensor, wait = torch.from_numpy(x).cuda(), torch.cuda.current_stream().synchronize
        steps["torch"] = lambda: (torch.from_numpy(x).cuda(), wait()), lambda: tensor.cpu().numpy()
        host = torch.from_numpy(x).pin_memory()
        steps[f"torch{PINNED}"] = lambda: tensor.copy_(host), lambda: host.copy_(tensor)
    if cupy := peers.get("cupy"):
        array, finish = cupy.asarray(x), cupy.cuda.get_current_stream().synchronize
        steps["cupy"] = lambda: (cupy.asarray(x), finish()), array.get
        staged = array.get(out=importlib.import_module("cupyx").empty_like_pinned(x))
        steps[f"cupy{PINNED}"] = (
            lambda: (array.set(staged), finish()),
            lambda: array.get(out=staged),
        )
    return steps


def installed_peers() -> dict[str, Any]:
    peers = {}
    for name in PEERS:
        with suppress(ImportError, RuntimeError):
            if (module := importlib.import_module(name)).cuda.is_available():
                peers[name] = module
        if name not in peers:
            harness.note(f"{name} with CUDA is not installed, so it is left out")
    return peers


def keeping(step: Step) -> Step:
    results: deque[object] = deque(maxlen=KEPT)
    return lambda: results.append(step())


def meets_targets(direction: str, nbytes: int, seconds: Mapping[str, float]) -> bool:
    """Judge pageable against pageable, and pinned against pinned."""
    met = True
    for kind in ("", PINNED):
        if not (rivals := [seconds[name + kind] for name in PEERS if name + kind in seconds]):
            continue
        best, mine = min(rivals), seconds[f"fdhw{kind}"]
        if nbytes >= LARGE and not kind:
            met &= harness.judge("times as fast", best / mine, at_least=SPEED_UPS[direction])
        else:
            margin = max(3.0, 0.1 * best * 1e6)
            met &= harness.judge(f"us slower{kind}", (mine - best) * 1e6, at_most=margin)
    return met


def compare(peers: Mapping[str, Any], sizes: Sequence[int]) -> bool:
    """Print every race, and return whether every target is met."""
    met = True
    with fdhw.cuda.Device() as device:
        versions = [f"{name} {peers[name].__version__}" for name in peers]
        harness.describe(device.name, device.library.path.name, *versions)
        for nbytes in sizes:
            x = np.random.default_rng(0).random(nbytes // 4, np.float32)
            steps = ours(device, x) | theirs(peers, x) | plain(device, x)
            calls = max(KEPT, min(200, 32 * MIB // nbytes))
            for place, direction in enumerate(SPEED_UPS):
                contenders = {name: keeping(pair[place]) for name, pair in steps.items()}
                seconds = harness.race(contenders, calls=calls, rounds=11)
                harness.show(f"{direction}, {nbytes // KIB:,} KiB", seconds)
                met &= meets_targets(direction, nbytes, seconds)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in TUNABLE:
        option, default = "--" + name.lower().replace("_", "-"), getattr(transfers, name)
        parser.add_argument(option, dest=name, type=int, default=default, help=f"default {default}")
    for name, value in vars(parser.parse_args()).items():
        setattr(transfers, name, value)
    if not fdhw.cuda.devices():
        harness.note("there is no NVIDIA GPU, so nothing was measured")
        return 0
    return 0 if compare(installed_peers(), SIZES[:4] if harness.REHEARSAL else SIZES) else 1


if __name__ == "__main__":
    sys.exit(main())
