"""Measuring what networks cost, and finding the largest ones that fit a budget."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from torch import nn

from yolox_distill.config.options import ProfileOptions
from yolox_distill.data.box_sizes import Aspect, aspect, too_small_warning
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.data.loading.source import Size
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.exp.base import shape_settings
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting.budget import Budget
from yolox_distill.exporting.costs import file_parameters_and_gflops, network_gflops, parameter_count
from yolox_distill.exporting.latency import (
    BUSY,
    Latency,
    blank_frame,
    can_be_timed,
    check_timing,
    latencies,
    open_in_runtime,
)
from yolox_distill.exporting.sizing import SHARE_OF_LATENCY, TrialFiles, search
from yolox_distill.exporting.targets import TARGETS, Target
from yolox_distill.inference.exported import ExportedModel
from yolox_distill.inference.opening import is_exported, unknown_size
from yolox_distill.inputs.datasets import DATA_SETTINGS, open_data
from yolox_distill.inputs.networks import (
    architecture_of,
    build_network,
    configured_model,
    overridden_size,
    refuse_ignored_shape,
)
from yolox_distill.precision import Precision
from yolox_distill.progress import task, track
from yolox_distill.release_names import named_release
from yolox_distill.text import table

_SHARES_OF_WIDTH = (0.5, 0.75, 1.0)  # No wider, since only such students can be pruned out of the model's start.
_READING_SETTINGS = sorted({*DATA_SETTINGS, "class_names"} - {"use_sample_data"})


@dataclass(frozen=True)
class Subject:
    """One thing to profile: an Exp's untrained network, or with `file` a checkpoint or an exported file."""

    name: str
    config: RunConfig
    file: Path | None = None
    data: Annotations | None = None  # the images that it is to learn from
    frames: Aspect | None = None  # their shapes, unless an override gives the input's


@dataclass(frozen=True)
class Entry:
    """What one network costs at one size. For a target that cannot be timed here, it has no file and no latency."""

    name: str
    input_size: Size
    parameters: int
    gflops: float  # two for each multiply-add
    settings: Mapping[str, Any] = field(default_factory=dict)  # the overrides that make it a student of `compare`
    file_bytes: int | None = None
    latency: Latency | None = None

    def as_json(self) -> dict[str, Any]:
        own = asdict(self)
        latency = own.pop("latency") or dict.fromkeys(one.name for one in fields(Latency))
        return own | {"latency_ms": latency.pop("ms")} | {key: latency[key] for key in latency if key != "busy"}


@dataclass(frozen=True)
class Profile:
    """What `profile` reports."""

    entries: Sequence[Entry]
    budget: Budget | None
    image_size: Size  # of the decoded image that was timed
    busy: bool

    def report(self) -> str:
        columns = {
            "model": [one.name for one in self.entries],
            "input": ["{}x{}".format(*one.input_size) for one in self.entries],
            "parameters": [f"{one.parameters / 1e6:.2f} M" for one in self.entries],
            "GFLOPs": [f"{one.gflops:.2f}" for one in self.entries],
        }
        note = "Nothing was timed, since that takes the device."
        if times := [one.latency for one in self.entries if one.latency]:
            columns["file"] = [f"{(one.file_bytes or 0) / 1e6:.1f} MB" for one in self.entries]
            is_estimate = times[0].estimated_cycles is not None
            columns["estimate" if is_estimate else "latency"] = [f"{one.ms:.1f} ms" for one in times]
            note = "Latency runs from a decoded image of {}x{} px to its final boxes".format(*self.image_size)
            if is_estimate:
                columns["cycles"] = [f"{one.estimated_cycles:,}" for one in times]
                columns["CPU operators"] = [str(one.cpu_operators) for one in times]
                note = f"Nothing was timed: this is {times[0].runtime}.\n"
                note += "It is for one image, without resizing, NMS and the operators that are left to the CPU"
            elif len({one.runtime for one in times}) > 1:
                columns["runtime"] = [one.runtime for one in times]
            else:
                note += f", in {times[0].runtime}"
            note += "."
        title = []
        if self.budget:
            reserve = f", of which {1 - SHARE_OF_LATENCY:.0%} is kept in reserve" if self.budget.ms else ""
            title = [f"The largest input of each width within {self.budget}{reserve}"]
        rows = list(zip(*columns.values(), strict=True))
        return "\n".join([*title, table(list(columns), rows), note, *[BUSY] * self.busy])

    def as_json(self) -> dict[str, Any]:
        return {
            "budget": self.budget and str(self.budget),
            "budget_ms": self.budget and self.budget.ms,
            "image_size": self.image_size,
            "busy": self.busy,
            "models": [one.as_json() for one in self.entries],
        }


