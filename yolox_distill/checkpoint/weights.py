"""From a checkpoint's tensors to a network."""

from collections.abc import Sequence
from itertools import count

from loguru import logger
from torch import nn

from yolox_distill.checkpoint.contents import CLASS_OUTPUTS, Checkpoint
from yolox_distill.checkpoint.legacy import can_be_legacy, normalise_input
from yolox_distill.data.classes import match_names
from yolox_distill.errors import UserError
from yolox_distill.models.network import Architecture
from yolox_distill.text import listed

_STEM = "backbone.backbone.stem.conv.conv.weight"


def read_architecture(checkpoint: Checkpoint, exp_flag: str) -> Architecture:
    """The architecture as recorded, or else as the tensors' shapes imply it, with YOLOX's default activation."""
    if checkpoint.info.architecture:
        return checkpoint.info.architecture
    weights, num_classes = checkpoint.weights, checkpoint.class_count
    if checkpoint.is_ours or _STEM not in weights or num_classes is None:
        raise UserError(
            f"{checkpoint.path} is not a standard YOLOX (its first tensor is {next(iter(weights))}). "
            f"If it is a custom network, name the Exp file that builds it with {exp_flag}."
        )
    bottlenecks = next(n for n in count() if f"backbone.backbone.dark2.1.m.{n}.conv1.conv.weight" not in weights)
    depthwise = "backbone.backbone.dark2.0.dconv.conv.weight" in weights
    return Architecture(round(bottlenecks / 3, 2), len(weights[_STEM]) / 64, depthwise, num_classes)


def load_strictly(network: nn.Module, checkpoint: Checkpoint, remedy: str) -> None:
    """Loads every tensor, or none."""
    expected, saved = network.state_dict(), checkpoint.weights
    # Converters often drop BatchNorm's step counters, which no output depends on.
    counters = {name: tensor for name, tensor in expected.items() if name.endswith(".num_batches_tracked")}
    saved = counters | saved
    faults = {
        "missing from the file": [name for name in expected if name not in saved],
        "not in the network": [name for name in saved if name not in expected],
        "of another shape": [
            f"{name} is {list(saved[name].shape)} in the file, {list(tensor.shape)} in the network"
            for name, tensor in expected.items()
            if name in saved and saved[name].shape != tensor.shape
        ],
    }
    found = [f"{len(names)} {fault} (first: {names[0]})" for fault, names in faults.items() if names]
    if found:
        raise UserError(f"The tensors of {checkpoint.path} do not fit: {'; '.join(found)}. {remedy}")
    network.load_state_dict(saved)


def load_for_inference(network: nn.Module, checkpoint: Checkpoint, remedy: str, *, legacy: bool) -> nn.Module:
    load_strictly(network, checkpoint, remedy)
    if legacy and can_be_legacy(checkpoint):
        normalise_input(network)
    return network.eval()


def load_for_fine_tuning(network: nn.Module, checkpoint: Checkpoint, classes: Sequence[str]) -> None:
    """Loads the tensors that fit, class outputs by name where the file has names, and logs the rest."""
    expected, saved = network.state_dict(), dict(checkpoint.weights)
    saved_classes = checkpoint.info.classes
    if saved_classes and saved_classes != tuple(classes):
        shared = {label: row for label, row in enumerate(match_names(classes, saved_classes)) if row >= 0}
        for name in [name for name in saved if name.startswith(CLASS_OUTPUTS) and name in expected]:
            if saved[name].shape[1:] == expected[name].shape[1:]:
                rows = expected[name].clone()
                rows[list(shared)] = saved[name][list(shared.values())].to(rows)
                saved[name] = rows
        fresh = [name for label, name in enumerate(classes) if label not in shared]
        logger.info(f"Class outputs are matched by name. Not loaded, being new: {', '.join(fresh) or 'none'}")

    fitting = {name: saved[name] for name in expected if name in saved and saved[name].shape == expected[name].shape}
    parameters = dict(network.named_parameters())
    loaded = sum(parameter.numel() for name, parameter in parameters.items() if name in fitting)
    share = loaded / sum(parameter.numel() for parameter in parameters.values())
    if share < 0.5:
        size = ""
        if checkpoint.info.architecture or (_STEM in saved and not checkpoint.is_ours):
            size = f" ({read_architecture(checkpoint, '-f')})"
        raise UserError(
            f"Only {share:.0%} of the student's weights are in {checkpoint.path}{size}. Give the Exp the same "
            "depth, width and depthwise, or pass the file as --teacher instead of -c."
        )
    network.load_state_dict(fitting, strict=False)
    logger.info(f"Starting from {checkpoint.path}: loaded {len(fitting)} of {len(expected)} tensors")
    for reason, names in (
        ("their shapes differ", [name for name in expected if name in saved and name not in fitting]),
        ("the file lacks them", [name for name in expected if name not in saved]),
        ("the student lacks them", [name for name in saved if name not in expected]),
    ):
        if names:
            logger.warning(f"Not loaded, because {reason}: {listed(names, 8)}")
