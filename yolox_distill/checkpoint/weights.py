"""Reading the architecture from a checkpoint's tensors, and loading them into a network."""

from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from loguru import logger
from torch import Tensor, nn

from yolox_distill.checkpoint.contents import Checkpoint, uncompiled
from yolox_distill.checkpoint.releases import ARCHITECTURES
from yolox_distill.errors import UserError
from yolox_distill.models.network import Architecture
from yolox_distill.release_names import RELEASES

# ImageNet's statistics in RGB order, for pixels from 0 to 255.
_MEAN = 255 * torch.tensor([0.485, 0.456, 0.406])
_DEVIATION = 255 * torch.tensor([0.229, 0.224, 0.225])
_STEM = "backbone.backbone.stem.conv."
_STEM_WEIGHT = f"{_STEM}conv.weight"
_DARKNET_STEM = "backbone.backbone.stem.0."
_DARKNET53_MARK = "backbone.backbone.dark4.8.layer2.conv.weight"  # Darknet21 has fewer blocks
_BATCH_NORM_EPS = 1e-3


def can_be_legacy(checkpoint: Checkpoint) -> bool:
    """Returns whether --legacy applies to this file. It never does to ours, so one run can mix both kinds."""
    if checkpoint.is_ours:
        logger.info(f"--legacy does not apply to {checkpoint.path}, which this trainer saved")
    return not checkpoint.is_ours


def normalise_input(network: nn.Module) -> None:
    """Makes a frozen --legacy network take BGR pixels from 0 to 255, by normalising them in a hook."""
    entry = getattr(network, "backbone", network)  # a teacher's backbone is also called alone
    device = next(network.parameters()).device
    entry.register_buffer("legacy_statistics", torch.stack([_MEAN, _DEVIATION]).to(device), persistent=False)
    entry.register_forward_pre_hook(_normalised)


def for_plain_input(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a --legacy checkpoint with its input normalisation folded into the stem, as an ordinary YOLOX's.

    Only the stem's outermost outputs change: its zero padding stood for the mean colour, and now stands for black.
    """
    stem = _STEM if _STEM_WEIGHT in checkpoint.weights else _DARKNET_STEM
    names = [f"{stem}{name}" for name in ("conv.weight", "bn.running_mean", "bn.running_var")]
    if not all(name in checkpoint.weights for name in names):
        raise UserError(f"--legacy needs YOLOX's standard stem to fine-tune from, and {checkpoint.path} has another.")
    weight, mean, variance = (checkpoint.weights[name] for name in names)
    by_colour = weight.unflatten(1, (-1, 3)) / _DEVIATION[:, None, None]
    offset = (by_colour * _MEAN[:, None, None]).flatten(1).sum(1)
    # BatchNorm takes the common scale. Weights 58 times smaller would learn 3,400 times too fast.
    scale = _DEVIATION.mean()
    folded = (
        by_colour.flip(2).flatten(1, 2) * scale,
        (mean + offset) * scale,
        (variance + _BATCH_NORM_EPS) * scale**2 - _BATCH_NORM_EPS,
    )
    return replace(checkpoint, weights=checkpoint.weights | dict(zip(names, folded, strict=True)))


def _normalised(entry: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
    mean, deviation = entry.legacy_statistics[..., None, None]
    return ((inputs[0].flip(1) - mean) / deviation,)


def read_architecture(checkpoint: Checkpoint, exp_flag: str) -> Architecture:
    """Returns the architecture as recorded, or else as the shapes imply it, with YOLOX's default activation."""
    if checkpoint.info.architecture:
        return checkpoint.info.architecture
    weights, num_classes = checkpoint.weights, checkpoint.class_count
    if _DARKNET53_MARK in weights and num_classes and not checkpoint.is_ours:
        return Architecture.darknet53(num_classes)
    if any(name.startswith("bbox_head.") for name in weights) and not checkpoint.is_ours:
        raise UserError(
            f"{checkpoint.path} is an MMYOLO or MMDetection checkpoint of another detector than YOLOX. "
            "Of their networks, only YOLOX can be loaded."
        )
    if checkpoint.is_ours or _STEM_WEIGHT not in weights or num_classes is None:
        raise UserError(
            f"{checkpoint.path} is not a standard YOLOX (its first tensor is {next(iter(weights))}). "
            f"If it is a custom network, name the Exp file that builds it with {exp_flag}."
        )
    bottlenecks = next(n for n in count() if f"backbone.backbone.dark2.1.m.{n}.conv1.conv.weight" not in weights)
    depthwise = "backbone.backbone.dark2.0.dconv.conv.weight" in weights
    return Architecture(round(bottlenecks / 3, 2), len(weights[_STEM_WEIGHT]) / 64, depthwise, num_classes)


def release_size(checkpoint: Checkpoint) -> tuple[int, int] | None:
    """Returns the input size of a file that has the name, the network and the class count of one of Megvii's."""
    release = next((name for name in ARCHITECTURES if checkpoint.path.name == f"{name.replace('-', '_')}.pth"), None)
    with suppress(UserError):
        if release and not checkpoint.is_ours and read_architecture(checkpoint, "-f") == ARCHITECTURES[release]:
            return RELEASES[release], RELEASES[release]
    return None


def load_strictly(network: nn.Module, checkpoint: Checkpoint, remedy: str) -> None:
    """Loads the checkpoint into the network, or loads nothing and names the tensors that do not fit."""
    expected = network.state_dict()
    # Either side may have compiled parts.
    own_names = {uncompiled(name): name for name in expected}
    saved = {own_names.get(uncompiled(name), name): tensor for name, tensor in checkpoint.weights.items()}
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
