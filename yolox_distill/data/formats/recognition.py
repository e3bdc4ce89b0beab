"""From the path that a user gives, be it a folder, a file or a zip, to the layout of the dataset there."""

import hashlib
import lzma
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from loguru import logger

from yolox_distill.data.draft import Layout
from yolox_distill.data.formats.coco_layout import coco_file, coco_folder, find_coco_files
from yolox_distill.data.formats.finder import Tree
from yolox_distill.data.formats.voc import voc_folder
from yolox_distill.data.formats.yolo_layout import find_description, has_yolo_labels, yolo_file, yolo_folder
from yolox_distill.data.limits import MAX_ZIP_RATIO
from yolox_distill.data.splits import split_called
from yolox_distill.errors import UserError

_UTF8_FLAG = 0x800
# RuntimeError covers passwords and unknown compression methods, and IndexError a member without a name.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, IndexError)
_FORMATS = "COCO JSON, Pascal VOC XML, or YOLO text files named after their images"
_PAPERWORK = re.compile(r"readme|licen[cs]e|.*\.(md|pdf|zip)$", re.IGNORECASE)


def recognise(path: Path, classes: Sequence[str] | None, annotation_files: Mapping[str, str]) -> Layout:
    """The layout of the dataset at `path`. `classes` names the numbers of YOLO labels that no file names."""
    path = Path(os.path.normpath(path.expanduser().absolute()))
    suffix = path.suffix.lower()
    if path.is_dir():
        return _recognise_folder(path, classes, annotation_files)
    if not path.exists():
        raise UserError(f"The dataset {path} does not exist. Give a folder, a zip, a YAML or a JSON file.")
    if suffix == ".zip":
        return _recognise_folder(unpack(path), classes, annotation_files)
    if suffix == ".json":
        return coco_file(path, annotation_files)
    if suffix not in (".yaml", ".yml"):
        raise UserError(f"{path} is not a zip, a YAML or a JSON file. Give the dataset's folder, unpacked.")
    if annotation_files:
        raise UserError(f"{next(iter(annotation_files))}_ann is for COCO data, but {path} is YOLO. Leave it out.")
    return yolo_file(path, classes)


def _recognise_folder(folder: Path, classes: Sequence[str] | None, annotation_files: Mapping[str, str]) -> Layout:
    tree = _unwrapped(Tree(folder))
    if annotation_files:
        return coco_folder(tree, find_coco_files(tree), annotation_files)

    description = find_description(tree)
    coco_files = find_coco_files(tree)
    xml_files = tree.files({".xml"})
    yolo = has_yolo_labels(tree)
    # A lone XML file beside YOLO labels is a tool's project file.
    voc = len(xml_files) > (1 if yolo else 0)
    # A YAML file says most about a dataset, but one may be left over beside labels of another format.
    if description and (yolo or not (coco_files or xml_files)):
        layout = yolo_file(description, classes)
    elif coco_files:
        layout = coco_folder(tree, coco_files, {})
    elif voc:
        layout = voc_folder(tree, xml_files)
    elif yolo:
        layout = yolo_folder(tree, classes)
    else:
        raise UserError(f"Found no annotations in {folder}. Give the folder that holds the images and {_FORMATS}.")

    others = {"coco": coco_files, "voc": xml_files}
    for name, files in others.items():
        if files and name != layout.format:
            layout.notes.add("annotation files of another format, not read", files[0], len(files))
    if yolo and layout.format != "yolo":
        layout.notes.add("sets of YOLO label files with no YAML file, not read", tree.root)
    return layout


def _unwrapped(tree: Tree) -> Tree:
    """Steps into the folder that archives wrap a dataset in, whose name must not be taken for a split's."""
    folders, files = tree.listing(tree.root)
    paperwork = all(_PAPERWORK.match(name) for name in files)
    if len(folders) == 1 and paperwork and not split_called(folders[0]):
        inner = tree.root / folders[0]
        if not inner.is_symlink():
            return _unwrapped(Tree(inner))
    return tree


def unpack(path: Path) -> Path:
    """The folder with the archive's files. It is named after their checksums, so it is never stale."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "yolox_distill")
    cache = Path(os.environ.get("YOLOX_DISTILL_CACHE") or usual).expanduser().absolute()
    try:
        with zipfile.ZipFile(path) as archive:
            members = [(member.filename, member.CRC, member.file_size) for member in archive.infolist()]
            target = cache / "datasets" / hashlib.sha256(ascii(members).encode()).hexdigest()[:16]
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
    # By rename, so that neither an interrupted run nor a parallel one sees half a dataset.
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        staged = Path(scratch, "files")
        staged.mkdir()
        archive.extractall(staged, archive.infolist())
        try:
            staged.rename(target)
        except OSError:
            if not target.is_dir():
                raise


def _portable_name(member: zipfile.ZipInfo, path: Path) -> str:
    name = member.filename.replace("\\", "/")
    if not member.flag_bits & _UTF8_FLAG:  # macOS writes UTF-8 names without saying so
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    # zipfile would drop the part that points outside, and two members could then overwrite each other.
    if ".." in name.split("/") or PureWindowsPath(name.lstrip("/")).drive:
        raise UserError(f"{path} holds {name!r}, which points outside the archive. Pack it again without that.")
    return name
