"""The errors that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches

__all__ = ["UserError"]


class UserError(Exception):
    """Something the user can mend. The message names the cause and the remedy, and needs no traceback."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that answers an unknown name with the closest known one, or else with all of them."""
    choices = sorted(known)
    close = get_close_matches(name, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(choices)}."
