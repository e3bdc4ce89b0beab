"""The commands as functions. Keywords have the names of the flags, and any further keyword is an Exp setting."""

import copy
import inspect
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from loguru import logger

from yolox_distill.assembly.options import EvalOptions, ExportOptions, OneOrMore, TrainOptions, is_hub_name
from yolox_distill.assembly.overrides import refuse_unused
from yolox_distill.commands import compare as comparing
from yolox_distill.commands import evaluate as evaluating
from yolox_distill.commands import export as exporting
from yolox_distill.commands import train as training
from yolox_distill.commands.comparison import Comparison
from yolox_distill.commands.export import ExportResult
from yolox_distill.commands.train import TrainResult
from yolox_distill.errors import Interrupted, UserError, suggestion
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp import Exp, get_exp
from yolox_distill.exp.settings import Count, setting_types
from yolox_distill.exp.values import checked, conform
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept

Options = TypeVar("Options")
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
    cache: Literal["ram", "disk", "off"] | None = None,
    accumulate: int = 1,
    compile: bool = False,
    cuda_graph: bool = False,
    int8: bool = False,
    tracker: Literal["tensorboard", "mlflow", "wandb"] = "tensorboard",
    upload_pictures: bool = False,
    **settings: Any,
) -> TrainResult:
    """Trains a network, by distillation if it has a teacher. An interrupt saves the run first.

    Args:
        exp: An Exp, an Exp class, an Exp file or a recipe's name such as "yolox-s". It is left as it was.
        teacher: A checkpoint, a release such as "yolox-l", "timm:NAME", "hf:NAME", or a list of them.
        teacher_exp: The Exp file of each teacher that is a custom network, in the order of their checkpoints.
        data: The dataset.
        unlabeled: A folder of raw images for the teacher to teach on.
        checkpoint: Weights or a release to fine-tune, or with `resume` a checkpoint to continue from.
        legacy: The teacher and `checkpoint` expect normalised RGB, as before August 2021.
        resume: Continues the run from its latest checkpoint.
        allow_changes: Resumes although the settings, teacher or data differ.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
        fp16, bf16: Trains in mixed precision, with that type.
        cache: Where the images are kept once they are decoded. By default in memory, if they plainly fit.
        accumulate: Runs each batch in this many parts, to save memory.
        compile: Compiles student and teacher with torch.compile.
        cuda_graph: Replays the step as a CUDA graph, on one GPU.
        int8: Adapts the float `checkpoint` to int8. It teaches itself, unless there is a `teacher`.
        tracker: Where the metrics go.
        upload_pictures: Sends the run's pictures, which show your images, to MLflow's server or to wandb.
        settings: Any setting of the Exp, such as `max_epoch=100`.
    """
    options = _options(TrainOptions, locals())
    with _as_guest(options.device), _interruptible("Call train() again with resume=True to continue."):
        return training.train(_configured(exp, settings, _keywords(train), data, unlabeled), options)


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
    """Trains the student alone and distilled. Finished runs are reused, and unfinished ones continued.

    Args:
        exp, teacher, data, unlabeled: As in `train`.
        recipes: The sets of methods to compare, such as "objectness,cwd=4". By default the Exp's own.
        seeds: The number of runs of each kind.
        split: Where the best checkpoints are scored. By default on test, or without one on val.
        keywords: Further keywords of `train`, and settings.
    """
    given = {name: keywords.pop(name) for name in _keywords(train) if name in keywords}
    options, seeds = _options(TrainOptions, given | {"teacher": teacher}), checked("seeds", seeds, Count, conform)
    options.refuse_int8("compare")
    recipes = [recipes] if isinstance(recipes, str) else recipes
    with _as_guest(options.device), _interruptible("Call compare() again to continue."):
        configured = _configured(exp, keywords, _keywords(compare) | _keywords(train), data, unlabeled)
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
    best_f1: bool = False,
    plots: str | Path | None = None,
    latency: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Scores:
    """Scores a network on a dataset.

    Args:
        checkpoint: A checkpoint, an exported ONNX file or a release such as "yolox-s".
        exp: The Exp, which only a custom network or dataset needs.
        split: "train", "val" or "test". By default the one that training validates on.
        data, legacy, device, fp16, bf16: As in `train`.
        best_f1: Finds the score threshold with the best F1, as the result's `best_f1`.
        plots: A folder to draw precision-recall curves, F1 and a confusion matrix into. It implies `best_f1`.
        latency: Times the network on one image, as the result's `latency_ms`.
        overwrite: Lets the plots replace pictures that lack the mark of earlier plots.
        settings: Any setting of the Exp, such as `test_size=416`.
    """
    options = _options(EvalOptions, locals())
    with _as_guest(options.device):
        configured = _configured(Exp if exp is None else exp, settings, _keywords(evaluate), data)
        refuse_unused("eval", settings, configured, [_path("checkpoint", checkpoint)])
        return evaluating.evaluate(_path("checkpoint", checkpoint), configured, options).scores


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
    class_agnostic: bool = False,
    fp16: bool = False,
    int8: bool = False,
    opset: int | None = None,
    batch_size: int | None = None,
    legacy: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> ExportResult:
    """Writes a network as a file to deploy, once that file has agreed with PyTorch.

    Args:
        checkpoint: A checkpoint, or a release such as "yolox-s".
        output: The file. Its ending chooses the format: .onnx, .pt2, .pth or .safetensors.
        exp: The Exp, which only a custom network needs.
        data: A dataset, to name nameless classes, to compare the export on, and for `int8` to calibrate and score it.
        decode: Gives boxes as centre and size in pixels.
        with_nms: Gives finished detections.
        confidence, nms_iou, max_detections: With `with_nms`, its two thresholds and the rows for an image.
        class_agnostic: With `with_nms`, boxes of different classes suppress each other too.
        fp16: Stores the weights in float16.
        int8: Quantises the convolutions, calibrating on the training images of `data` unless they were trained so.
        opset: ONNX's opset, from 11, or from 13 for `int8`. By default 18.
        batch_size: Fixes the number of images that an ONNX file takes. By default it takes any.
        legacy: The checkpoint expects normalised RGB, as before August 2021.
        overwrite: Lets `output` replace another file than an earlier export, such as a run's checkpoint.
        settings: Any setting of the Exp. `test_size` is the input size.
    """
    options = _options(ExportOptions, locals())
    with _as_guest("cpu"):
        configured = _configured(Exp if exp is None else exp, settings, _keywords(export), data)
        refuse_unused("export", settings, configured, [_path("checkpoint", checkpoint)], int8=options.int8)
        return exporting.export(_path("checkpoint", checkpoint), _path("output", output), configured, options)


