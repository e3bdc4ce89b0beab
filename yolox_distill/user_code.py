"""Showing users their own line when their code fails."""

import linecache
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from yolox_distill.errors import UserError

# Exp files, and the user's modules that they import, are loaded under names that start with this.
USER_MODULE_PREFIX = "yolox_distill.exp.user_"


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
