"""Run any batch size on a network that was compiled for a few, by splitting and padding axis 0."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fdhw.arrays import DeviceArray
from fdhw.backends.sophgo.stages import mismatch, stage_for, takes
from fdhw.errors import InputError, ModelError
from fdhw.formats.bmodel import Network, Stage
from fdhw.info import TensorInfo
from fdhw.shapes import Shape
from fdhw.sophgo.launcher import Launcher


@dataclass(frozen=True)
class _Piece:
    """``count`` rows from ``start``, launched as a batch of ``size``."""

    start: int
    count: int
    size: int


def check_batched(network: Network) -> None:
    """Refuse a network in which axis 0 is not the batch throughout."""
    problem = None
    if not network.dynamic and not network.fixed_outputs:
        problem = "the shapes of its outputs depend on the data"
    rows: dict[object, object] = {}
    for stage in network.stages:
        batch = stage.inputs[0].shape[:1]
        for role, tensors in (("input", stage.inputs), ("output", stage.outputs)):
            for tensor in tensors:
                if not batch or tensor.shape[:1] != batch:
                    problem = f"{role} {tensor.name!r} {tensor.shape} does not follow the batch"
        takes_rows, gives_rows = (
            tuple(t.shape[1:] for t in side) for side in (stage.inputs, stage.outputs)
        )
        if rows.setdefault(takes_rows, gives_rows) != gives_rows:
            problem = "its outputs change with the batch on other axes too"
    if problem:
        raise ModelError(f"any_batch cannot split network {network.name!r} along axis 0: {problem}")


def with_any_batch(infos: Sequence[TensorInfo]) -> list[TensorInfo]:
    """Return ``infos`` with a varying axis 0."""
    return [
        TensorInfo(info.name, info.shape and (-1, *info.shape[1:]), info.dtype, info.quantization)
        for info in infos
    ]


class Batcher:
    """Stands in front of a ``Launcher``, and covers a batch with the fewest launches."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._network = launcher.network
        self._rows: list[Shape] = []  # each input's shape without axis 0
        self._batch = 0
        self._sizes: list[int] = []
        self._stage = launcher.network.stages[0]
        self._is_whole = False

    def select(self, shapes: Sequence[Shape]) -> Stage:
        """Plan for these input shapes, and return a stage that has their other axes."""
        network = self._network
        if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise mismatch(network, shapes, "; with any_batch, all inputs need the same axis 0")
        stages = [
            stage
            for stage in network.stages
            if all(
                takes(network, tensor.shape, (tensor.shape[0], *shape[1:]))
                for tensor, shape in zip(stage.inputs, shapes, strict=True)
            )
        ]
        if not stages or (network.dynamic and not shapes[0][0]):
            raise mismatch(network, shapes, "; any_batch frees axis 0 alone")
        self._batch, self._rows = shapes[0][0], [shape[1:] for shape in shapes]
        self._sizes = sorted(stage.inputs[0].shape[0] for stage in stages)
        self._stage = stages[0]
        self._is_whole = self._batch in self._sizes or (
            network.dynamic and self._batch < self._sizes[-1]
        )
        if self._is_whole:
            self._select(self._batch)
        return self._stage

    def run(self, inputs: Sequence[Any], out: Sequence[Any]) -> list[Any]:
        if self._is_whole:
            return self._launcher.run(inputs, out)
        if any(isinstance(target, DeviceArray) for target in out):
            on_device = zip(self.enqueue(inputs, out), out, strict=True)
            return [
                result if isinstance(target, DeviceArray) else result.numpy()
                for result, target in on_device
            ]
        results: list[Any] = []
        for piece, arrays in self._launches(inputs):
            direct = [whole[piece.start : piece.start + piece.size] for whole in results]
            parts = self._launcher.run(arrays, direct or [None] * len(out))
            results = results or [
                self._host_result(part, target) for part, target in zip(parts, out, strict=True)
            ]
            for place, part in enumerate(parts):
                if not direct or part is not direct[place]:
                    self._check_part(place, part, piece, results[place])
                    results[place][piece.start : piece.start + piece.count] = part[: piece.count]
        return results or [np.empty(shape, dtype) for shape, dtype in self._empty_results()]

    def enqueue(self, inputs: Sequence[Any], out: Sequence[Any]) -> list[Any]:
        if self._is_whole:
            return self._launcher.enqueue(inputs, out)
        if not self._batch:
            return [self._launcher.device.empty(*result) for result in self._empty_results()]
        pieces = list(self._pieces())
        padded = pieces[-1].start + pieces[-1].size
        results: list[Any] = []
        if self._network.fixed_outputs:
            results = [
                self._pooled((padded, *shape[1:]), dtype) for shape, dtype in self._empty_results()
            ]
        for piece, arrays in self._launches(inputs):
            rows = slice(piece.start, piece.start + piece.size)
            direct = [self._if_aligned(whole[rows]) for whole in results]
            parts = self._launcher.enqueue(arrays, direct or [None] * len(out))
            results = results or [self._pooled((padded, *p.shape[1:]), p.dtype) for p in parts]
            for place, part in enumerate(parts):
                if not direct or part is not direct[place]:
                    self._check_part(place, part, piece, results[place])
                    results[place][rows].copy_from(part)
        return [
            type(whole)(whole.device, whole.memory, (self._batch, *whole.shape[1:]), whole.dtype)
            for whole in results
        ]

    def _pieces(self) -> Iterator[_Piece]:
        largest = self._sizes[-1]
        for start in range(0, self._batch, largest):
            count = min(largest, self._batch - start)
            size = count if self._network.dynamic else next(s for s in self._sizes if s >= count)
            yield _Piece(start, count, size)

    def _launches(self, inputs: Sequence[Any]) -> Iterator[tuple[_Piece, list[Any]]]:
        size = None
        for piece in self._pieces():
            if piece.size != size:
                self._select(size := piece.size)
            yield piece, [self._part_of(array, piece) for array in inputs]

    def _select(self, size: int) -> None:
        shapes = [(size, *row) for row in self._rows]
        self._launcher.select(shapes, stage_for(self._network, shapes))

    def _part_of(self, array: Any, piece: _Piece) -> Any:
        rows = array[piece.start : piece.start + piece.count]
        if piece.count == piece.size and self._if_aligned(rows) is not None:
            return rows
        # Zeros, since stale bytes could be an index that is out of range.
        shape = (piece.size, *array.shape[1:])
        if isinstance(array, DeviceArray):
            padded: Any = self._pooled(shape, array.dtype)
            padded[piece.count :].view(np.uint8).fill(0)
            padded[: piece.count].copy_from(rows)
        else:
            padded = np.zeros(shape, array.dtype)
            padded[: piece.count] = rows
        return padded

    def _if_aligned(self, array: Any) -> Any:
        misaligned = isinstance(array, DeviceArray) and array.ptr % self._launcher.alignment
        return None if misaligned else array

    def _host_result(self, part: Any, target: Any) -> Any:
        shape = (self._batch, *part.shape[1:])
        return np.empty(shape, part.dtype) if target is None or target.shape != shape else target

    def _pooled(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
        nbytes = self._launcher.device.checked_size(shape, dtype, "a result")
        return self._launcher.pool.array(shape, dtype, max(nbytes, 1))

    def _empty_results(self) -> list[tuple[Shape, np.dtype[Any]]]:
        return [
            ((0, *tensor.shape[1:]), dtype)
            for tensor, dtype in zip(self._stage.outputs, self._launcher.output_dtypes, strict=True)
        ]

    def _check_part(self, place: int, part: Any, piece: _Piece, whole: Any) -> None:
        if part.shape != (piece.size, *whole.shape[1:]):
            raise InputError(
                f"any_batch cannot join output {self._stage.outputs[place].name!r}: a batch of "
                f"{piece.size} gave it shape {part.shape}, so it does not follow the batch"
            )
