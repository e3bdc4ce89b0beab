"""Finding an Exp by its file or its name."""

import sys
from pathlib import Path

from yolox_distill.compat.names import yolox_package
from yolox_distill.errors import UserError, suggestion
from yolox_distill.exp.base import Exp
from yolox_distill.exp.importing import UserFiles
from yolox_distill.exp.presets import PRESETS
from yolox_distill.user_code import naming_the_users_line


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
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"There is no Python file at {path}. Check the path after -f.")
    with naming_the_users_line():
        exp_class = getattr(_USER_FILES.load(path), "Exp", None)
        if not (isinstance(exp_class, type) and issubclass(exp_class, Exp)) or exp_class is Exp:
            raise UserError(f"{path} must define a class named Exp that subclasses yolox_distill.exp.Exp.")
        return exp_class()


_USER_FILES = UserFiles(yolox_package({"Exp": Exp, "get_exp": get_exp}, PRESETS))
# On import, since that is all that a spawned worker does before it unpickles a user's class.
sys.meta_path.insert(0, _USER_FILES)