@contextmanager
def _as_guest(device: str | None) -> Iterator[None]:
    """Puts back what a workflow sets for the whole process, which the command line need not mind."""
    chosen = Precision.choose(device).device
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
    """Passes a signal on to the caller's own handler, once the loop has saved the run."""
    try:
        yield
    except Interrupted as stop:
        logger.warning(f"{stop} {how_to_continue}")
        signal.raise_signal(stop.signal_number)
        raise


def _keywords(function: Callable[..., object]) -> set[str]:
    return set(inspect.getfullargspec(function).kwonlyargs)


def _configured(
    exp: AnyExp,
    settings: Mapping[str, Any],
    keywords: set[str],
    data: str | Path | None = None,
    unlabeled: str | Path | None = None,
) -> Exp:
    """An Exp of our own, with the settings applied as overrides on the command line are."""
    exp = _own_exp(exp)
    named = {"data": data, "unlabeled": unlabeled}
    folders = {f"{name}_dir": _path(name, path) for name, path in named.items() if path is not None}
    if twice := folders.keys() & settings.keys():
        raise UserError(f"{twice.pop()}= and its short form name the same thing. Pass one of them.")
    known = [*setting_types(), *exp.own_settings()]
    for key, value in {**settings, **folders}.items():
        if key not in known:
            raise UserError(f"There is no keyword or setting {key!r}. {suggestion(key, [*keywords, *known])}")
        as_given = key not in setting_types() or isinstance(value, os.PathLike)
        exp.override(key, value if as_given else _plain(key, value))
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


def _options(kind: Callable[..., Options], given: Mapping[str, Any]) -> Options:
    """The options that the keywords in `given` stand for, checked by their declared types."""
    values: dict[str, Any] = {}
    for field in fields(kind):  # type: ignore[arg-type]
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
