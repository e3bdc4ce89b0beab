"""A digest of the files that a run reads and that its record does not cover: its images and the user's code."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from yolox_distill.assembly.resolve import Plan
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.exp import Exp, get_exp

_PACKAGE = Path(__file__).parents[1]


def inputs_digest(plan: Plan, *, with_teacher: bool) -> str:
    """Returns a text that changes when an image, a crowd flag or the code behind an Exp's hooks does."""
    data, digest = plan.data, hashlib.sha256()
    tables = [data.val, *([data.labelled.for_training()[0]] if data.labelled else [])]
    for table in [*tables, *([data.unlabeled] if data.unlabeled and with_teacher else [])]:
        digest.update(table.crowd.tobytes())
        for image in map(Path, table.paths):
            digest.update(file_hash(image).encode() if image.is_file() else b"no file")
    for exp in [plan.exp, *(map(get_exp, plan.options.teacher_exps) if with_teacher else ())]:
        for source in _own_code(exp):
            digest.update(source)
    return digest.hexdigest()


def _own_code(exp: Exp) -> Iterator[bytes]:
    """Yields the code of the Exp's own methods, and all that it imports. Settings say the rest about an Exp."""
    methods = (method for name, method in inspect.getmembers(type(exp), inspect.isfunction) if name != "__init__")
    own = [method for method in methods if _PACKAGE not in Path(method.__code__.co_filename).parents]
    files = list(dict.fromkeys(Path(method.__code__.co_filename).absolute() for method in own))
    libraries = (sys.base_prefix, sys.prefix)
    roots = [
        *(file.parent for file in files),
        Path.cwd(),
        *(Path(entry).absolute() for entry in sys.path if not entry.startswith(libraries)),
    ]
    for method in own:
        with suppress(OSError):  # A notebook's cell has source, but no file.
            yield inspect.getsource(method).encode()
    for file in files:  # It grows as imports are found.
        if file.is_file():
            yield file.read_bytes()
            files += [found for found in dict.fromkeys(_imported(file, roots)) if found not in files]


def _imported(file: Path, roots: list[Path]) -> Iterator[Path]:
    """Yields the user's files that the import statements of `file` may mean, those inside functions too."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                parts = f"{package}.{alias.name}".split(".") if package else alias.name.split(".")
                for path in [file.parents[level - 1]] if level else [file.parent, *roots]:
                    for part in parts if parts[0] not in ("yolox", "yolox_distill") else ():
                        path /= part
                        yield from filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py")))
