"""Making a loaded network ready to detect, and settling its size and class names."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path

import torch
from loguru import logger
from torch import Tensor, nn

from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError
from yolox_distill.models.blocks import fold_batch_norm
from yolox_distill.models.network import to_channels_last
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import make_islands

_DEFAULT_SIDE = 640
_SIDE_STEP = 32


def speed_up(network: nn.Module, device: torch.device) -> None:
    fold_batch_norm(network)
    to_channels_last(network.to(device))


def fit_to_half(network: nn.Module, images: Tensor, precision: Precision) -> None:
    """Pins to float32 the layers that fail in half on these images."""

    @torch.no_grad()
    def run(trial: Precision) -> None:
        with trial.autocast():
            network(images)

    islands = make_islands(network, run, precision).islands
    if islands:
        logger.warning(island_warning(islands))


def island_warning(islands: Mapping[str, str]) -> str:
    """`islands` gives each layer's reason, by path."""
    (first, reason), *rest = islands.items()
    others = f", and so do {len(rest)} more layers" if rest else ""
    return f"{first} {reason}. It runs in float32 from now on{others}."


def checked_size(size: int | Sequence[int]) -> Size:
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, Integral) and side > 0 and side % _SIDE_STEP == 0 for side in sides):
        raise UserError(f"The size must be a multiple of {_SIDE_STEP}, or two for height and width, not {size!r}.")
    return int(sides[0]), int(sides[1])


def default_size(path: Path) -> Size:
    logger.warning(f"{path} does not record its input size, so {_DEFAULT_SIDE} is used. Set another with --tsize.")
    return _DEFAULT_SIDE, _DEFAULT_SIDE


def known_classes(
    path: Path, count: int, given: Sequence[str] | None, recorded: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """The names given, else those recorded, else COCO's for 80 classes."""
    names = given if given is not None else recorded
    if isinstance(names, str):
        raise UserError(f"The class names must be a list, not the text {names!r}.")
    if names is not None and len(names) != count:
        raise UserError(f"{path} has {count} classes, and {len(names)} names were given. Name each, in its order.")
    if names is not None:
        return tuple(map(str, names))
    if count == len(COCO_CLASSES):
        logger.info(f"{path} has 80 nameless classes, which are taken to be COCO's")
        return COCO_CLASSES
    logger.warning(
        f"{path} does not name its {count} classes, so they go by number. "
        "Name them, in its order, with the override class_names (in Python, classes=[...])."
    )
    return None
