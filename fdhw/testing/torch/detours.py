"""Ways around the libraries and compilers whose kernels the stub cannot compute."""

from __future__ import annotations

import math
from typing import Any

import torch

from fdhw.testing.torch.registry import register


def avoid_other_libraries() -> None:
    """Keep torch on its own operators, whatever a program asks for."""
    # Many programs begin with ``cudnn.enabled = True``, so the switch is taken out.
    torch._C._set_cudnn_enabled(False)
    switch = vars(type(torch.backends.cudnn))["enabled"]
    switch.setter = torch._C._set_cudnn_enabled = lambda enabled: None
    for key in ("CUDA", "AutogradCUDA"):
        register("aten::scaled_dot_product_attention", _attention, key)
    torch._C._jit_override_can_fuse_on_gpu(False)
    torch._TorchCompileInductorWrapper.__call__ = _uncompiled


def _attention(
    query: Any, key: Any, value: Any, mask: Any = None, *others: Any, **options: Any
) -> Any:
    """Take the plain formula, which autograd can follow, in place of any fused kernel."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    plain = torch.ops.aten._scaled_dot_product_attention_math
    return plain(query, key, value, mask, *others, **options)[0]


def _uncompiled(backend: object, graph: Any, inputs: object, **options: object) -> Any:
    """Let ``torch.compile`` capture its graph, and run that operator by operator."""
    return graph.forward
