"""A digest of the files that a run reads and that its record does not cover: its images and the user's code."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from yolox_distill.checkpoint.files import file_hash
from yolox_distill.data.images import UnreadableImage
from yolox_distill.data.table import Annotations
from yolox_distill.exp import Exp, get_exp
from yolox_distill.run.planning import Run
from yolox_distill.run.sizes import batch_input_size

_PACKAGE = Path(__file__).parents[1]


def inputs_digest(run: Run) -> str:
    """Returns a text that changes when an image, a box's marks or the code behind an Exp's hooks does."""
    digest = hashlib.sha256()
    for table, pixels in _tables(run):
        # Without difficult boxes the digest is what it was before they counted, so finished runs are still found.
        digest.update(table.crowd.tobytes() + (table.difficult.tobytes() if table.difficult.any() else b""))
        for row, image in enumerate(map(Path, table.paths)):
            digest.update(file_hash(image).encode() if image.is_file() else pixels(row))
    for exp_class in [run.config.exp_class, *(type(get_exp(file)) for file in run.options.teacher_exps)]:
        for method in _own_methods(exp_class):
            with suppress(OSError):  # A notebook's cell has source, but no file.
                digest.update(inspect.getsource(method).encode())
        for file in _code_files(exp_class):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _tables(run: Run) -> list[tuple[Annotations, Callable[[int], bytes]]]:
    """Returns each table of the run, with a reader for the images that the user's code gives in place of files."""

    def reader(read: Callable[[int], Any]) -> Callable[[int], bytes]:
        def pixels(row: int) -> bytes:
            with suppress(UnreadableImage):
                return bytes(read(row).tobytes())
            return b"unreadable"

        return pixels

    val, sources = run.data.val, [] if run.data.has_own_loader else run.data.sources(batch_input_size(run.config))
    scored = reader(lambda row: run.evaluator.read(val.paths[row], val.size(row)))
    return [(val, scored), *((source.annotations, reader(source.image)) for source in sources)]


def _own_methods(exp_class: type[Exp]) -> list[Callable[..., Any]]:
    """Returns the methods that the user wrote. Settings say the rest about an Exp."""
    methods = (method for name, method in inspect.getmembers(exp_class, inspect.isfunction) if name != "__init__")
    return [method for method in methods if _PACKAGE not in Path(method.__code__.co_filename).parents]


def _code_files(exp_class: type[Exp]) -> list[Path]:
    """Returns the files of the Exp's own methods, and then the user's files that they import."""
    named = (Path(method.__code__.co_filename).absolute() for method in _own_methods(exp_class))
    files = list(dict.fromkeys(filter(Path.is_file, named)))
    libraries = (sys.base_prefix, sys.prefix)
    roots = [
        *(file.parent for file in files),
        Path.cwd(),
        *(Path(entry).absolute() for entry in sys.path if not entry.startswith(libraries)),
    ]
    for file in files:  # It grows as imports are found.
        files += [found for found in dict.fromkeys(_imported(file, roots)) if found not in files]
    return files


def _imported(file: Path, roots: list[Path]) -> Iterator[Path]:
    """Yields the user's files that the import statements of `file` may mean, those inside functions too.

    The standard library's `modulefinder` would do this, but it fails on a folder without `__init__.py`.
    """
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                parts = f"{package}.{alias.name}".split(".") if package else alias.name.split(".")
                for path in [file.parents[level - 1]] if level else [file.parent, *roots]:
                    for part in parts if parts[0] not in ("yolox", "yolox_distill") else ():
                        path /= part
                        yield from filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py")))
