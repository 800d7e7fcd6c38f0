"""What a caller asks of the compiler, and what it decided."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from fdhw.errors import InputError
from fdhw.host import HostArray
from fdhw.options import flag, integer
from fdhw.shapes import MAX_BYTES

EngineName = Literal["tensorrt", "torch"]

_DEFAULT_THRESHOLD = 10


@dataclass(frozen=True)
class Plan:
    """Which ``engine`` runs a model, ``"tensorrt"`` or ``"torch"``, and the ``reason`` for it."""

    engine: EngineName
    reason: str


@dataclass(frozen=True)
class Options:
    """The options that a ``.poros`` file remembers."""

    engine: EngineName | None = None
    fp16: bool = False
    tf32: bool = False
    long_to_int: bool = False
    unconst_ops_threshold: int = _DEFAULT_THRESHOLD
    workspace: int = 2**30

    def updated(self, given: Mapping[str, Any]) -> Options:
        """Return these options with those in ``given`` checked and applied; ``None`` keeps one."""
        values = asdict(self) | {name: value for name, value in given.items() if value is not None}
        engine = values["engine"]
        if not isinstance(engine, str | None) or engine not in (None, "tensorrt", "torch"):
            raise InputError(f"engine must be 'tensorrt' or 'torch', not {engine!r}")
        threshold = integer("unconst_ops_threshold", values["unconst_ops_threshold"], -1)
        return Options(
            values["engine"],
            flag("fp16", values["fp16"]),
            flag("tf32", values["tf32"]),
            flag("long_to_int", values["long_to_int"]),
            _DEFAULT_THRESHOLD if threshold == -1 else threshold,
            integer("workspace", values["workspace"], 0, MAX_BYTES),
        )

    def build_alike(self, other: Options) -> bool:
        """Tell whether an engine that was built with ``other`` honours these."""
        names = ("fp16", "tf32", "long_to_int", "workspace")
        return all(getattr(self, name) == getattr(other, name) for name in names)


def check_fits_int32(array: HostArray, what: str) -> None:
    """Refuse an int64 array that ``long_to_int`` would wrap."""
    if array.dtype == np.int64 and array.size:
        for extreme in (array.min(), array.max()):
            if not -(2**31) <= extreme < 2**31:
                raise InputError(
                    f"{what} holds {extreme}, which does not fit int32; "
                    "load with long_to_int=False to allow it"
                )
