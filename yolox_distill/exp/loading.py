"""Finding an Exp by name, or loading its file so that its `yolox` imports, and nobody else's, mean this package.

Each file gets an `__import__` of its own, which its functions keep wherever and whenever they run. Its module name
spells out its path, so namesakes in two folders do not collide, and a spawned worker can import it by that name.
"""

import ast
import builtins
import importlib
import linecache
import os
import re
import sys
from collections.abc import Sequence
from functools import cache, partial, reduce
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from itertools import count
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from yolox_distill.compat.names import Unsupported, yolox_package
from yolox_distill.errors import USER_MODULE_PREFIX, UserError, naming_the_users_line, suggestion
from yolox_distill.exp.base import Exp
from yolox_distill.exp.presets import PRESETS


def get_exp(exp_file: str | Path | None = None, exp_name: str | None = None) -> Exp:
    """Returns a new Exp: the class `Exp` of the Python file `exp_file`, or the preset `exp_name`, such as "yolox-s"."""
    if (exp_file is None) == (exp_name is None):
        raise UserError(
            "Name the experiment with either -f FILE (such as exps/student.py) or -n NAME (such as yolox-s)."
        )
    if exp_file is not None:
        exp, name = _from_file(Path(exp_file)), Path(exp_file).stem
    else:
        key = str(exp_name).lower().replace("_", "-")
        if key not in PRESETS:
            raise UserError(f"There is no preset {exp_name!r}. {suggestion(key, PRESETS)}")
        exp, name = PRESETS[key](), key.replace("-", "_")
    exp.exp_name = exp.exp_name or name
    return exp


def _from_file(path: Path) -> Exp:
    path = path.absolute()
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"There is no Python file at {path}. Check the path after -f.")
    with naming_the_users_line():
        exp_class = getattr(_USER_FILES.load(path), "Exp", None)
        if not (isinstance(exp_class, type) and issubclass(exp_class, Exp)) or exp_class is Exp:
            raise UserError(f"{path} must define a class named Exp that subclasses yolox_distill.exp.Exp.")
        return exp_class()


class UserFiles(MetaPathFinder):
    """Imports users' files, under module names that it makes up. It answers for no other name."""

    def __init__(self, yolox: ModuleType) -> None:
        self._yolox = yolox
        self._serials = count(1)

    def load(self, file: Path) -> ModuleType:
        """Runs the file anew, under a new name, so that classes from earlier loads can still be pickled."""
        importlib.invalidate_caches()
        return importlib.import_module(_module_name(file, next(self._serials)))

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(USER_MODULE_PREFIX):
            return None
        top, _, below = name.removeprefix(USER_MODULE_PREFIX).partition(".")
        location = Path(os.fsdecode(bytes.fromhex(top.partition("_")[2])))
        if not below and location.is_dir():
            folder = ModuleSpec(name, None, is_package=True)
            folder.submodule_search_locations = [str(location)]
            return folder
        spec = PathFinder.find_spec(name, path) if below else spec_from_file_location(name, location)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, partial(self._import, location if below else location.parent))
        return spec

    def _import(
        self, folder: Path, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        top, *parts = name.split(".")
        if top == "yolox" and not level:
            module = reduce(getattr, parts, self._yolox)
            wanted = [getattr(module, key, None) if key != "*" else module for key in fromlist or "*"]
            lacking = [value for value in wanted if isinstance(value, Unsupported)]
            if lacking and _has_fallback(sys._getframe(1)):
                raise ImportError(repr(lacking[0]))
            return module if fromlist else self._yolox
        home = None if level else _home(top, folder)
        if home is None:
            return builtins.__import__(name, globals, locals, fromlist, level)
        package = _module_name(home)
        try:
            module = builtins.__import__(f"{package}.{name}", fromlist=fromlist)
        except ModuleNotFoundError as error:
            error.msg = error.msg.replace(f"{package}.", "")
            raise
        return module if fromlist else sys.modules[f"{package}.{top}"]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, importer: Any) -> None:
        super().__init__(name, path)
        self._importer = importer

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._importer}
        # From the source: cached bytecode misses an edit made within the same second.
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))


def _has_fallback(frame: FrameType) -> bool:
    """Returns whether the import that `frame` is running stands in a `try` that would catch an ImportError."""
    linecache.checkcache(file := frame.f_code.co_filename)
    return any(
        node.body[0].lineno <= frame.f_lineno < node.handlers[0].lineno
        and (handler.type is None or re.search("ImportError|Exception", ast.unparse(handler.type)))
        for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
        if isinstance(node, ast.Try)
        for handler in node.handlers
    )


def _module_name(path: Path, serial: int = 0) -> str:
    return f"{USER_MODULE_PREFIX}{serial}_{os.fsencode(path).hex()}"


def _home(name: str, folder: Path) -> Path | None:
    """Returns the folder that holds `name`, if that is a user's own module. Installed ones come first, as in YOLOX."""
    if name in sys.stdlib_module_names or name == "yolox_distill" or _is_installed(name):
        return None
    spec = PathFinder.find_spec(name, [str(folder), *sys.path, str(Path.cwd())])
    # One that the program has imported already stays one module.
    if spec is None or (spec.origin and spec.origin == getattr(sys.modules.get(name), "__file__", None)):
        return None
    return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).resolve().parent


@cache
def _is_installed(name: str) -> bool:
    libraries = [entry for entry in sys.path if entry.endswith("-packages") or any(Path(entry).glob("*.dist-info"))]
    return PathFinder.find_spec(name, libraries) is not None


_USER_FILES = UserFiles(yolox_package({"Exp": Exp, "get_exp": get_exp}, PRESETS))
# On import, since that is all that a spawned worker does before it unpickles a user's class.
sys.meta_path.insert(0, _USER_FILES)
