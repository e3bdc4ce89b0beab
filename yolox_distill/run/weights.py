"""Giving a student the weights that it starts or resumes from, and for --int8 their rounding."""

import math
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from loguru import logger
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from yolox_distill.checkpoint.contents import CLASS_OUTPUTS, Checkpoint
from yolox_distill.checkpoint.weights import load_strictly
from yolox_distill.compat.loaders import OwnLoader
from yolox_distill.data.classes import labels_of
from yolox_distill.data.loading.batches import TrainBatches
from yolox_distill.data.loading.loader import BatchLoader, TrainLoader
from yolox_distill.data.loading.source import Size
from yolox_distill.exporting.targets import TARGETS
from yolox_distill.inputs.calibration import SCHEME_KEY, calibrated, calibration_images
from yolox_distill.models.filter_scale import normalise_filters
from yolox_distill.models.network import to_channels_last
from yolox_distill.models.pruning import images_needed, prune
from yolox_distill.progress import details
from yolox_distill.quantisation.scheme import Scheme
from yolox_distill.quantisation.simulation import simulate
from yolox_distill.run.int8 import another_network
from yolox_distill.run.planning import Run
from yolox_distill.run.resume import load_saved_student
from yolox_distill.run.start import StartWeights, share_loaded
from yolox_distill.text import listed
from yolox_distill.training.model import TrainingModel

# For the backbone, and for the rest. At one learning rate a smaller norm means faster change, and a pruned student has
# more to learn, in its neck and head most of all.
_FILTER_NORMS = {"trained": (5.0, 5.0), "pruned": (0.8, 0.5)}
_USUAL_IOU = 0.7  # of a positive anchor's box, which is the target of its class output


def load_weights(run: Run, model: TrainingModel, loader: BatchLoader) -> None:
    """Gives the student the weights that it resumes or starts from, the same on every rank."""
    if run.resumed:
        load_saved_student(model, run.resumed, legacy=run.options.legacy)
    elif run.start_weights:
        _load_start(run, run.start_weights, loader)
    run.world.gather(None)  # The others wait here, where a failure of rank 0 reaches them.
    for tensor in model.to(run.precision.device).state_dict().values():
        run.world.copy_from_main_(tensor)
    to_channels_last(model)


def start_fake_quantisation(run: Run) -> dict[str, Any]:
    """Makes the loaded student round as its int8 file will, and returns the record of that scheme.

    It calibrates the student first, unless the run resumes.
    """
    weights = run.start_weights.weights if run.start_weights else run.resumed  # None on other ranks of a new run
    record = run.resumed.contents["run"][SCHEME_KEY] if run.resumed else None
    if weights and not _is_same_network(run, weights):
        raise another_network(weights)
    if run.start_weights:
        images = calibration_images(run.config, run.data.tables[0], run.data.labelled, run.config.eval_size)
        record = calibrated(run.student, images, TARGETS[run.options.target or "cpu"]).as_record()
    shared: dict[str, Any] = run.world.gather(record)[0] or {}
    simulate(run.student, Scheme.of_record(shared))
    for layer in run.student.modules():
        if isinstance(layer, _BatchNorm):
            layer.eval()  # The ranges hold for these statistics.
    return shared


def _is_same_network(run: Run, weights: Checkpoint) -> bool:
    own, recorded = run.info.architecture, weights.info.architecture
    has_other_activation = own and recorded and own.act != recorded.act
    has_classes = weights.info.classes in (None, run.data.classes)
    return has_classes and share_loaded(run.student, weights.weights) == 1 and not has_other_activation


def _load_start(run: Run, given: StartWeights, loader: BatchLoader) -> None:
    """Loads or prunes the student's start, and prepares it for fine-tuning."""
    student, kind = run.student, given.start.kind
    weights = _pruned(run, given, loader) if kind == "pruned" else given.weights
    if run.plan.normalises_filters:
        _reset_class_outputs(student, len(run.data.classes))
    load_for_fine_tuning(student, weights, run.data.classes)
    if run.plan.normalises_filters:
        of_backbone, of_rest = _FILTER_NORMS[kind]
        normalise_filters(student, of_rest)
        if of_backbone != of_rest:
            normalise_filters(student.get_submodule("backbone.backbone"), of_backbone)


