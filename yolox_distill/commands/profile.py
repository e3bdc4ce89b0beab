"""Measuring what networks cost, and finding the largest ones that fit a latency budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from torch import nn

from yolox_distill.config.options import ProfileOptions
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError
from yolox_distill.exp.base import shape_settings
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting.costs import Costs, check_timing, file_costs, network_costs
from yolox_distill.exporting.targets import TARGETS, Target
from yolox_distill.exporting.verifying import drawn_images
from yolox_distill.inference.exported import ExportedModel
from yolox_distill.inference.opening import is_exported, unknown_size
from yolox_distill.inputs.networks import (
    architecture_of,
    build_network,
    configured_model,
    overridden_size,
    refuse_ignored_shape,
)
from yolox_distill.precision import Precision
from yolox_distill.release_names import named_release
from yolox_distill.structures import LARGEST_STRIDE
from yolox_distill.text import table

_SHARES_OF_WIDTH = (0.5, 0.75, 1.0)  # No wider, since only such students can be pruned out of the model's start.
_FEWEST_ROWS, _MOST_ROWS = 2, 40  # of cells at the largest stride


@dataclass(frozen=True)
class Subject:
    """One thing to profile: an Exp's untrained network, or with `file` a checkpoint or an exported file."""

    name: str
    config: RunConfig
    file: Path | None = None


@dataclass(frozen=True)
class Entry:
    name: str
    costs: Costs
    settings: Mapping[str, Any] = field(default_factory=dict)  # the overrides that make it a student of `compare`


@dataclass(frozen=True)
class Profile:
    entries: Sequence[Entry]
    budget_ms: float | None

    def report(self) -> str:
        costs = [entry.costs for entry in self.entries]
        header = ["model", "input", "parameters", "GFLOPs", "file", "latency"]
        rows = [
            [
                entry.name,
                "{}x{}".format(*one.input_size),
                f"{one.parameters / 1e6:.2f} M",
                f"{one.gflops:.2f}",
                f"{one.file_bytes / 1e6:.1f} MB",
                f"{one.latency_ms:.1f} ms",
            ]
            for entry, one in zip(self.entries, costs, strict=True)
        ]
        note = f"Latency is for one image, without NMS, in {costs[0].runtime}."
        if costs[0].estimated_cycles is not None:
            header[-1:] = ["estimate", "cycles", "CPU operators"]
            rows = [
                [*row, f"{one.estimated_cycles:,}", str(one.cpu_operators)]
                for row, one in zip(rows, costs, strict=True)
            ]
            note = (
                f"Nothing was timed: this is {costs[0].runtime}.\n"
                "It is for one image, without NMS and without the operators that are left to the CPU."
            )
        elif len({one.runtime for one in costs}) > 1:
            header, rows = [*header, "runtime"], [[*row, one.runtime] for row, one in zip(rows, costs, strict=True)]
            note = "Latency is for one image, without NMS."
        title = f"The largest input of each width within {self.budget_ms:g} ms\n" if self.budget_ms else ""
        return f"{title}{table(header, rows)}\n{note}"

    def as_json(self) -> dict[str, Any]:
        models = [{"name": one.name, **asdict(one.costs), "settings": dict(one.settings)} for one in self.entries]
        return {"budget_ms": self.budget_ms, "models": models}


def profile(subjects: Sequence[Subject], options: ProfileOptions) -> Profile:
    """Returns each subject's costs; or with a budget, those of its narrower forms at the largest size that fits."""
    device = Precision.choose(options.device).device
    # Every file is opened before the first is timed, so that a fault shows at once.
    for one in subjects:
        check_timing(_target(one, options), device, options.threads)
        if one.file and not options.budget:
            _check_file(one.file, one.config, _target(one, options))
    measure = partial(_costs, options=options, device=device)
    if not options.budget:
        entries = [
            Entry(one.name, costs := measure(one), {} if one.file else _student_settings(one, costs.input_size))
            for one in subjects
        ]
        return Profile(entries, None)
    if any(one.config.is_overridden("test_size") for one in subjects):
        raise UserError(
            "--budget chooses the size, so leave --tsize out. For inputs of another shape, add input_size H,W."
        )
    families = [Subject(one.name, _config_like(one.file, one.config)) if one.file else one for one in subjects]
    found = [_fitting(one, share, options.budget, measure) for one in families for share in _SHARES_OF_WIDTH]
    if not any(found):
        raise UserError(f"Nothing runs in {options.budget:g} ms here. Raise --budget, or --threads.")
    return Profile([entry for entry in found if entry], options.budget)


