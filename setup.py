"""Hook the native build into setuptools. Everything else is in pyproject.toml."""

from __future__ import annotations

import runpy
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class BuildNative(build_ext):
    def run(self) -> None:
        base = ROOT if self.inplace or self.editable_mode else Path(self.build_lib)
        runpy.run_path(str(ROOT / "drivers" / "build.py"))["build"](base / "fdhw" / "_native")


class AnyPythonWheel(bdist_wheel):
    """The libraries are loaded through CFFI, so one wheel serves every Python on a platform."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel},
)
