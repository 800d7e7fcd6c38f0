"""List the accelerators of this machine."""

from __future__ import annotations

import importlib

from fdhw.info import DeviceInfo


def devices() -> list[DeviceInfo]:
    """Return every accelerator that can be used; none where a vendor's library is missing."""
    drivers = [importlib.import_module(f"fdhw.{name}") for name in ("sophgo", "cuda")]
    return [device for driver in drivers for device in driver.devices()]
