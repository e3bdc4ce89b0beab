"""Importing the packages that only some jobs need."""

import importlib
from types import ModuleType

from yolox_distill.errors import UserError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """The module, or an error that says how to install it. `purpose` starts the sentence."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        raise UserError(f'{purpose} needs {missing}. Install it with: pip install "yolox_distill[{extra}]"') from error
