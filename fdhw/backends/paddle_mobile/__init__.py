"""Run Fluid models with paddle-mobile."""

from fdhw.backends.paddle_mobile.backend import PaddleMobileBackend

__all__ = ["PaddleMobileBackend"]
