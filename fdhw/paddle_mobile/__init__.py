"""A driver for paddle-mobile, the library that runs Fluid models on Arm CPUs and OpenCL."""

from __future__ import annotations

from fdhw.info import DeviceInfo
from fdhw.paddle_mobile.net import Net

__all__ = ["Net", "devices"]


def devices() -> list[DeviceInfo]:
    """Return no accelerator: the library computes on the host, and cannot list OpenCL devices."""
    return []