def _pruned(run: Run, start: StartWeights, loader: BatchLoader) -> Checkpoint:
    """Returns weights of the student's shape, still for the classes and the activation of the given ones."""
    given, own, device, began = start.architecture, run.info.architecture, run.precision.device, time.monotonic()
    assert given and own
    source, pruned = given.build(), replace(own, num_classes=given.num_classes, act=given.act).build()
    load_strictly(source, start.weights, "Start from a standard YOLOX.")
    size = run.config.crop_size or run.config.input_size
    images = _augmented_images(loader, size, images_needed(size))
    prune(source.to(device), pruned.to(device), images.to(device))
    details.info(f"Pruned the network out of {given}, on {len(images)} images, in {time.monotonic() - began:.0f} s")
    return replace(start.weights, weights=pruned.state_dict())


def _augmented_images(loader: BatchLoader, size: Size, count: int) -> Tensor:
    """Returns `count` training images in uint8. Ours depend on neither the seed nor the ranks."""
    if isinstance(loader, TrainLoader):
        return TrainBatches(loader.batches.augmenter, count, 0, (size,), mosaic_steps=1)[0][0].images
    assert isinstance(loader, OwnLoader)
    return loader.some_images(size, count)


@torch.no_grad()
def _reset_class_outputs(student: nn.Module, count: int) -> None:
    """Makes all classes equally likely on an object. Random outputs would send large, false gradients back at first."""
    for name, parameter in student.named_parameters():
        if name.startswith(CLASS_OUTPUTS) and re.fullmatch(r"\d+\.(weight|bias)", name.removeprefix(CLASS_OUTPUTS)):
            parameter.fill_(-math.log(count / _USUAL_IOU - 1) if name.endswith("bias") else 0.0)


def load_for_fine_tuning(network: nn.Module, checkpoint: Checkpoint, classes: Sequence[str]) -> None:
    """Loads the tensors that fit, class outputs by name where the file has names, and logs the rest."""
    expected = network.state_dict()
    saved = checkpoint.weights | _class_outputs_by_name(expected, checkpoint, classes)
    fitting = {name: saved[name] for name in expected if name in saved and saved[name].shape == expected[name].shape}
    network.load_state_dict(fitting, strict=False)
    details.info(f"Loaded {len(fitting)} of {len(expected)} tensors from {checkpoint.path}")
    for reason, names in (
        ("their shapes differ", [name for name in expected if name in saved and name not in fitting]),
        ("the file lacks them", [name for name in expected if name not in saved]),
        ("the network lacks them", [name for name in saved if name not in expected]),
    ):
        if names:
            is_usual = all(name.startswith(CLASS_OUTPUTS) for name in names)  # for weights of other classes
            (details if is_usual else logger).info(f"Not loaded, because {reason}: {listed(names, 8)}")


def _class_outputs_by_name(
    expected: dict[str, Tensor], checkpoint: Checkpoint, classes: Sequence[str]
) -> dict[str, Tensor]:
    """Returns the student's class outputs, with the saved rows of the classes that the checkpoint knows too."""
    if not checkpoint.info.classes or checkpoint.info.classes == tuple(classes):
        return {}
    shared = {
        label: row
        for row, label in enumerate(labels_of([name or None for name in checkpoint.info.classes], classes))
        if label >= 0
    }
    outputs = {}
    for name, saved in checkpoint.weights.items():
        if name.startswith(CLASS_OUTPUTS) and name in expected and saved.shape[1:] == expected[name].shape[1:]:
            outputs[name] = expected[name].clone()
            outputs[name][list(shared)] = saved[list(shared.values())].to(outputs[name])
    fresh = [name for label, name in enumerate(classes) if label not in shared]
    details.info(f"Class outputs are matched by name. Not loaded, being new: {', '.join(fresh) or 'none'}")
    return outputs
