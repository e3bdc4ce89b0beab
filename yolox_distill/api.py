"""The commands as functions. Keywords have the names of the flags, and any further keyword is an Exp setting."""

import copy
import inspect
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_type_hints

import numpy as np
import torch
from loguru import logger

from yolox_distill.assembly.options import OneOrMore, TrainOptions
from yolox_distill.assembly.teachers import has_teacher
from yolox_distill.errors import Interrupted, UserError, suggestion
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp import Exp, get_exp
from yolox_distill.exp.settings import Count, setting_types
from yolox_distill.exp.values import Mismatch, conform, describe_type
from yolox_distill.export.formats import ExportOptions
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.workflows import compare as comparing
from yolox_distill.workflows import export as exporting
from yolox_distill.workflows import train as training
from yolox_distill.workflows.comparison import Comparison
from yolox_distill.workflows.evaluate import prepare_evaluation
from yolox_distill.workflows.export import ExportResult
from yolox_distill.workflows.train import TrainResult

AnyExp = Exp | type[Exp] | str | Path


def train(
    exp: AnyExp,
    *,
    teacher: OneOrMore | None = None,
    teacher_exp: OneOrMore | None = None,
    data: str | Path | None = None,
    unlabeled: str | Path | None = None,
    checkpoint: str | Path | None = None,
    legacy: bool = False,
    resume: bool = False,
    allow_changes: bool = False,
    device: str | torch.device | None = None,
    fp16: bool = False,
    bf16: bool = False,
    cache: Literal["ram", "disk"] | None = None,
    accumulate: int = 1,
    compile: bool = False,
    tracker: Literal["tensorboard", "mlflow", "wandb"] = "tensorboard",
    **settings: Any,
) -> TrainResult:
    """Trains `exp`, distilling from `teacher` if there is one, and starting from `checkpoint` if there is one.

    `exp` is an Exp, an Exp class, an Exp file or a recipe's name such as "yolox-s". It is left as it was.
    An interrupt saves the run, which `resume=True` continues.
    """
    options = train_options(
        teacher=teacher,
        teacher_exp=teacher_exp,
        checkpoint=checkpoint,
        legacy=legacy,
        resume=resume,
        allow_changes=allow_changes,
        device=device,
        fp16=fp16,
        bf16=bf16,
        cache=cache,
        accumulate=accumulate,
        compile=compile,
        tracker=tracker,
    )
    with _as_guest(device), _interruptible("Call train() again with resume=True to continue."):
        configured = configured_exp(exp, settings, keywords_of(train), data, unlabeled)
        if "distill" in settings and not has_teacher(configured, options):
            raise UserError("Distillation would never run without a teacher. Pass teacher=, or drop distill=.")
        return training.train(configured, options)


def compare(
    exp: AnyExp,
    *,
    teacher: OneOrMore | None = None,
    data: str | Path | None = None,
    unlabeled: str | Path | None = None,
    recipes: str | Sequence[str] = (),
    seeds: int = 3,
    split: str | None = None,
    **keywords: Any,
) -> Comparison:
    """Trains the student alone and with each of `recipes`, once a seed. It takes the keywords of `train` too.

    Without `recipes`, the Exp's own is compared. Finished runs are reused, and unfinished ones continued.
    """
    given = {name: keywords.pop(name) for name in keywords_of(train) if name in keywords}
    options, seeds = train_options(teacher=teacher, **given), checked("seeds", seeds, Count)
    recipes = [recipes] if isinstance(recipes, str) else recipes
    with _as_guest(options.device), _interruptible("Call compare() again to continue."):
        configured = configured_exp(exp, keywords, keywords_of(compare) | keywords_of(train), data, unlabeled)
        comparison = comparing.compare(configured, options, recipes, seeds, split)
    assert comparison  # Only ranks above 0 get none.
    return comparison


def evaluate(
    checkpoint: str | Path,
    *,
    data: str | Path | None = None,
    exp: AnyExp | None = None,
    split: str | None = None,
    legacy: bool = False,
    device: str | torch.device | None = None,
    fp16: bool = False,
    bf16: bool = False,
    **settings: Any,
) -> Scores:
    """Scores a checkpoint, a release such as "yolox-s" or an exported ONNX file. A custom network needs its `exp`."""
    with _as_guest(device):
        precision = Precision.choose(device_name(device), fp16=fp16, bf16=bf16)
        configured = configured_exp(Exp if exp is None else exp, settings, keywords_of(evaluate), data)
        file = as_path("checkpoint", checkpoint)
        return prepare_evaluation(file, configured, precision, split, legacy=legacy).scores()


def export(
    checkpoint: str | Path,
    output: str | Path,
    *,
    exp: AnyExp | None = None,
    data: str | Path | None = None,
    decode: bool = False,
    with_nms: bool = False,
    confidence: float | None = None,
    nms_iou: float | None = None,
    max_detections: int | None = None,
    fp16: bool = False,
    legacy: bool = False,
    **settings: Any,
) -> ExportResult:
    """Writes `output`, an .onnx, .pt2, .pth or .safetensors file, once it has agreed with PyTorch.

    `test_size=` sets the input size. `confidence`, `nms_iou` and `max_detections` go with `with_nms`.
    """
    options = ExportOptions(decode, with_nms, confidence, nms_iou, max_detections, fp16, legacy)
    with _as_guest("cpu"):
        configured = configured_exp(Exp if exp is None else exp, settings, keywords_of(export), data)
        return exporting.export(as_path("checkpoint", checkpoint), as_path("output", output), configured, options)


@contextmanager
def _as_guest(device: str | torch.device | None) -> Iterator[None]:
    """Puts back what a workflow sets for the whole process, which the command line need not mind."""
    chosen = Precision.choose(device_name(device)).device
    numpy_state, benchmark = np.random.get_state(), torch.backends.cudnn.benchmark
    current = torch.cuda.device(chosen if chosen.type == "cuda" else -1)  # -1 leaves CUDA alone
    try:
        # Many notebooks switch gradients off once, at the top.
        with random_state_kept(chosen), current, torch.enable_grad():
            yield
    finally:
        np.random.set_state(numpy_state)
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def _interruptible(how_to_continue: str) -> Iterator[None]:
    """The loop holds a signal back until the run is saved. It then goes to the caller's own handler."""
    try:
        yield
    except Interrupted as stop:
        logger.warning(f"{stop} {how_to_continue}")
        signal.raise_signal(stop.signal_number)
        raise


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
