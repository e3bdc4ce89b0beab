"""The commands as functions. Keywords have the names of the flags, and any further keyword is an Exp setting."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from loguru import logger

from yolox_distill.errors import Interrupted, UserError
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp import Exp
from yolox_distill.exp.settings import Count
from yolox_distill.keywords import AnyExp, as_path, checked, configured_exp, device_name, keywords_of, train_options
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.workflows import compare as comparing
from yolox_distill.workflows import export as exporting
from yolox_distill.workflows import train as training
from yolox_distill.workflows.comparison import Comparison
from yolox_distill.workflows.evaluate import prepare_evaluation
from yolox_distill.workflows.export import ExportResult
from yolox_distill.workflows.export_options import ExportOptions
from yolox_distill.workflows.options import OneOrMore
from yolox_distill.workflows.teacher_sources import has_teacher
from yolox_distill.workflows.train import TrainResult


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