def profile(subjects: Sequence[Subject], options: ProfileOptions) -> Profile:
    """Returns each subject's costs; or with a budget, those of its narrower forms at the largest size that fits."""
    budget = Budget.parse(options.budget) if options.budget else None
    device, target = Precision.choose(options.device).device, TARGETS[options.target or "cpu"]
    if budget and any(one.config.is_overridden("test_size") for one in subjects):
        raise UserError(
            "--budget chooses the size, so leave --tsize out. For inputs of another shape, add input_size H,W."
        )
    # Every file is opened before the first is timed, so that a fault shows at once.
    for one in subjects:
        if can_be_timed(target) or not budget or budget.ms:
            check_timing(_target(one, options), device, options.threads)
        if one.file and not budget:
            _check_file(one.file, one.config, _target(one, options))
    subjects = _with_data(subjects)
    with tempfile.TemporaryDirectory() as folder:
        bench = _Bench(target, options.threads, device, Path(folder))
        if budget:
            families = [
                replace(one, config=_config_like(one.file, one.config)) if one.file else one for one in subjects
            ]
            students = [(family, share) for family in families for share in _SHARES_OF_WIDTH]
            for family, share in track(students, "Fitting each width to the budget"):
                bench.add_fitting(family, share, budget)
        else:
            for one in track(subjects, "Exporting"):
                bench.add(one)
        if not bench.entries:
            remedy = "Raise --budget, or --threads." if budget and budget.ms else "Raise --budget."
            raise UserError(f"Nothing keeps to {budget} here. {remedy}{f' {BUSY}' * bench.busy}")
        if bench.left_out:
            logger.warning(f"Left out, since they exceed {budget} at their smallest size: {', '.join(bench.left_out)}")
        frames = _aspect(subjects[0])
        entries = bench.timed(frames)
    largest = max((one.input_size for one in entries), key=max)
    if subjects[0].data and (warning := too_small_warning(subjects[0].data, largest)):
        logger.warning(warning)
    return Profile(entries, budget, frames.typical, bench.busy)


