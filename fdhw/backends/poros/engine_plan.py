"""Put a model on engines: whole if that works, or else in pieces."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace

from fdhw.backends.poros.job import Lowered
from fdhw.backends.poros.options import ENGINE_TITLES, Plan, Segment
from fdhw.backends.poros.partitioning import Partitioned, Partitioner
from fdhw.backends.poros.programs.base import Graph, NotPossibleError
from fdhw.backends.poros.runners.base import PlanRunner
from fdhw.backends.poros.runners.engine import Target
from fdhw.backends.poros.runners.lowering import Lowering
from fdhw.backends.poros.runners.pieces import PiecewiseRunner
from fdhw.backends.poros.torch_plan import TorchSide, exactly_on
from fdhw.errors import ModelError
from fdhw.formats.spool import Spool

logger = logging.getLogger("fdhw.poros")

_CHECKED = "it matches torch on the prewarm data"


@dataclass(frozen=True)
class EnginePlan:
    """A runner that has engines, and what to tell and to save of it."""

    runner: PlanRunner
    plan: Plan
    lowered: Lowered


def lower(side: TorchSide, target: Target, earlier: Lowered | None) -> EnginePlan:
    """Return the saved engines if they serve, or else new ones, or raise ``NotPossibleError``."""
    if earlier is None:
        return _lower_any_graph(side, target, insists=side.options.forces_engine)
    try:
        if earlier.cuts is None:
            found = _whole(side, target, earlier.graph, earlier.saved[0])
        else:
            with ExitStack() as owner:
                partitioner = Partitioner(earlier.graph, side.prewarm, target, side.options, owner)
                with exactly_on(side.where):
                    pieces = partitioner.restore(earlier)
                found = _in_pieces(side, target, pieces)
        how = "the saved engine fits this machine"
    except NotPossibleError as error:
        logger.warning("rebuilding the saved engine: %s", error)
        found = _lower_graph(side, target, earlier.graph, insists=True)
        how = "the saved engine does not fit this machine, so it was rebuilt"
    return replace(found, plan=replace(found.plan, reason=f"{how}, and {_CHECKED}"))


def _lower_any_graph(side: TorchSide, target: Target, *, insists: bool) -> EnginePlan:
    problems: dict[str, None] = {}
    for make_graph in side.program.graphs(side.prewarm, side.reference.structure.names):
        try:
            return _lower_graph(side, target, make_graph(), insists=insists)
        except NotPossibleError as error:
            logger.info("%s", error)
            problems[str(error)] = None
    raise NotPossibleError("; ".join(problems))


def _lower_graph(side: TorchSide, target: Target, graph: Graph, *, insists: bool) -> EnginePlan:
    threshold, count = side.options.unconst_ops_threshold or 0, graph.count_operators()
    if 0 < count <= threshold and not insists:
        raise NotPossibleError(
            f"the graph is too small for {ENGINE_TITLES[target.engine]}: {count} operators, "
            f"and unconst_ops_threshold is {threshold}"
        )
    try:
        graph.check_lowers_whole()
        return _whole(side, target, graph, None)
    except NotPossibleError as error:
        logger.info("the graph is not lowered whole: %s", error)
        whole = str(error)
    with ExitStack() as owner:
        for least in dict.fromkeys((threshold, 0) if insists else (threshold,)):
            partitioner = Partitioner(graph, side.prewarm, target, side.options, owner)
            try:
                with exactly_on(side.where):
                    pieces = partitioner.search(least)
                found = _in_pieces(side, target, pieces)
            except NotPossibleError as error:
                problem = str(error)
                continue
            reason = f"{found.plan.reason}, since {whole}"
            return replace(found, plan=replace(found.plan, reason=reason))
    raise NotPossibleError(
        whole if problem == whole else f"{whole}, and no piece of it is lowered: {problem}"
    )


def _whole(side: TorchSide, target: Target, graph: Graph, saved: Spool | None) -> EnginePlan:
    segments = (Segment(target.engine, graph.count_operators(), _CHECKED),)
    plan = Plan(target.engine, f"the graph was lowered to an engine, and {_CHECKED}", segments)
    options = (
        replace(side.options, long_to_int=False) if side.device.kind == "cpu" else side.options
    )
    lowering = Lowering(lambda: graph, side.prewarm, side.reference.structure, options)
    engine = target.open(lowering, side.reference, saved, options.stream)
    runner = side.verified(engine, "the engine", graph)
    return EnginePlan(runner, plan, Lowered(target.engine, graph))


def _in_pieces(side: TorchSide, target: Target, pieces: Partitioned) -> EnginePlan:
    stream, graph = side.options.stream, pieces.lowered.graph
    rest = side.plain(pieces.partition.module, stream)
    runner: PlanRunner = PiecewiseRunner(rest, pieces.calls, stream)
    with ExitStack() as undo:
        undo.callback(runner.close)
        try:
            for arrays in side.prewarm.sets:
                runner.run(arrays, len(side.reference.structure.names))
        except ModelError as error:
            raise NotPossibleError(f"torch cannot run the graph around it: {error}") from error
        runner = runner.clone(stream)  # prewarming must not count in a module's state
    # Each piece checks itself. A graph that stands for Python code needs a check of its own.
    if graph is not side.program or graph.traced_from is not None:
        runner = side.verified(runner, "the lowered graph", graph)
    sizes = [each.operators for each in pieces.segments if each.engine != "torch"]
    total = sum(each.operators for each in pieces.segments)
    reason = f"{sum(sizes)} of {total} operators were lowered, to {len(sizes)} engines"
    reason = reason.removesuffix("s" * (len(sizes) == 1))
    if side.where.type != side.device.kind:
        reason += f" (the rest runs on the CPU, as torch cannot use {side.device})"
    return EnginePlan(runner, Plan(target.engine, reason, pieces.segments), pieces.lowered)
