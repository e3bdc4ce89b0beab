"""Showing users their own line when their Exp file fails."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from yolox_distill.errors import UserError


@contextmanager
def blaming(exp_file: Path) -> Iterator[None]:
    """Turns an exception that passed through `exp_file` into a UserError with that file's line."""
    try:
        yield
    except UserError:
        raise
    except SyntaxError as error:
        raise UserError(
            f"{error.filename}, line {error.lineno}: {error.msg}\n    {(error.text or '').strip()}"
        ) from error
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == exp_file]
        if not frames:
            raise
        place = frames[-1]
        raise UserError(
            f"{exp_file}, line {place.lineno}: {type(error).__name__}: {error}\n    {place.line}"
        ) from error
