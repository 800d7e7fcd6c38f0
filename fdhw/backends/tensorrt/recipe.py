"""Get the engine for an ONNX model: from the cache, or by building it."""

from __future__ import annotations

import logging
import re
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fdhw.backends.tensorrt import builder, cache, profiles
from fdhw.backends.tensorrt.builder import BuildOptions, Network
from fdhw.backends.tensorrt.engine import Engine
from fdhw.backends.tensorrt.flavor import Flavor
from fdhw.backends.tensorrt.onnx_source import OnnxSource, file_digest
from fdhw.backends.tensorrt.profiles import Profile, Request
from fdhw.backends.tensorrt.signature import Signature
from fdhw.errors import ModelError, OutOfMemoryError

if TYPE_CHECKING:
    from fdhw.cuda import Device

logger = logging.getLogger("fdhw.tensorrt")

_BLAMES_SIZES = re.compile(
    "profile|kMIN|kMAX|shape|dimension|volume|workspace|any implementation|out ?of ?memory",
    re.IGNORECASE,
)


class Built(NamedTuple):
    """A model's state. There is no engine while an input has no bounds."""

    signature: Signature
    profiles: list[Profile]
    engine: Any  # an Engine or None


class Recipe:
    """A model and the options to build it with. It never changes, so clones share it.

    Its methods expect ``device`` to be current.
    """

    def __init__(
        self,
        flavor: Flavor,
        model: OnnxSource,
        options: BuildOptions,
        folder: Path | None,
        rebuilds: bool,
    ) -> None:
        self.rebuilds = rebuilds
        self._flavor, self._model, self._options, self._folder = flavor, model, options, folder
        self._key = folder and {
            "model": model.digest(),
            "tensorrt": str(flavor),
            "plugins": list(map(file_digest, options.plugins)),
            "options": [options.shapes, options.fp16, options.tf32, options.workspace],
            # Whoever fixes a range must not be handed one that another run has widened.
            "fixed": bool(options.shapes) and not rebuilds,
        }

    def load(self, device: Device) -> Built:
        """Return the cached engine, else a new one if every input has bounds."""
        slot = self._slot(device)
        with slot.locked() if slot else nullcontext():
            entry = slot.read() if slot else None
            if entry and (built := self._revive(entry)):
                return built
            with builder.parsed(self._flavor, self._model, self._options) as network:
                signature = network.signature
                profile = profiles.initial(signature, self._options.shapes)
                if entry:  # its engine is stale, but its range is still what the inputs need
                    profile = entry.profile
                if profiles.unbounded(signature, profile):
                    return Built(signature, [profile], None)
                return self._build(network, profile, device, slot)

    def cover(self, device: Device, profile: Profile, request: Request) -> Built:
        """Return an engine for all of ``profile``, and for ``request``."""
        slot = self._slot(device)
        with slot.locked() if slot else nullcontext():
            if slot and (entry := slot.read()):  # a clone or another process may have grown it
                profile = profiles.union(entry.profile, profile)
                ready = profile == entry.profile and profiles.misfit(profile, request) is None
                if ready and (built := self._revive(entry)):
                    return built
            with builder.parsed(self._flavor, self._model, self._options) as network:
                roomy = profiles.grown(network.signature, profile, request, headroom=True)
                exact = profiles.grown(network.signature, profile, request, headroom=False)
                try:
                    return self._build(network, roomy, device, slot)
                except (ModelError, OutOfMemoryError) as error:
                    # A build can take minutes, so it is repeated only if less room may help.
                    reason = str(error).replace(self._model.title, "")
                    if roomy == exact or not _BLAMES_SIZES.search(reason):
                        raise
                    logger.warning("building again with no headroom, after: %s", error)
                return self._build(network, exact, device, slot)

    def _slot(self, device: Device) -> cache.Slot | None:
        if self._folder is None:
            return None
        return cache.Slot(self._folder, [self._key, device.name, device.compute_capability])

    def _revive(self, entry: cache.Entry) -> Built | None:
        try:
            return self._open(entry)
        except ModelError as error:
            logger.warning("the cached engine will be rebuilt: %s", error)
            return None

    def _open(self, entry: cache.Entry) -> Built:
        engine = Engine(self._flavor, entry.plan, f"the engine of {self._model.title}")
        engine.check_supported()
        return Built(entry.signature, [entry.profile], engine)

    def _build(
        self, network: Network, profile: Profile, device: Device, slot: cache.Slot | None
    ) -> Built:
        logger.info("building an engine for %s", self._model.title)
        plan = network.build(profile, device.compute_capability)
        entry = cache.Entry(network.signature, profile, plan)
        built = self._open(entry)
        if slot:
            slot.write(entry)
        return built
