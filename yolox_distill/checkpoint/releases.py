"""Megvii's release files, downloaded once into the torch hub cache."""

import os
import socket
from http.client import HTTPException
from pathlib import Path

import torch.hub
from filelock import FileLock
from loguru import logger

from yolox_distill.atomic import explaining_failure, replacing
from yolox_distill.checkpoint.files import read_file
from yolox_distill.errors import UserError
from yolox_distill.release_names import named_release, remedy_for_missing

RELEASES_URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
MIRROR_VARIABLE = "YOLOX_DISTILL_RELEASES_URL"
_SILENCE_SECONDS = 30


def local_weights(path: str | Path) -> Path:
    """Returns `path` if it is a file; for a release's name, that release's file, downloaded first if need be."""
    release = named_release(path)
    if release is None:
        file = Path(path).expanduser()
        if not file.is_file():
            raise UserError(f"There is no checkpoint file at {file}. {remedy_for_missing(file)}")
        return file

    file = Path(torch.hub.get_dir()) / "checkpoints" / f"{release.replace('-', '_')}.pth"
    if not file.is_file():
        with explaining_failure(file, "Make room there, or set TORCH_HOME to a folder that can be written."):
            file.parent.mkdir(parents=True, exist_ok=True)
            # One rank downloads, and the others then find the file. The lock dies with its process.
            with FileLock(file.with_name(f".{file.name}.lock")):
                if not file.is_file():
                    _download(release, file)
    return file


def _download(release: str, file: Path) -> None:
    url = f"{(os.environ.get(MIRROR_VARIABLE) or RELEASES_URL).rstrip('/')}/{file.name}"
    logger.info(f"Downloading {url} to {file}")
    timeout = socket.getdefaulttimeout()
    with replacing(file) as draft:
        try:
            socket.setdefaulttimeout(_SILENCE_SECONDS)  # torch sets none, and a firewall may drop without refusing.
            torch.hub.download_url_to_file(url, str(draft))
            read_file(draft)  # torch keeps whatever arrived, be it half a file or a proxy's web page.
        except (OSError, HTTPException, ValueError, UserError) as error:
            reason = "what arrived is not a whole checkpoint" if isinstance(error, UserError) else error
            raise UserError(
                f"{release} could not be downloaded: {reason}. Try again, or fetch {url} some other way and put "
                f"it at {file}"
            ) from error
        finally:
            socket.setdefaulttimeout(timeout)
