"""Giving a student the trained weights that it starts from."""

import math
import re
import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from loguru import logger
from torch import Tensor, nn

from yolox_distill.assembly.data import calibration_images
from yolox_distill.assembly.resolve import Plan
from yolox_distill.checkpoint.contents import CLASS_OUTPUTS, Checkpoint
from yolox_distill.checkpoint.weights import load_strictly
from yolox_distill.data.classes import labels_of
from yolox_distill.models.filter_scale import normalise_filters
from yolox_distill.models.pruning import images_needed, prune
from yolox_distill.text import listed

# For the backbone, and for the rest. At one learning rate a smaller norm means faster change, and a pruned student has
# more to learn, in its neck and head most of all.
_FILTER_NORMS = {"trained": (5.0, 5.0), "pruned": (0.8, 0.5)}
_USUAL_IOU = 0.7  # of a positive anchor's box, which is the target of its class output


def load_start(plan: Plan) -> None:
    """Loads or prunes the student's start, and prepares it for fine-tuning."""
    student, start, weights = plan.model.student, plan.start, plan.start.weights
    assert weights
    if start.kind == "pruned":
        weights = _pruned(plan, weights)
    if plan.normalises_filters:
        _reset_class_outputs(student, len(plan.data.classes))
    load_for_fine_tuning(student, weights, plan.data.classes)
    if plan.normalises_filters:
        of_backbone, of_rest = _FILTER_NORMS[start.kind]
        normalise_filters(student, of_rest)
        if of_backbone != of_rest:
            normalise_filters(student.get_submodule("backbone.backbone"), of_backbone)


def _pruned(plan: Plan, weights: Checkpoint) -> Checkpoint:
    """Returns weights of the student's shape, still with the classes of the given ones."""
    given, own, device, began = plan.start.architecture, plan.info.architecture, plan.precision.device, time.monotonic()
    assert given and own
    source, pruned = given.build(), replace(own, num_classes=given.num_classes).build()
    load_strictly(source, weights, "Start from a standard YOLOX.")
    images = calibration_images(plan.loader, plan.exp.input_size, images_needed(plan.exp.input_size))
    prune(source.to(device), pruned.to(device), images.to(device))
    logger.info(f"Pruned the student out of {given}, on {len(images)} images, in {time.monotonic() - began:.0f} s")
    return replace(weights, weights=pruned.state_dict())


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
    logger.info(f"Loaded {len(fitting)} of {len(expected)} tensors from {checkpoint.path}")
    for reason, names in (
        ("their shapes differ", [name for name in expected if name in saved and name not in fitting]),
        ("the file lacks them", [name for name in expected if name not in saved]),
        ("the student lacks them", [name for name in saved if name not in expected]),
    ):
        if names:
            logger.info(f"Not loaded, because {reason}: {listed(names, 8)}")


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
    logger.info(f"Class outputs are matched by name. Not loaded, being new: {', '.join(fresh) or 'none'}")
    return outputs