class _Bench:
    """Gathers entries with their files, which lie in `folder`, and then times all of them in turns."""

    def __init__(self, target: Target, threads: int, device: torch.device, folder: Path) -> None:
        self._target, self._threads, self._device, self._folder = target, threads, device, folder
        self._models = list[ExportedModel]()
        self.entries, self.left_out, self.busy = list[Entry](), list[str](), False

    def add(self, subject: Subject) -> None:
        """Adds the subject at its own size."""
        name, config, file = subject.name, subject.config, subject.file
        if file and is_exported(file):
            opened = open_in_runtime(file, self._target, self._threads, self._device, overridden_size(config))
            self._models.append(opened)
            self.entries.append(Entry(name, opened.info.size, *file_parameters_and_gflops(file, opened.info.size)))
        elif file:
            model = configured_model(file, config)
            self._add_network(name, TrialFiles(model.network, self._target, self._folder), model.size, {})
        else:
            files = TrialFiles(_untrained(subject), self._target, self._folder)
            size = overridden_size(config) or config.eval_size
            self._add_network(name, files, size, _student_settings(subject, size))

    def add_fitting(self, family: Subject, share: float, budget: Budget) -> None:
        """Adds the subject's network, at this share of its width, at the largest size within the budget."""
        settings = _student_settings(family, family.config.input_size)
        settings["width"] *= share
        name = f"{family.name} at width {settings['width']:g}"
        network = _untrained(replace(family, config=family.config.with_overrides(settings)))
        files, frames = TrialFiles(network, self._target, self._folder), _aspect(family)
        size, busy = search(files, frames, budget, self._threads, self._device)
        self.busy |= busy
        if size:
            self._add_network(name, files, size, _student_settings(family, size) | {"width": settings["width"]})
        else:
            self.left_out.append("{} at {}x{} px".format(name, *frames.sizes[0]))

    def timed(self, frames: Aspect) -> list[Entry]:
        if not self._models:
            return self.entries
        with task("Timing"):
            found = latencies(self._models, blank_frame(frames.typical), self._target, self._threads, frames.objects)
        self.busy |= found[0].busy
        return [
            replace(entry, file_bytes=model.path.stat().st_size, latency=latency)
            for entry, model, latency in zip(self.entries, self._models, found, strict=True)
        ]

    def _add_network(self, name: str, files: TrialFiles, size: Size, settings: Mapping[str, Any]) -> None:
        network = files.network
        self.entries.append(Entry(name, size, parameter_count(network), network_gflops(network, size), settings))
        if can_be_timed(self._target):
            self._models.append(files.opened(size, self._threads, self._device))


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


def _with_data(subjects: Sequence[Subject]) -> list[Subject]:
    """Returns the subjects with the training images that each one's configuration names. A dataset is read once."""
    tables, found = dict[str, Annotations | None](), []
    for one in subjects:
        config = one.config
        own_reader = config.exp_class if config.has_own("get_data") else None
        key = repr([own_reader, *(getattr(config, name) for name in _READING_SETTINGS)])
        if key not in tables:
            tables[key] = _training_images(one) if config.data_dir or own_reader else None
        data = tables[key]
        frames = aspect(data) if data and not config.is_overridden("input_size") else None
        found.append(replace(one, data=data, frames=frames))
    return found


def _training_images(subject: Subject) -> Annotations | None:
    try:
        return next(iter(open_data(subject.config, training=True)[0].tables().values()))
    except UserError as error:
        if subject.config.is_overridden("data_dir"):
            raise
        # An Exp is often profiled on the device, where its dataset is not.
        logger.warning(f"{subject.name} is profiled without its data's classes and shape: {error}")
        return None


def _aspect(subject: Subject) -> Aspect:
    """Returns the shape of the data's images, or without data that of the input."""
    return subject.frames or Aspect.like(subject.config.input_size)


def _untrained(subject: Subject) -> nn.Module:
    """Returns the Exp's network, with the data's classes, or else the Exp's, or else COCO's 80."""
    config = subject.config
    count = config.num_classes or len(config.class_names or COCO_CLASSES)
    if config.class_names and len(config.class_names) != count:
        raise UserError(f"num_classes is {count}, and class_names has {len(config.class_names)}. Drop one.")
    if subject.data and not subject.file and config.num_classes not in (None, len(subject.data.classes)):
        raise UserError(f"num_classes is {count}, and the data has {len(subject.data.classes)} classes. Leave it out.")
    config = config.replaced(num_classes=len(subject.data.classes) if subject.data else count)
    network = build_network(config)
    refuse_ignored_shape(config, network)
    return network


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
    if config.crop_size:  # Crops must fit into the input.
        settings["crop_size"] = min(config.crop_size[0], size[0]), min(config.crop_size[1], size[1])
    start = config.pretrained or named_release(subject.name)
    return settings | ({"pretrained": str(start)} if start else {})