def _target(subject: Subject, options: ProfileOptions) -> Target:
    """Returns the target that was asked for, else that of a TFLite file's ending, else the CPU."""
    is_tflite = subject.file and subject.file.suffix.lower() == TARGETS["tflite"].suffix
    return TARGETS[options.target or ("tflite" if is_tflite else "cpu")]


def _check_file(path: Path, config: RunConfig, target: Target) -> None:
    model = configured_model(path, config)
    if not model.given_size:
        raise unknown_size(path)
    if isinstance(model.network, ExportedModel):
        remedy = f"Pass its checkpoint, or export that with --target {target.name}."
        if path.suffix.lower() != target.suffix:
            raise UserError(f"The target {target.name} runs {target.suffix} files, and not {path}. {remedy}")
        if target.int8 == "always" and model.network.info.precision != "int8":
            raise UserError(f"The target {target.name} runs only int8, and {path} is in float. {remedy}")


def _costs(subject: Subject, options: ProfileOptions, device: torch.device) -> Costs:
    config, file, target = subject.config, subject.file, _target(subject, options)
    if file and is_exported(file):
        return file_costs(file, overridden_size(config), device, options.threads, target)
    model = file and configured_model(file, config)
    network, size = (model.network, model.size) if model else _untrained(config)
    logger.info(f"Exporting and profiling {subject.name} at {size[0]}x{size[1]} px")
    return network_costs(network, size, device, options.threads, target)


def _untrained(config: RunConfig) -> tuple[nn.Module, Size]:
    """Returns the Exp's network in eval mode, and its size. Unless the Exp gives its classes, it has COCO's 80."""
    count = config.num_classes or len(config.class_names or COCO_CLASSES)
    if config.class_names and len(config.class_names) != count:
        raise UserError(f"num_classes is {count}, and class_names has {len(config.class_names)}. Drop one.")
    config = config.replaced(num_classes=count)
    network, size = build_network(config).train(), overridden_size(config) or config.eval_size
    refuse_ignored_shape(config, network)
    # With BatchNorm's initial statistics, values would fade into denormal numbers, on which a CPU is slow.
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        network(drawn_images(size))
    return network.eval(), size


def _config_like(path: Path, config: RunConfig) -> RunConfig:
    """Returns a configuration that builds the standard network of a checkpoint."""
    model = None if is_exported(path) else configured_model(path, config)
    architecture = model and architecture_of(model, config)
    if not (model and architecture and architecture.backbone == "cspdarknet"):
        raise UserError(f"--budget tries other widths and sizes, which {path} does not allow. Name an Exp instead.")
    # The budget chooses the size, of which only the shape is kept.
    own = {"num_classes": architecture.num_classes, "input_size": model.given_size or config.input_size}
    return config.with_overrides(shape_settings(architecture) | own)


def _student_settings(subject: Subject, size: Size) -> dict[str, Any]:
    config = subject.config
    settings = shape_settings(config) | {"input_size": size}
    start = config.pretrained or named_release(subject.name)
    return settings | ({"pretrained": str(start)} if start else {})


def _fitting(family: Subject, share: float, budget: float, measure: Callable[[Subject], Costs]) -> Entry | None:
    (height, width), settings = family.config.input_size, _student_settings(family, family.config.input_size)
    settings["width"] *= share
    name = f"{family.name} at width {settings['width']:g}"

    @cache
    def at(rows: int) -> Entry:
        own = settings | {"input_size": (LARGEST_STRIDE * rows, LARGEST_STRIDE * max(round(rows * width / height), 1))}
        return Entry(name, measure(Subject(name, family.config.with_overrides(own))), own)

    rows = largest_within(budget, lambda rows: at(rows).costs.latency_ms, height // LARGEST_STRIDE)
    if rows is None:
        logger.warning(f"{name} takes over {budget:g} ms even at {LARGEST_STRIDE * _FEWEST_ROWS} px, and is left out")
    return at(rows) if rows else None


def largest_within(budget: float, latency: Callable[[int], float], guess: int) -> int | None:
    """Returns the most rows whose latency fits. Each try costs an export, so it aims by latency ∝ rows²."""
    fits, too_slow = _FEWEST_ROWS - 1, _MOST_ROWS + 1
    while too_slow - fits > 1:
        rows = min(max(guess, fits + 1), too_slow - 1)
        taken = latency(rows)
        fits, too_slow = (rows, too_slow) if taken <= budget else (fits, rows)
        guess = int(rows * math.sqrt(budget / taken))
    return fits if fits >= _FEWEST_ROWS else None
