"""Compile TorchScript and ``torch.export`` models with prewarm data."""

from fdhw.backends.poros.backend import PorosBackend
from fdhw.backends.poros.options import Plan, Segment

__all__ = ["Plan", "PorosBackend", "Segment"]
