"""Finding an Exp by its file or its name."""

import hashlib
import importlib.util
import sys
from pathlib import Path

from yolox_distill.errors import UserError, suggestion
from yolox_distill.exp.base import Exp
from yolox_distill.exp.presets import PRESETS
from yolox_distill.exp.user_code import blaming


def get_exp(exp_file: str | Path | None = None, exp_name: str | None = None) -> Exp:
    """The class `Exp` of a Python file, or one of YOLOX's recipes by name, such as "yolox-s"."""
    if (exp_file is None) == (exp_name is None):
        raise UserError(
            "Name the experiment with either -f FILE (such as exps/student.py) or -n NAME (such as yolox-s)."
        )
    if exp_file is not None:
        exp, name = _from_file(Path(exp_file)), Path(exp_file).stem
    else:
        key = str(exp_name).lower().replace("_", "-")
        if key not in PRESETS:
            raise UserError(f"There is no recipe {exp_name!r}. {suggestion(key, PRESETS)}")
        exp, name = PRESETS[key](), key.replace("-", "_")
    exp.exp_name = exp.exp_name or name
    return exp


def _from_file(path: Path) -> Exp:
    path = path.absolute()
    # Named by the whole path, so that teacher/exp.py and student/exp.py are two modules.
    name = f"yolox_distill_exp_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"There is no Python file at {path}. Check the path after -f.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        with blaming(path):
            spec.loader.exec_module(module)
            exp_class = getattr(module, "Exp", None)
            if not (isinstance(exp_class, type) and issubclass(exp_class, Exp)) or exp_class is Exp:
                raise UserError(f"{path} must define a class named Exp that subclasses yolox_distill.exp.Exp.")
            return exp_class()
    finally:
        sys.path.remove(str(path.parent))
