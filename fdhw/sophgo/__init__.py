"""Sophgo TPUs, through bmlib and libbmrt."""

from fdhw.sophgo.arrays import DeviceArray
from fdhw.sophgo.device import Device, devices

__all__ = ["Device", "DeviceArray", "devices"]
