"""Unpacking a zipped dataset, once, into the cache."""

import hashlib
import lzma
import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from loguru import logger

from yolox_distill.atomic import cache_folder, new_folder
from yolox_distill.errors import UserError
from yolox_distill.progress import track

MAX_ZIP_RATIO = 200  # unpacked bytes per packed byte, for archives that unpack to over a gigabyte
_UTF8_FLAG = 0x800
# RuntimeError covers passwords and unknown compression methods, and IndexError a member without a name.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, IndexError)


def unpack(path: Path) -> Path:
    """Returns the folder with the archive's files. It is named after their checksums, so it is never stale."""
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
    for member in archive.infolist():
        member.filename = _portable_name(member, path)
    size = sum(member.file_size for member in archive.infolist())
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
    with new_folder(target) as draft:
        archive.extractall(draft, track(archive.infolist(), "Unpacking"))


def _portable_name(member: zipfile.ZipInfo, path: Path) -> str:
    name = member.filename.replace("\\", "/")
    if not member.flag_bits & _UTF8_FLAG:  # macOS writes UTF-8 names without saying so
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    # zipfile would drop the part that points outside, and two members could then overwrite each other.
    if ".." in name.split("/") or PureWindowsPath(name.lstrip("/")).drive:
        raise UserError(f"{path} holds {name!r}, which points outside the archive. Pack it again without that.")
    return name
