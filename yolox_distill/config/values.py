"""Giving a setting's value its declared type, whether it was typed in a shell or written in an Exp file."""

import ast
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from yolox_distill.errors import UserError

_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
_PLAIN_NAMES = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    NoneType: "None",
}


@dataclass(frozen=True)
class Rule:
    """Narrows a type, inside `Annotated`."""

    description: str
    holds: Callable[[Any], bool]


class Mismatch(Exception):
    """The value is not of the type."""


def checked(name: str, value: Any, hint: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """Returns `value` as `convert` gives it the type `hint`, or tells the user what `name` must be."""
    try:
        return convert(value, hint)
    except Mismatch:
        raise UserError(f"{name} must be {describe_type(hint)}, not {value!r}.") from None


def describe_type(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return str(arguments[1].description)
    if origin in (Union, UnionType):
        return ", or ".join(map(describe_type, arguments))
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    if origin is tuple:
        return f"{'a list' if arguments[-1] is ... else 'a pair'}, each {describe_type(arguments[0])}"
    if origin is dict:
        return f"a dict by name (each value {describe_type(arguments[1])})"
    return _PLAIN_NAMES.get(hint, "a Python literal")


def conform(value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, changing its form but never its meaning."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        value = conform(value, arguments[0])
        if arguments[1].holds(value):
            return value
    elif origin in (Union, UnionType):
        return _first_fitting(conform, value, arguments)
    elif origin is Literal:
        if isinstance(value, str) and value in arguments:
            return value
    elif origin is tuple:
        return _conform_items(value, arguments)
    elif origin is dict:
        if isinstance(value, Mapping):
            return {conform(key, arguments[0]): conform(item, arguments[1]) for key, item in value.items()}
    elif hint is Any or (hint is NoneType and value is None):
        return value
    elif hint is bool and isinstance(value, Integral) and value in (0, 1):
        return bool(value)
    elif hint is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    elif hint in (int, float) and isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        number: Any = value
        if hint is float or int(number) == number:
            return hint(number)
    raise Mismatch


def parse(text: str, hint: Any) -> Any:
    """The value of type `hint` that `text` spells. Nothing in it is run."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return conform(parse(text, arguments[0]), hint)
    if origin in (Union, UnionType):
        if NoneType in arguments and text.lower() in ("none", "null"):
            return None
        return _first_fitting(parse, text, arguments)
    if hint is str or origin is Literal:
        return conform(text, hint)
    if hint is bool:
        return conform(_TRUTH.get(text.lower()), hint)
    if origin is tuple and not (text.lstrip().startswith(("(", "[")) and isinstance(_literal(text), tuple | list)):
        parts = [parse(part.strip(), arguments[0]) for part in text.strip("()[] ").split(",") if part.strip()]
        return conform(parts * 2 if len(parts) == 1 and arguments[-1] is not ... else parts, hint)
    return conform(_literal(text), hint)


def in_one_word(first: str, second: str, hint: Any) -> str | None:
    """Returns the two words joined by a comma, if they then spell a list or a pair of the type `hint`."""
    joined = f"{first.rstrip(',')},{second}"
    try:
        return joined if isinstance(parse(joined, hint), tuple) else None
    except Mismatch:
        return None


def type_of(value: Any) -> Any:
    """The type to parse an override as, for a setting that a user added to their own Exp."""
    if isinstance(value, tuple | list) and value:
        return tuple[type_of(value[0]), ...]  # type: ignore[misc]
    return type(value) if type(value) in (bool, int, float, str) else Any


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def _first_fitting(convert: Callable[[Any, Any], Any], value: Any, hints: tuple[Any, ...]) -> Any:
    for hint in hints:
        try:
            return convert(value, hint)
        except Mismatch:
            continue
    raise Mismatch


def _conform_items(value: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    any_length = arguments[-1] is ...
    if not isinstance(value, tuple | list):
        # One name for a list of one; one side for a square.
        value = [value] if any_length else [value] * len(arguments)
    if not any_length and len(value) != len(arguments):
        raise Mismatch
    return tuple(conform(item, arguments[0]) for item in value)
