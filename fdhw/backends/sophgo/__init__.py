"""Run bmodels on Sophgo TPUs."""

from fdhw.backends.sophgo.backend import IOBuffers, SophgoBackend

__all__ = ["IOBuffers", "SophgoBackend"]
