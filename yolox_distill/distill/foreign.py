"""Teachers that are not YOLOX: networks that give feature maps and no detections."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from yolox_distill.errors import UserError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_STAGE_STRIDES = (4, 8, 16, 32)


class FeatureTeacher(nn.Module):
    """Gives `network` the input that it was trained on, made on the device from the student's batch.

    `network` returns a map [images, channels, rows, columns], or a list or a dict of them. `mean` and `std` are
    on a scale of 0 to 1, in the network's own channel order. With `patch_size`, the batch is resized so that the
    patches line up with a level of the student's: patches of 14 px then stand for its cells of 16.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        network: nn.Module,
        *,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        rgb: bool = True,
        patch_size: int | None = None,
    ) -> None:
        super().__init__()
        if len(mean) != 3 or len(std) != 3 or min(std) <= 0 or max(mean) > 1:
            raise UserError(
                f"A FeatureTeacher takes three means and three deviations on a scale of 0 to 1, not {mean} and {std}. "
                "Divide values for pixels of 0 to 255 by 255."
            )
        self.network, self.rgb, self.patch_size = network, rgb, patch_size
        means, deviations = (torch.tensor(values, dtype=torch.float32).view(1, 3, 1, 1) for values in (mean, std))
        self.register_buffer("scale", 1 / (255 * deviations))
        self.register_buffer("shift", -means / deviations)

    def forward(self, images: Tensor) -> Any:
        if self.patch_size:
            stride = 2 ** round(math.log2(self.patch_size))
            if stride != self.patch_size:
                size = [max(side // stride, 1) * self.patch_size for side in images.shape[2:]]
                images = interpolate(images, size, mode="bilinear")
        return self.network((images.flip(1) if self.rgb else images) * self.scale + self.shift)


def maps_at_strides(output: Any, size: Sequence[int], strides: Sequence[int]) -> tuple[Tensor, ...]:
    """For each stride, the network's nearest map (the deepest of equals), on the student's grid and in float32."""
    maps = _as_maps(output, size)
    matched = []
    for stride in strides:
        grid = (size[0] // stride, size[1] // stride)
        distances = [abs(math.log(level.shape[2] * level.shape[3] / math.prod(grid))) for level in maps]
        nearest = maps[min(reversed(range(len(maps))), key=distances.__getitem__)].float()
        if nearest.shape[2] > grid[0]:
            nearest = adaptive_avg_pool2d(nearest, grid)
        elif nearest.shape[2:] != grid:
            nearest = interpolate(nearest, grid, mode="bilinear")
        matched.append(nearest)
    return tuple(matched)


def own_stages(output: Any, size: Sequence[int]) -> dict[int, Tensor]:
    """The network's maps at those strides of a backbone that they are fine enough for."""
    finest = 2 ** round(math.log2(size[0] / max(level.shape[2] for level in _as_maps(output, size))))
    strides = [stride for stride in _STAGE_STRIDES if stride >= finest]
    return dict(zip(strides, maps_at_strides(output, size, strides), strict=True))


def _as_maps(output: Any, size: Sequence[int]) -> list[Tensor]:
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else [output]
    maps = list(parts)
    for level in maps or [None]:
        if not (isinstance(level, Tensor) and level.dim() == 4 and _has_shape_of_image(level, size)):
            what = f"a tensor of shape {list(level.shape)}" if isinstance(level, Tensor) else type(level).__name__
            raise UserError(
                f"On images of {size[0]}x{size[1]} px the teacher returns {what}. "
                "Have it return feature maps, each [images, channels, rows, columns]."
            )
    return maps


def _has_shape_of_image(level: Tensor, size: Sequence[int]) -> bool:
    """Allows for padding and rounding, but not for channels that come last."""
    return abs(level.shape[2] * size[1] - level.shape[3] * size[0]) <= 2 * max(size)
