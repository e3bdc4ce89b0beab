"""The errors that users are meant to read, and the wording of other exceptions as such errors."""

import importlib
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from types import ModuleType

__all__ = ["Interrupted", "UserError"]
# Exp files, and the user's modules that they import, are loaded under names that start with this.
USER_MODULE_PREFIX = "yolox_distill.exp.user_"


class UserError(Exception):
    """Something the user can fix. The message names the cause and the remedy, and needs no traceback."""


class NoAnnotations(UserError):
    """A folder that was named as a dataset holds no labels."""


class Interrupted(Exception):
    """A signal stopped the run. It was saved first, and can be resumed."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, signal_number)
        self.message, self.signal_number = message, signal_number

    def __str__(self) -> str:
        return self.message


class Paused(Exception):
    """The caller has stopped the run at the end of an epoch, to resume it otherwise. It was saved first."""


class ReportedElsewhere(Exception):
    """Another process of the run has told the user what went wrong."""

    def __init__(self, exit_status: int = 1) -> None:
        super().__init__(exit_status)
        self.exit_status = exit_status


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that answers an unknown name with the closest known one, or else with all of them."""
    choices = sorted(known)
    close = get_close_matches(name, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, without its full stop, to quote in a message of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def batch_norm_failure(error: BaseException) -> str | None:
    """Returns the cause and the remedy, if `error` is BatchNorm's complaint of a single value to normalise."""
    if not (isinstance(error, ValueError) and "more than 1 value per channel" in str(error)):
        return None
    return (
        "BatchNorm cannot train on one image whose map has shrunk to one cell, as it does at 32 px. Raise -b so that "
        "each device, and each part of --accumulate, gets 2 images, or keep input_size and its multi-scale range at "
        "64 px or more."
    )


def exhausted_memory(error: BaseException) -> str | None:
    """Returns "GPU" or "host" if `error` says that its memory ran out. Most libraries raise a plain RuntimeError."""
    text = str(error)
    if re.search(r"CU(BLAS|DNN)_STATUS_\w*ALLOC(ATION)?_FAILED", text):
        return "host" if "HOST_ALLOCATION" in text else "GPU"
    if isinstance(error, MemoryError) or re.search(r"out of memory|can't allocate memory", text):
        return "GPU" if "CUDA" in text else "host"
    return None


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports `module`, or raises an error that says how to install it. `purpose` starts the sentence."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        raise UserError(f'{purpose} needs {missing}. Install it with: pip install "yolox_distill[{extra}]"') from error


class _Located(UserError):
    """An error whose message already names the user's line."""


@contextmanager
def naming_the_users_line() -> Iterator[None]:
    """Turns an exception that passed through the user's files into a UserError with their innermost line."""
    try:
        yield
    except (_Located, MemoryError):
        raise
    except Exception as error:
        lines = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").startswith(USER_MODULE_PREFIX)
        ]
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        if isinstance(error, SyntaxError) and error.filename and error.lineno and error.filename.endswith(".py"):
            lines, cause = [(error.filename, error.lineno)], f"{type(error).__name__}: {error.msg}"
        # Running out of memory is no line's fault, and has a remedy of its own.
        if not lines or "out of memory" in cause:
            raise
        file, line = lines[-1]
        linecache.checkcache(file)
        raise _Located(f"{file}, line {line}: {cause}\n    {linecache.getline(file, line).strip()}") from error
