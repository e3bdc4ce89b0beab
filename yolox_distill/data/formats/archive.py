"""Zip files, unpacked once into the user's cache."""

import hashlib
import lzma
import os
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from loguru import logger

from yolox_distill.data.limits import MAX_ZIP_RATIO
from yolox_distill.errors import UserError

_UTF8_FLAG = 0x800
# RuntimeError covers passwords and unknown compression methods.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


def cache_folder() -> Path:
    if chosen := os.environ.get("YOLOX_DISTILL_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "yolox_distill"


def unpack(path: Path) -> Path:
    """The folder with the archive's files. It is named after their checksums, so it is never stale."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [(member.filename, member.CRC, member.file_size) for member in archive.infolist()]
            target = cache_folder() / "datasets" / hashlib.sha256(ascii(members).encode()).hexdigest()[:16]
            if not target.is_dir():
                _extract(archive, path, target)
    except _ZIP_ERRORS as error:
        raise UserError(f"Cannot unpack {path}: {error}. Download it again, or unpack it yourself.") from error
    except OSError as error:
        raise UserError(
            f"Cannot unpack {path}: {error}. Unpack it yourself, or set YOLOX_DISTILL_CACHE to a folder that "
            "you can write to."
        ) from error
    return target


def _extract(archive: zipfile.ZipFile, path: Path, target: Path) -> None:
    members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
    places = [_place(member, path) for member in members]
    size = sum(member.file_size for member in members)
    if size > max(2**30, MAX_ZIP_RATIO * path.stat().st_size):
        raise UserError(
            f"{path} would unpack to over {MAX_ZIP_RATIO} times its size, which images never do. If you "
            "trust it, unpack it yourself."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(target.parent).free:
        raise UserError(
            f"{path} unpacks to {size / 2**20:,.0f} MB, more than is free in {target.parent}. Set "
            "YOLOX_DISTILL_CACHE to a folder with room."
        )

    logger.info("Unpacking {} into {}", path, target)
    # By rename, so that neither an interrupted run nor a parallel one sees half a dataset.
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        staged = Path(scratch, "files")
        staged.mkdir()
        for member, place in zip(members, places, strict=True):
            (staged / place).parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source, (staged / place).open("wb") as copy:
                shutil.copyfileobj(source, copy)
        try:
            staged.rename(target)
        except OSError:
            if not target.is_dir():
                raise


def _place(member: zipfile.ZipInfo, path: Path) -> Path:
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:  # macOS writes UTF-8 names without saying so
        decoded = name.encode("cp437", "replace").decode("utf-8", "replace")
        name = name if "\ufffd" in decoded else decoded
    place = PureWindowsPath(name.lstrip("/"))  # which splits at either slash
    if place.anchor or ".." in place.parts or Path(*place.parts).anchor:
        raise UserError(f"{path} holds {name!r}, which points outside the archive. Pack it again without that.")
    return Path(*place.parts)
