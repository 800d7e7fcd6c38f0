"""Latency from numpy to numpy on one engine: fdhw, Polygraphy, a hand-written loop, and the floor.

Needs a GPU. Where TensorRT does not run on it, a stand-in engine is timed, and the report says so.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnx.parser
import tensorrt_stand_in
from tensorrt_stand_in import checked

import fdhw

DIGITS = Path(__file__).resolve().parent.parent / "examples" / "digits" / "digits.onnx"
LARGE_SHAPE = (32, 3, 224, 224)  # 18 MiB
POOLING = """
    <ir_version: 9, opset_import: ["": 19]>
    pool (float[N,3,224,224] image) => (float[N,3,1,1] means) { means = GlobalAveragePool(image) }
"""
OURS, POLYGRAPHY = "fdhw", "Polygraphy's TrtRunner"
BY_HAND, FLOOR = "hand-written cuda-python loop", "floor: graph launch and sync, data resident"

Step = Callable[[], Any]


@contextmanager
def by_hand(cudart: Any, engine: Any, x: Any, y: Any) -> Iterator[dict[str, Step]]:
    """Give the loop of NVIDIA's samples, with pinned buffers bound once, and the floor."""
    kinds = cudart.cudaMemcpyKind
    with ExitStack() as stack:
        stream = checked(cudart.cudaStreamCreate())
        stack.callback(cudart.cudaStreamDestroy, stream)
        context, handle = engine.create_execution_context(), int(stream)
        context.set_input_shape(engine.get_tensor_name(0), x.shape)

        def bind(place: int, like: Any) -> tuple[int, int, Any]:
            device = checked(cudart.cudaMalloc(like.nbytes))
            stack.callback(cudart.cudaFree, device)
            host = checked(cudart.cudaMallocHost(like.nbytes))
            stack.callback(cudart.cudaFreeHost, host)
            context.set_tensor_address(engine.get_tensor_name(place), int(device))
            memory = (ctypes.c_char * like.nbytes).from_address(int(host))
            return device, host, np.ndarray(like.shape, like.dtype, memoryview(memory))

        device_x, host_x, pinned_x = bind(0, x)
        device_y, host_y, pinned_y = bind(1, y)
        up, down = kinds.cudaMemcpyHostToDevice, kinds.cudaMemcpyDeviceToHost

        def loop() -> Any:
            np.copyto(pinned_x, x)
            cudart.cudaMemcpyAsync(device_x, host_x, x.nbytes, up, stream)
            context.execute_async_v3(handle)
            cudart.cudaMemcpyAsync(host_y, device_y, y.nbytes, down, stream)
            cudart.cudaStreamSynchronize(stream)
            return pinned_y.copy()

        loop()
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        checked(cudart.cudaStreamBeginCapture(stream, mode))
        context.execute_async_v3(handle)
        graph = checked(cudart.cudaStreamEndCapture(stream))
        stack.callback(cudart.cudaGraphDestroy, graph)
        executable = checked(cudart.cudaGraphInstantiateWithFlags(graph, 0))
        stack.callback(cudart.cudaGraphExecDestroy, executable)

        def floor() -> None:
            cudart.cudaGraphLaunch(executable, stream)
            cudart.cudaStreamSynchronize(stream)

        yield {BY_HAND: loop, FLOOR: floor}
        checked(cudart.cudaGetLastError())  # the timed calls are not checked one by one


def race(cudart: Any, source: object, shape: tuple[int, ...], **effort: int) -> dict[str, float]:
    """Check that the contenders agree on one engine, and time them."""
    x = np.random.default_rng(0).random(shape, np.float32)
    model: Any = fdhw.load(source, shapes={"image": [shape] * 3}, cache=False)
    with model, ExitStack() as stack:
        [(name, y)] = model.infer(x).items()
        trt, engine = model.native.module, model.native.engine
        sys.modules[trt.__name__] = trt  # Polygraphy imports it by name
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(trt.__name__ == "tensorrt_rtx"))
        from polygraphy.backend.trt import TrtRunner

        runner = stack.enter_context(TrtRunner(engine))
        results = runner.output_allocator.buffers  # which the runner itself never frees
        stack.callback(lambda: [array.free() for array in results.values()])
        contenders: dict[str, Step] = {
            OURS: lambda: model.infer(x)[name],
            POLYGRAPHY: lambda: runner.infer({"image": x})[name],
            **stack.enter_context(by_hand(cudart, engine, x, y)),
        }
        for contender in (OURS, POLYGRAPHY, BY_HAND):
            np.testing.assert_allclose(contenders[contender](), y, 1e-4, 1e-6, err_msg=contender)
        return harness.race(contenders, **effort)


def report(cudart: Any, title: str, *, calls: int = 200, rounds: int = 31) -> bool:
    """Run both races, and return whether every target is met."""
    tiny = race(cudart, DIGITS, (1, 1, 8, 8), calls=calls, rounds=rounds)
    harness.show(f"{title}: digits at batch 1", tiny)
    met = [
        harness.judge("times as fast as by hand", tiny[BY_HAND] / tiny[OURS], at_least=1),
        harness.judge("times as fast as Polygraphy", tiny[POLYGRAPHY] / tiny[OURS], at_least=3),
        harness.judge("us above the floor", (tiny[OURS] - tiny[FLOOR]) * 1e6, at_most=15),
    ]
    pooling = onnx.parser.parse_model(POOLING).SerializeToString()
    large = race(cudart, pooling, LARGE_SHAPE, calls=max(1, calls // 20), rounds=rounds)
    harness.show(f"{title}: an input of 18 MiB", large)
    ratio = min(large[BY_HAND], large[POLYGRAPHY]) / large[OURS]
    return all([*met, harness.judge("times as fast as the better peer", ratio, at_least=1.5)])


def main() -> int:
    print(harness.machine())
    gpus = fdhw.cuda.devices()
    if not gpus:
        print("There is no NVIDIA GPU, so nothing was measured.")
        return 0
    from cuda.bindings import runtime as cudart

    if reason := tensorrt_stand_in.why_tensorrt_cannot_run():
        print(f"TensorRT does not run here: {reason}")
        with tensorrt_stand_in.stand_in(tensorrt_stand_in.real_kernel()):
            return not report(cudart, f"A STAND-IN ENGINE, NOT TENSORRT, on {gpus[0].name}")
    from fdhw.backends.tensorrt import installation

    found = installation()
    return not report(cudart, f"{found.name} {found.version} on {gpus[0].name}")


if __name__ == "__main__":
    sys.exit(int(main()))
