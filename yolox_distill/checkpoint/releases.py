"""Megvii's release files, downloaded once into the torch hub cache."""

import os
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import build_opener

import torch.hub
from filelock import FileLock
from loguru import logger
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from yolox_distill.atomic import replacing
from yolox_distill.checkpoint.files import read_file
from yolox_distill.errors import UserError
from yolox_distill.release_names import named_release, remedy_for_missing
from yolox_distill.text import console

RELEASES_URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
MIRROR_VARIABLE = "YOLOX_DISTILL_RELEASES_URL"
_SILENCE_SECONDS = 30
_CHUNK_BYTES = 1 << 16


class _DownloadFailed(Exception):
    """The message is the reason."""


def local_weights(path: str | Path) -> Path:
    """`path` itself if it is a file; for a release's name, that release's file, downloaded first if need be."""
    release = named_release(path)
    if release is None:
        file = Path(path).expanduser()
        if not file.is_file():
            raise UserError(f"There is no checkpoint file at {file}. {remedy_for_missing(file)}")
        return file

    file = Path(torch.hub.get_dir()) / "checkpoints" / release.file_name
    if file.is_file():
        return file
    url = f"{(os.environ.get(MIRROR_VARIABLE) or RELEASES_URL).rstrip('/')}/{release.file_name}"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # One rank downloads, and the others then find the file. The lock dies with its process.
        with FileLock(file.with_name(f".{file.name}.lock")):
            if not file.is_file():
                _download(url, file)
    except _DownloadFailed as error:
        raise UserError(
            f"{release.name} could not be downloaded: {error}. Try again, or fetch {url} some other way and put "
            f"it at {file}"
        ) from error
    except OSError as error:
        raise UserError(
            f"{release.name} could not be saved as {file}: {error.strerror}. Make room there, or set TORCH_HOME "
            "to a folder that can be written."
        ) from error
    return file


def _download(url: str, file: Path) -> None:
    logger.info(f"Downloading {url} to {file}")
    columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with replacing(file) as partial:
        with partial.open("wb") as output, Progress(*columns, console=console) as progress:
            task = progress.add_task(file.name, total=None)
            for chunk, total in _chunks(url):
                output.write(chunk)
                progress.update(task, advance=len(chunk), total=total)
        try:
            read_file(partial)
        except UserError as error:
            raise _DownloadFailed("what arrived is not a whole checkpoint (a proxy's web page, perhaps)") from error


def _chunks(url: str) -> Iterator[tuple[bytes, int | None]]:
    """Each piece of the answer, with the length that the server announced for the whole."""
    received = 0
    try:
        # Not urlopen, which keeps the proxy settings that it first saw.
        with build_opener().open(url, timeout=_SILENCE_SECONDS) as response:
            total = int(response.headers.get("Content-Length", 0)) or None
            while chunk := response.read(_CHUNK_BYTES):
                received += len(chunk)
                yield chunk, total
    except HTTPError as error:
        error.close()
        raise _DownloadFailed(f"the server answered {error.code} {error.reason}") from error
    except (OSError, HTTPException, ValueError) as error:
        raise _DownloadFailed(error.reason if isinstance(error, URLError) else error) from error
    if total and received < total:
        raise _DownloadFailed(f"the connection ended after {received:,} of {total:,} bytes")
