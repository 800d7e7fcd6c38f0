"""Built engines on disk.

An entry is the magic, the SHA-256 of the rest, a 4-byte little-endian length, that much JSON
(the signature and the profile), and the engine.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from fdhw import files
from fdhw.backends.tensorrt import profiles
from fdhw.backends.tensorrt.library import logger
from fdhw.backends.tensorrt.profiles import EngineSignature, Profile
from fdhw.interrupts import pass_on

_MAGIC = b"fdhwtrt1"  # ends in the format's version
_BODY = len(_MAGIC) + hashlib.sha256().digest_size


class Entry(NamedTuple):
    """An engine, with what its plan does not record."""

    signature: EngineSignature
    profile: Profile
    plan: bytes | memoryview


class Slot:
    """The one file for a model, its options, a TensorRT and a GPU. Trouble with it is a miss."""

    def __init__(self, folder: Path, key: object) -> None:
        name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:40]
        self.path = folder / f"{name}.engine"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make other threads and processes wait, so that they find the engine built."""
        from filelock import FileLock

        with ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path.with_suffix(".lock")))
            except (OSError, NotImplementedError) as error:  # writes are atomic even so
                pass_on(error)
                logger.debug("cannot lock %s: %s", self.path, error)
            yield

    def read(self) -> Entry | None:
        """Return the entry, if there is a sound one."""
        try:
            return decode(self.path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            pass_on(error)
            logger.warning("the cached engine %s will be rebuilt: %s", self.path, error)
            return None

    def write(self, entry: Entry) -> None:
        """Replace the entry."""
        header = json.dumps({**entry.signature.to_json(), "profile": entry.profile}).encode()
        header = len(header).to_bytes(4, "little") + header
        digest = hashlib.sha256(header)
        digest.update(entry.plan)
        try:
            with files.atomic_write(self.path) as stream:
                stream.write(_MAGIC + digest.digest() + header)
                stream.write(entry.plan)
        except OSError as error:
            pass_on(error)
            logger.warning("the engine could not be cached: %s", error)


def decode(data: bytes) -> Entry:
    """Read an entry's bytes, or raise ``ValueError``."""
    body = memoryview(data)[_BODY:]
    if data[:_BODY] != _MAGIC + hashlib.sha256(body).digest():
        raise ValueError("it is damaged, or from another version of fdhw")
    plan_at = 4 + int.from_bytes(body[:4], "little")
    header = json.loads(bytes(body[4:plan_at]))
    return Entry(
        EngineSignature.from_json(header), profiles.parse(header["profile"]), body[plan_at:]
    )
