"""Reading checkpoint files without running code, and writing them."""

import hashlib
import json
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from yolox_distill.errors import UserError

DESCRIPTION_KEY = "yolox_distill"  # in the metadata of a safetensors file
# MMDetection 3 saves its logger's history beside the weights.
_SKIPPED_NAMES = (
    "mmengine.logging.history_buffer.HistoryBuffer",
    "builtins.getattr",
    "numpy.ndarray",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
)


class _Skipped:
    """Takes the place of an object that is of no use here, and that is never built."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _numpy_scalar_types() -> list[Any]:
    """Returns what unpickles a NumPy scalar, such as YOLOX's best AP, under both names of NumPy's core."""
    rebuild = np.float64(0).__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"}
    return [(rebuild, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")] + [np.dtype, *dtypes]


def read_file(path: Path) -> Any:
    """Returns the contents of a PyTorch or safetensors file, with every tensor on the CPU."""
    try:
        with path.open("rb") as file:
            # After eight bytes of length, such a file starts with a JSON header.
            if file.read(10)[8:] == b'{"':
                return _read_safetensors(path)
        allowed = [*_numpy_scalar_types(), *((_Skipped, name) for name in _SKIPPED_NAMES)]
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    # torch answers a damaged file with whichever exception its parser met first.
    except Exception as error:
        code = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if code:
            raise UserError(
                f"{path} holds code ({code[1]}), which is never loaded. Where you trust the file, "
                "save its weights alone: torch.save({'model': model.state_dict()}, 'weights.pth')."
            ) from error
        raise UserError(
            f"{path} is not a PyTorch or safetensors checkpoint, or it is cut short or damaged. Copy it again."
        ) from error


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads((file.metadata() or {}).get(DESCRIPTION_KEY, "{}"))
    return {**description, "model": safetensors.torch.load_file(path)}


def write_file(contents: dict[str, Any], path: Path) -> None:
    """Writes a PyTorch file. A failed write raises its OSError, which torch hides behind a RuntimeError."""
    with path.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
