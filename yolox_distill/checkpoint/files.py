"""Checkpoint files on disk: read without running code, written without a moment in which they are broken."""

import hashlib
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from yolox_distill.atomic import explaining_failure, replacing
from yolox_distill.errors import UserError


def _numpy_scalar_types() -> list[Any]:
    """YOLOX saves its best AP as a NumPy scalar, under either name that NumPy's core has had."""
    rebuild = np.float64(0).__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"}
    return [(rebuild, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")] + [np.dtype, *dtypes]


class _Skipped:
    """Takes the place of an object that is of no use here, and that is never built."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


# MMDetection 3 saves its logger's history beside the weights.
_SKIPPED_NAMES = (
    "mmengine.logging.history_buffer.HistoryBuffer",
    "builtins.getattr",
    "numpy.ndarray",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
)


def read_file(path: Path) -> Any:
    """The file's contents, with every tensor on the CPU."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint file at {path}. Check the path.")
    try:
        with path.open("rb") as file:
            # After eight bytes of length, such a file starts with a JSON header.
            if file.read(10)[8:] == b'{"':
                return safetensors.torch.load_file(path)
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


def write_file(contents: dict[str, Any], path: Path) -> None:
    """Replaces `path` in one step, once the new contents are safely on disk."""
    remedy = "Any earlier checkpoint there is intact. Make room or mend the folder, then continue with --resume."
    with explaining_failure(path, remedy), replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:
            # torch's writer reports a failed write as a RuntimeError of its own, raised over the OSError.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
