"""Find out, by watching one run, whether a recording of it would be right for other data.

A graph replays kernels and nothing else. So it is right if the host never looks at the device's
data, since branches, loops and sizes then depend on the input shapes alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# Whether these look at the data depends on the type of their indices.
_INDEXING = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}
_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def obstacle_to_capture(work: Callable[[], object], device: Any) -> str | None:
    """Run ``work``, and return why it cannot be a CUDA graph on ``device``, if it cannot."""
    watcher = _Watcher(device)
    with watcher:
        work()
    return watcher.obstacle


class _Watcher(TorchDispatchMode):  # type: ignore[misc]
    """Sees each operator that this thread runs, those of TorchScript's interpreter included."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self._device = device

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would take seconds to import

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.obstacle is None and (problem := self._problem(op, args, (args, kwargs, result))):
            self.obstacle = f"{op._schema.name} {problem}"
        return result

    def _problem(self, op: Any, args: Any, everything: Any) -> str | None:
        tensors = [each for each in pytree.tree_leaves(everything) if torch.is_tensor(each)]
        on_host = [each for each in tensors if each.device != self._device]
        name = op._schema.name
        if op.namespace != "aten":
            return "is not one of torch's own operators"
        if len(on_host) == len(tensors):
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            return "draws random numbers on the host" if is_random else None
        if any(each.dim() or "copy" in name for each in on_host):  # a scalar is just an argument
            return "moves data between the host and the device"
        if name in _INDEXING:
            masks = (each for each in args[1] if each is not None)
            reads = any(each.dtype in (torch.bool, torch.uint8) for each in masks)
        else:
            reads = not _READS_DATA.isdisjoint(op.tags)
        return "makes the host depend on the data" if reads else None
