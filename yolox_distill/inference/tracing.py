"""Capturing a module with torch.export, and writing it as a .pt2 file."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from yolox_distill.data.source import Size
from yolox_distill.errors import UserError
from yolox_distill.inference.layouts import ExportInfo

METADATA_FILE = "metadata.json"
_TRACED_BATCH = 2  # a size of 1 would be taken for a constant


def trace(module: nn.Module, size: Size) -> ExportedProgram:
    """The module's graph, for any number of images."""
    with exporting("torch.export"), torch.no_grad():
        example = torch.zeros(_TRACED_BATCH, 3, *size)
        return torch.export.export(module, (example,), dynamic_shapes=({0: Dim.DYNAMIC},), strict=False)


def write_program(module: nn.Module, info: ExportInfo, path: Path) -> Callable[[Tensor], Tensor]:
    """Returns the program as read back from the file."""
    program = trace(module, info.size)
    # Neither the example, which outweighs a small network, nor this machine's paths belong in the file.
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    buffer = io.BytesIO()
    with exporting("torch.export"):
        torch.export.save(program, buffer, extra_files={METADATA_FILE: json.dumps(info.as_metadata())})
    path.write_bytes(buffer.getvalue())
    with exporting("torch.export"):
        return torch.export.load(path).module()


@contextlib.contextmanager
def exporting(exporter: str) -> Iterator[None]:
    """Silences torch's exporters, and cuts their pages of error down to the first cause."""
    disabled, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
            warnings.simplefilter("ignore")
            yield
    except (UserError, MemoryError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300].rstrip(".") or type(cause).__name__
        raise UserError(
            f"{exporter} cannot take this network: {reason}. A custom layer must use operators that it knows, and "
            "must not branch on a tensor's values or on the batch size. Slim weights (.pth) have no such limits."
        ) from error
    finally:
        logging.disable(disabled)
