"""From a program and prewarm data to something that runs: TensorRT if it can, else torch."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import cast

import torch

from fdhw import cuda
from fdhw.backends import tensorrt
from fdhw.backends.poros import placement
from fdhw.backends.poros.options import Plan, PorosOptions
from fdhw.backends.poros.prewarm import Prewarm, check_fits_int32, covering_infos
from fdhw.backends.poros.programs.base import NotPossibleError, Program, Variant
from fdhw.backends.poros.programs.reference import CPU, Reference, reference_of
from fdhw.backends.poros.runners.base import PlanRunner
from fdhw.backends.poros.runners.cpu import CpuRunner
from fdhw.backends.poros.runners.engine import open_engine
from fdhw.backends.poros.runners.gpu import GpuRunner, tuned_runner
from fdhw.backends.poros.runners.lowering import Lowering
from fdhw.backends.poros.runners.tuning import Tuner
from fdhw.backends.poros.torch_state import quietly, summary, tf32_allowed
from fdhw.device import Device
from fdhw.errors import InputError, ModelError, UnavailableError
from fdhw.info import TensorInfo

logger = logging.getLogger("fdhw.poros")


@dataclass(frozen=True)
class Job:
    """What to compile, and what an earlier compilation of it left."""

    program: Program
    options: PorosOptions
    prewarm: Prewarm | None = None
    # The data is a first call's, which says nothing of the shapes to come.
    is_learned: bool = False
    engine: bytes | None = None
    # The winner on each kind of device.
    variants: dict[str, Variant] = field(default_factory=dict)


@dataclass(frozen=True)
class Compiled:
    """A job's result. Until there is data, it has no ``runner``."""

    job: Job
    device: Device
    plan: Plan
    runner: PlanRunner | None = None
    outputs: tuple[TensorInfo, ...] = ()


def compile_job(job: Job, holds: ExitStack) -> Compiled:
    """Compile for the options' device, which stays open for as long as ``holds`` does."""
    choice, stream = job.options.device, job.options.stream
    forced = job.options.engine == "tensorrt"
    if forced and (job.prewarm is None or job.is_learned):
        raise InputError("engine='tensorrt' needs prewarm data, to know the shapes to build for")
    device = holds.enter_context(
        placement.acquired("cuda" if forced and choice is None else choice)
    )
    if device.kind == "cpu" and (forced or stream is not None):
        raise InputError(f"{'TensorRT' if forced else 'a stream'} needs a GPU, not the CPU")
    if job.prewarm is not None:
        job = _specialized(job, job.prewarm)
    reason = _why_not_tensorrt(job, device, is_chosen=choice is not None)
    reference = None
    if reason is None and job.prewarm is not None:
        try:
            _check_lowerable(job)
            reference = _reference(job, job.prewarm, device)
            return _on_tensorrt(job, job.prewarm, reference, device)
        except NotPossibleError as error:
            if forced:
                raise ModelError(f"the model cannot run on TensorRT: {error}") from error
            reason = str(error)
    if placement.torch_device(device) is None:
        problem = f"torch {torch.__version__} cannot use {device}"
        if choice is not None or stream is not None:
            raise UnavailableError(
                f"the model needs torch to run it ({reason}), but {problem}: install a CUDA "
                "build of torch, or pass device='cpu'"
            )
        reason = f"{reason}; {problem}, so it runs on the CPU"
        logger.warning("%s", reason)
        device = holds.enter_context(placement.acquired("cpu"))
    plan = Plan("torch", str(reason))
    if job.prewarm is None:
        return Compiled(job, device, plan)
    return _on_torch(job, job.prewarm, reference, device, plan)


@quietly()
def _specialized(job: Job, prewarm: Prewarm) -> Job:
    if job.options.long_to_int:
        for arrays in prewarm.sets:
            for name, array in zip(prewarm.signature.names, arrays, strict=True):
                check_fits_int32(array, f"input {name!r}")
    return replace(job, program=job.program.specialized(prewarm))


def _why_not_tensorrt(job: Job, device: Device, *, is_chosen: bool) -> str | None:
    if job.options.engine == "torch":
        return "engine='torch' was asked for"
    if device.kind == "cpu":
        return "the device is the CPU" if is_chosen else "there is no GPU, so it runs on the CPU"
    if job.prewarm is None or job.is_learned:
        return "there is no prewarm data to build an engine for"
    try:
        tensorrt.installation()
    except UnavailableError as error:
        if job.options.engine == "tensorrt":
            raise
        return f"TensorRT is not available: {error}"
    return None


@quietly()
def _check_lowerable(job: Job) -> None:
    try:
        count = job.program.count_operators()
    except Exception as error:  # freezing raises many types
        raise NotPossibleError(f"the graph cannot be lowered: {summary(error)}") from error
    threshold = job.options.unconst_ops_threshold
    if count <= (threshold or 0) and job.options.engine != "tensorrt":
        raise NotPossibleError(
            f"the graph is too small for TensorRT: {count} operators, "
            f"and unconst_ops_threshold is {threshold}"
        )


@quietly()
def _reference(job: Job, prewarm: Prewarm, device: Device) -> Reference:
    where = placement.torch_device(device) or CPU
    if where.type == "cpu":
        return reference_of(job.program, prewarm)
    with torch.cuda.device(where), tf32_allowed(False):
        return reference_of(job.program, prewarm, where)


def _outputs(reference: Reference) -> tuple[TensorInfo, ...]:
    return tuple(covering_infos(reference.structure.names, reference.sets))


def _on_tensorrt(job: Job, prewarm: Prewarm, reference: Reference, device: Device) -> Compiled:
    lowering = Lowering(job.program, prewarm, reference.structure, job.options)
    runner, reason = open_engine(
        lowering, reference, job.engine, cast(cuda.Device, device), job.options.stream
    )
    plan = Plan("tensorrt", reason)
    return Compiled(replace(job, engine=None), device, plan, runner, _outputs(reference))


@quietly()
def _on_torch(
    job: Job, prewarm: Prewarm, reference: Reference | None, device: Device, plan: Plan
) -> Compiled:
    reference = reference or _reference(job, prewarm, device)
    options, known = job.options, job.variants.get(device.kind)
    where = placement.torch_device(device)
    tuner = Tuner(job.program, prewarm, reference, where, bool(options.fp16), bool(options.tf32))
    runner: CpuRunner | GpuRunner
    if isinstance(device, cuda.Device):
        runner = tuned_runner(tuner, device, options.stream, known, race=not job.is_learned)
    else:
        runner = CpuRunner.tuned(tuner, known, race=not job.is_learned)
    variant = runner.forward.variant
    logger.info("running on torch (%s) on %s: %s", variant, device, plan.reason)
    job = replace(job, variants={**job.variants, device.kind: variant})
    return Compiled(job, device, plan, runner, _outputs(reference))
