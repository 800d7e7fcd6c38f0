"""Turn pictures into the tensor that a model wants."""

from fdhw.preprocess.placement import Placement
from fdhw.preprocess.preprocess import Preprocess

__all__ = ["Placement", "Preprocess"]
