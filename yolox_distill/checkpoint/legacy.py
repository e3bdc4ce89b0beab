"""Weights from before August 2021: their input was padded as ours is, then made RGB and normalised."""

from dataclasses import replace
from typing import Any

import torch
from loguru import logger
from torch import Tensor, nn

from yolox_distill.checkpoint.contents import Checkpoint
from yolox_distill.errors import UserError

# ImageNet's statistics in RGB order, for pixels from 0 to 255.
_MEAN = 255 * torch.tensor([0.485, 0.456, 0.406])
_DEVIATION = 255 * torch.tensor([0.229, 0.224, 0.225])
_STEM = "backbone.backbone.stem.conv."
_BATCH_NORM_EPS = 1e-3


def can_be_legacy(checkpoint: Checkpoint) -> bool:
    """One flag serves the teacher and -c, and only one of them may be old."""
    if checkpoint.is_ours:
        logger.info(f"--legacy does not apply to {checkpoint.path}, which this trainer saved")
    return not checkpoint.is_ours


def normalise_input(network: nn.Module) -> None:
    """Makes a network that no longer trains take plain pixels, with exactly its old results."""
    entry = getattr(network, "backbone", network)  # a teacher's backbone is also called alone
    device = next(network.parameters()).device
    entry.register_buffer("legacy_statistics", torch.stack([_MEAN, _DEVIATION]).to(device), persistent=False)
    entry.register_forward_pre_hook(_normalised)


def for_plain_input(checkpoint: Checkpoint) -> Checkpoint:
    """Folds the normalisation into the stem, so that what is trained from it is an ordinary YOLOX.

    Only the stem's outermost outputs change: its zero padding stood for the mean colour, and now stands for black.
    """
    names = [f"{_STEM}{name}" for name in ("conv.weight", "bn.running_mean", "bn.running_var")]
    if not all(name in checkpoint.weights for name in names):
        raise UserError(f"--legacy needs YOLOX's standard stem to fine-tune from, and {checkpoint.path} has another.")
    weight, mean, variance = (checkpoint.weights[name] for name in names)
    by_colour = weight.unflatten(1, (4, 3)) / _DEVIATION[:, None, None]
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
