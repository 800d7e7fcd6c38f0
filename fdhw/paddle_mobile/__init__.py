"""A driver for paddle-mobile, the library that runs Fluid models on Arm CPUs and OpenCL."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fdhw.info import DeviceInfo

if TYPE_CHECKING:
    from fdhw.paddle_mobile.net import Net

__all__ = ["Net", "devices"]


def __getattr__(name: str) -> object:
    # Listing devices, options or formats needs none of the rules that ``Net`` brings along.
    if name == "Net":
        from fdhw.paddle_mobile.net import Net

        return Net
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def devices() -> list[DeviceInfo]:
    """Return no accelerator: the library computes on the host, and cannot list OpenCL devices."""
    return []
