"""The commands as functions. Keywords have the names of the flags, and any further keyword is an Exp setting."""

import copy
import inspect
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from loguru import logger

from yolox_distill.commands import auto as searching
from yolox_distill.commands import compare as comparing
from yolox_distill.commands import evaluate as evaluating
from yolox_distill.commands import export as exporting
from yolox_distill.commands import train as training
from yolox_distill.commands.export import ExportResult
from yolox_distill.commands.settling import settle
from yolox_distill.commands.train import TrainResult
from yolox_distill.config.options import (
    AutoOptions,
    CompareOptions,
    EvalOptions,
    ExportOptions,
    OneOrMore,
    TrainOptions,
    declared_flags,
    is_hub_name,
)
from yolox_distill.config.settings import SETTINGS, Count, flags_of
from yolox_distill.config.values import checked, conform
from yolox_distill.errors import Interrupted, UserError, suggestion
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp import Exp, get_exp
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.progress import display_unless_configured
from yolox_distill.trials.comparison import Comparison
from yolox_distill.trials.delivery import Delivery
from yolox_distill.trials.exp_file import starter_exp

Options = TypeVar("Options")
Function = TypeVar("Function", bound=Callable[..., Any])
AnyExp = Exp | type[Exp] | str | Path


def _keywords(command: str, options: type) -> dict[str, tuple[Any, str]]:
    """Returns the default and the meaning of each keyword that stands for a flag of the command."""
    short = {flag.keyword: (None, flag.help) for flag in flags_of(command).values() if flag.keyword}
    return short | {field.name: (field.default, field.metadata["help"]) for field in declared_flags(options)}


def _with_keywords(command: str, options: type) -> Callable[[Function], Function]:
    """Returns a decorator that lists those keywords in a function's signature and docstring, for `help` and editors."""

    def described(function: Any) -> Any:
        signature, keywords = inspect.signature(function), _keywords(command, options)
        *own, rest = signature.parameters.values()
        more = [Parameter(name, Parameter.KEYWORD_ONLY, default=default) for name, (default, _) in keywords.items()]
        function.__signature__ = signature.replace(parameters=[*own, *more, rest.replace(name="settings")])
        lines = [f"{name}: {meaning}" for name, (_, meaning) in keywords.items()]
        function.__doc__ = "\n    ".join([inspect.getdoc(function) or "", *lines, "settings: Any setting of the Exp"])
        return function

    return described


@_with_keywords("auto", AutoOptions)
def auto(data: str | Path, **keywords: Any) -> Delivery:
    """Finds, trains and exports the best model for a dataset and a device. Called again, it goes on where it stopped.

    Args:
        data: A COCO, Pascal VOC or YOLO dataset.
    """
    began, options = time.monotonic(), _options(AutoOptions, keywords)
    with _as_guest(options.device), _interruptible("Call auto() again to continue."):
        exp = _overridden("auto", starter_exp(), options, keywords)[0]
        return searching.auto(_path("data", data), exp, options, began)


@_with_keywords("train", TrainOptions)
def train(exp: AnyExp, **keywords: Any) -> TrainResult:
    """Trains a network, by distillation if it has a teacher. An interrupt saves the run first.

    Args:
        exp: An Exp, an Exp class, an Exp file or a preset's name such as "yolox-s". It is left as it was.
    """
    options = _options(TrainOptions, keywords)
    with _as_guest(options.device), _interruptible("Call train() again with resume=True to continue."):
        return training.train(_settled("train", exp, options, keywords), options, with_report=True)


@_with_keywords("compare", CompareOptions)
def compare(exp: AnyExp, **keywords: Any) -> Comparison:
    """Trains the student alone and distilled. Finished runs are reused, and unfinished ones continued.

    Args:
        exp: As in `train`.
    """
    options = _options(CompareOptions, keywords)
    with _as_guest(options.device), _interruptible("Call compare() again to continue."):
        comparison = comparing.compare(_settled("compare", exp, options, keywords), options)
    assert comparison  # Only ranks above 0 get none.
    return comparison


@_with_keywords("eval", EvalOptions)
def evaluate(checkpoint: str | Path, *, exp: AnyExp | None = None, **keywords: Any) -> Scores:
    """Scores a network on a dataset.

    Args:
        checkpoint: A checkpoint, an exported ONNX or TFLite file or a release such as "yolox-s".
        exp: The Exp, which only a custom network or dataset needs.
    """
    options, path = _options(EvalOptions, keywords), _path("checkpoint", checkpoint)
    with _as_guest(options.device):
        config = _settled("eval", Exp if exp is None else exp, options, keywords, path)
        return evaluating.evaluate(path, config, options).scores


