"""Turn whatever a caller passes as a model into a program."""

from __future__ import annotations

import importlib
import io
from collections.abc import Mapping

import torch

from fdhw.backends.poros.programs.base import Program
from fdhw.backends.poros.programs.eager import EagerProgram, private_eval_copy
from fdhw.backends.poros.programs.script import ScriptProgram
from fdhw.backends.poros.torch_state import quietly, reporting, summary
from fdhw.errors import ModelError, UnavailableError
from fdhw.formats import torch_archive
from fdhw.sources import Source


def load_program(source: Source) -> Program:
    """Return the program of a TorchScript or ``.pt2`` file, or of a live object."""
    with quietly(), reporting(f"torch cannot load {source}"):
        if source.path is None and source.data is None:
            return _from_object(source)
        return _from_archive(source)


def _from_archive(source: Source) -> Program:
    archive = torch_archive.read(source)
    if archive.uses_torchvision:
        try:
            importlib.import_module("torchvision")  # which registers its operators
        except ImportError as error:
            raise UnavailableError(
                f"{source} uses torchvision's operators: pip install torchvision"
            ) from error
    if archive.format == torch_archive.TORCHSCRIPT:
        return ScriptProgram(archive)
    from fdhw.backends.poros.programs.exported import ExportedProgram

    return ExportedProgram(archive)


def _from_object(source: Source) -> Program:
    live = source.object
    if isinstance(live, torch.export.ExportedProgram):
        stream = io.BytesIO()
        torch.export.save(live, stream)
        return _from_archive(Source(stream.getvalue()))
    if isinstance(live, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return _from_archive(Source(live.save_to_buffer()))
    if isinstance(live, Mapping):
        raise torch_archive.checkpoint_error(source)
    if not isinstance(live, torch.nn.Module):
        raise ModelError(f"{source} is not a model: pass a path, bytes or a torch module")
    module = private_eval_copy(getattr(live, "_orig_mod", live))  # inside torch.compile's wrapper
    try:
        # Scripting shares state with what it is given, and can leave it changed when it fails.
        data = torch.jit.script(private_eval_copy(module)).save_to_buffer()
        return _from_archive(Source(data))
    except Exception as error:  # the compiler raises many types
        return EagerProgram(module, f"TorchScript cannot compile the module ({summary(error)})")
