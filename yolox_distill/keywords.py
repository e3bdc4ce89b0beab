"""Turning the Python API's keywords into an Exp and options, as the command line does with flags."""

import copy
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import torch

from yolox_distill.errors import UserError, suggestion
from yolox_distill.exp import Exp, get_exp
from yolox_distill.exp.settings import Count, setting_types
from yolox_distill.exp.values import Mismatch, conform, describe_type
from yolox_distill.workflows.options import TrainOptions

AnyExp = Exp | type[Exp] | str | Path


def keywords_of(function: Callable[..., object]) -> set[str]:
    return set(inspect.getfullargspec(function).kwonlyargs)


def configured_exp(
    exp: AnyExp,
    settings: Mapping[str, Any],
    keywords: set[str],
    data: str | Path | None = None,
    unlabeled: str | Path | None = None,
) -> Exp:
    """An Exp of our own, with the settings applied as overrides on the command line are."""
    exp = _own_exp(exp)
    named = {"data": data, "unlabeled": unlabeled}
    folders = {f"{name}_dir": as_path(name, path) for name, path in named.items() if path is not None}
    if twice := folders.keys() & settings.keys():
        raise UserError(f"{twice.pop()}= and its short form name the same thing. Pass one of them.")
    known = [*setting_types(), *exp.own_settings()]
    for key, value in {**settings, **folders}.items():
        if key not in known:
            raise UserError(f"There is no keyword or setting {key!r}. {suggestion(key, [*keywords, *known])}")
        exp.merge([key, str(_plain(key, value))])
        # Text is parsed as on the command line. A user's own setting declares no type to read the rest back as.
        if key not in setting_types() and not isinstance(value, str):
            setattr(exp, key, value)
        elif isinstance(value, os.PathLike):  # A folder may be called "none".
            setattr(exp, key, os.fspath(value))
    return exp


def _own_exp(exp: AnyExp) -> Exp:
    if isinstance(exp, Exp):
        return copy.deepcopy(exp)
    if isinstance(exp, type) and issubclass(exp, Exp):
        return exp()
    if not isinstance(exp, str | os.PathLike):
        raise UserError(f"exp must be an Exp, an Exp class, an Exp file or a recipe's name, not {exp!r}.")
    path = Path(exp).expanduser()
    return get_exp(exp_name=str(exp)) if str(exp) == path.stem else get_exp(path)


def _plain(key: str, value: Any) -> Any:
    """`value` as a Python literal."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {_plain(key, name): _plain(key, item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(_plain(key, item) for item in value)
    if not isinstance(value, bool | int | float | str | None):
        raise UserError(f"{key} cannot be {value!r}. Pass numbers, text, paths, or lists and dicts of them.")
    return value


def train_options(**given: Any) -> TrainOptions:
    """Checks what argparse checks on the command line."""
    hints = get_type_hints(TrainOptions) | {"accumulate": Count}
    values: dict[str, Any] = {}
    for name, value in given.items():
        if value is None:
            continue
        if name in ("teacher", "teacher_exp"):
            values[name] = (
                [as_path(name, one) for one in value] if isinstance(value, tuple | list) else as_path(name, value)
            )
        elif name == "checkpoint":
            values[name] = as_path(name, value)
        else:
            values[name] = checked(name, device_name(value) if name == "device" else value, hints[name])
    return TrainOptions(**values)


def checked(name: str, value: Any, hint: Any) -> Any:
    try:
        return conform(value, hint)
    except Mismatch:
        raise UserError(f"{name} must be {describe_type(hint)}, not {value!r}.") from None


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{name} must be a path or a name, not a {type(value).__name__}. Save it to a file first.")
    return Path(value).expanduser()


def device_name(device: str | torch.device | None) -> str | None:
    return None if device is None else str(device)
