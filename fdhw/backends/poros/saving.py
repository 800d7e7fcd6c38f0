"""Put a compilation job in a ``.poros`` file, and get it back."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from fdhw.backends.poros.arguments import CallSignature, Parameter
from fdhw.backends.poros.compiler import Job
from fdhw.backends.poros.options import PorosOptions
from fdhw.backends.poros.prewarm import Prewarm
from fdhw.backends.poros.programs.base import Variant
from fdhw.backends.poros.programs.loading import load_program
from fdhw.errors import InputError, ModelError
from fdhw.formats import poros
from fdhw.info import TensorInfo
from fdhw.sources import Source


def save_job(
    path: str | os.PathLike[str],
    job: Job,
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
    metadata: Mapping[str, Any],
) -> None:
    """Write ``job``, with a description of its model for ``fdhw.inspect``."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"save takes a path, not a {type(path).__name__}")
    program, options, prewarm = job.program, job.options, job.prewarm
    if program.archive is None:
        raise ModelError(
            "a module that runs as Python code cannot be saved: make it scriptable, or pass "
            "the result of torch.export.export"
        )
    if options.engine == "tensorrt":  # the file must also open where there is no TensorRT
        options = replace(options, engine=None, unconst_ops_threshold=0)
    settings = {
        "options": options.saved(),
        "parameters": [asdict(each) for each in program.parameters],
        "arguments": [asdict(each) for each in prewarm.signature.arguments] if prewarm else None,
        "learned": job.is_learned,
        "variants": {kind: asdict(variant) for kind, variant in job.variants.items()},
    }
    try:
        json.dumps([settings, {k: v for k, v in metadata.items() if not isinstance(v, bytes)}])
    except (TypeError, ValueError) as error:
        raise InputError(f"metadata must be bytes or fit in JSON: {error}") from None
    sets = prewarm.sets if prewarm else ()
    described = tuple(inputs), tuple(outputs)
    contents = poros.Contents(
        program.archive.data, job.engine, *described, sets, settings, dict(metadata)
    )
    poros.write(path, contents)


def open_job(source: Source, given: PorosOptions) -> tuple[Job, dict[str, Any]]:
    """Return the job and the metadata of any source, with the ``given`` options applied."""
    if not poros.recognizes(source):
        program = load_program(source)
        metadata = {} if program.archive is None else program.archive.metadata
        return Job(program, given.completed()), metadata
    contents = poros.read(source)
    try:
        job = _job(contents, given)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{source} is damaged: its settings have {error!r}") from error
    return job, contents.metadata


def _job(contents: poros.Contents, given: PorosOptions) -> Job:
    settings = contents.settings
    options = given.completed(settings["options"])
    variants = {kind: Variant(**variant) for kind, variant in settings["variants"].items()}
    prewarm = None
    if contents.prewarm:
        signature = CallSignature([Parameter(**each) for each in settings["arguments"]])
        if signature.names != [info.name for info in contents.inputs]:
            raise ValueError("arguments that are not the inputs")
        prewarm = Prewarm(signature, contents.prewarm)
    program = load_program(Source(contents.module))
    program.parameters = [Parameter(**each) for each in settings["parameters"]]
    job = Job(program, options, prewarm, bool(settings["learned"]))
    is_alike = options.builds_like(settings["options"])
    return replace(job, engine=contents.engine, variants=variants) if is_alike else job