@_with_keywords("export", ExportOptions)
def export(checkpoint: str | Path, output: str | Path, *, exp: AnyExp | None = None, **keywords: Any) -> ExportResult:
    """Writes a network as a file to deploy, once that file has agreed with PyTorch. `test_size` is its input size.

    Args:
        checkpoint: A checkpoint, or a release such as "yolox-s".
        output: The file. Its ending chooses the format: .onnx, .tflite, .pt2, .pth or .safetensors.
        exp: The Exp, which only a custom network needs.
    """
    options, path = _options(ExportOptions, keywords), _path("checkpoint", checkpoint)
    with _as_guest("cpu"):
        config = _settled("export", Exp if exp is None else exp, options, keywords, path)
        return exporting.export(path, _path("output", output), config, options)


@contextmanager
def _as_guest(device: str | None) -> Iterator[None]:
    """Puts back what a command sets for the whole process, which the command line need not mind."""
    chosen = Precision.choose(device).device
    numpy_state, benchmark = np.random.get_state(), torch.backends.cudnn.benchmark
    current = torch.cuda.device(chosen if chosen.type == "cuda" else -1)  # -1 leaves CUDA alone
    try:
        # Many notebooks switch gradients off once, at the top.
        with display_unless_configured(), random_state_kept(chosen), current, torch.enable_grad():
            yield
    finally:
        np.random.set_state(numpy_state)
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def _interruptible(how_to_continue: str) -> Iterator[None]:
    """Passes a signal on to the caller's own handler, once the loop has saved the run."""
    try:
        yield
    except Interrupted as stop:
        logger.warning(f"{stop} {how_to_continue}")
        signal.raise_signal(stop.signal_number)
        raise


def _settled(command: str, given: AnyExp, options: Any, keywords: Mapping[str, Any], *models: Path) -> RunConfig:
    exp, typed = _overridden(command, given, options, keywords)
    return settle(command, exp, typed, models, int8=getattr(options, "runs_in_int8", False))


def _overridden(command: str, given: AnyExp, options: Any, keywords: Mapping[str, Any]) -> tuple[Exp, list[str]]:
    """Returns the Exp, with those keywords as overrides that are settings or short for one, and the former's names."""
    exp, flags = _own_exp(given), _keywords(command, type(options))
    settings, known = {key: keywords[key] for key in keywords if key not in flags}, [*SETTINGS, *exp.own_settings()]
    for key, value in settings.items():
        if key not in known:
            raise UserError(f"There is no keyword or setting {key!r}. {suggestion(key, [*flags, *known])}")
        exp.override(key, value if key not in SETTINGS or isinstance(value, os.PathLike) else _plain(key, value))
    for key, flag in flags_of(command).items():
        if flag.keyword and keywords.get(flag.keyword) is not None:
            if key in settings:
                raise UserError(f"{key}= and its short form name the same thing. Pass one of them.")
            exp.override(key, _path(flag.keyword, keywords[flag.keyword]))
    return exp, list(settings)


def _own_exp(exp: AnyExp) -> Exp:
    if isinstance(exp, Exp):
        return copy.deepcopy(exp)
    if isinstance(exp, type) and issubclass(exp, Exp):
        return exp()
    if not isinstance(exp, str | os.PathLike):
        raise UserError(f"exp must be an Exp, an Exp class, an Exp file or a preset's name, not {exp!r}.")
    path = Path(exp).expanduser()
    return get_exp(exp_name=str(exp)) if str(exp) == path.stem else get_exp(path)


def _plain(key: str, value: Any) -> Any:
    """Returns `value` as a Python literal."""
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


def _options(kind: Callable[..., Options], given: Mapping[str, Any]) -> Options:
    """Returns the options that the keywords in `given` stand for, checked by their declared types."""
    values: dict[str, Any] = {}
    for field in declared_flags(kind):
        name, value = field.name, given.get(field.name)
        if value is None:
            continue
        if field.metadata["path"] and field.type == OneOrMore | None:
            several = value if isinstance(value, tuple | list) else [value]
            values[name] = [one if isinstance(one, str) and is_hub_name(one) else _path(name, one) for one in several]
        elif field.metadata["path"]:
            values[name] = _path(name, value)
        else:
            hint = Count if field.type in (int, int | None) else field.type
            values[name] = checked(name, str(value) if name == "device" else value, hint, conform)
    return kind(**values)


def _path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{name} must be a path or a name, not a {type(value).__name__}. Save it to a file first.")
    return Path(value).expanduser()
