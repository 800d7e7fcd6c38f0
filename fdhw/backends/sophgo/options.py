"""The Sophgo backend's options."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from fdhw import parsing
from fdhw.device import Device
from fdhw.options import Options, flag, option


@dataclass(frozen=True, kw_only=True)
class SophgoOptions(Options):
    """What ``SophgoBackend`` takes."""

    device: int | str | Device = option(0, clones=True)
    network: str | None = option(
        None,
        "Which of the file's networks to run. Default: the first.",
        clones=True,
        metavar="NAME",
    )
    cores: int | Sequence[int] | None = option(
        None,
        "The cores to run on, such as 0,1.",
        clones=True,
        metavar="LIST",
        parse=parsing.whole_numbers,
    )
    simulator: bool | str | None = option(
        False, "Run on Sophgo's simulator, which is installed on first use."
    )
    library: str | os.PathLike[str] | None = option(
        None, "Where the vendor's library is.", metavar="PATH"
    )
    float_io: bool = option(
        False, "Take and give float32 for quantised and 16-bit tensors.", check=flag, clones=True
    )
    any_batch: bool = option(
        False, "Split and pad any batch over the compiled stages.", check=flag, clones=True
    )
    share_memory: bool = option(
        False, "Let the file's networks share their scratch memory.", check=flag
    )
    cast: bool = option(False, check=flag, clones=True)
