"""Teachers that give feature maps and no detections: a user's module, or a timm or transformers model by name."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from yolox_distill.errors import UserError, require
from yolox_distill.models.hub import fetching

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_STAGE_STRIDES = (4, 8, 16, 32)


class FeatureTeacher(nn.Module):
    """Makes a teacher of a network that gives feature maps, by converting the student's batch to its own input.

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
    """Returns each stride's nearest map (the deepest of equals), on the student's grid and in float32."""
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
    """Returns the network's maps at those strides of a backbone that they are fine enough for."""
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
    """Returns whether the map has the image's proportions, padding and rounding aside. Channels-last maps do not."""
    return abs(level.shape[2] * size[1] - level.shape[3] * size[0]) <= 2 * max(size)


def load_hub_teacher(name: str) -> FeatureTeacher:
    """Returns the teacher that `name` names: timm:MODEL or hf:OWNER/MODEL."""
    library, _, model = name.partition(":")
    return {"timm": _from_timm, "hf": _from_transformers}[library](name, model)


def _from_timm(name: str, model: str) -> FeatureTeacher:
    timm = require("timm", "timm", f"The teacher {name}")
    with fetching(name):
        try:
            # Only transformers take this argument, and without it they refuse all sizes but one.
            network = timm.create_model(model, pretrained=True, features_only=True, dynamic_img_size=True)
        except TypeError:
            network = timm.create_model(model, pretrained=True, features_only=True)
    strides, config = set(network.feature_info.reduction()), network.pretrained_cfg
    patch_size = strides.pop() if len(strides) == 1 else None
    return FeatureTeacher(_TimmMaps(network), mean=config["mean"], std=config["std"], patch_size=patch_size)


class _TimmMaps(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.channels_come_last = getattr(model, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        return [level.permute(0, 3, 1, 2) if self.channels_come_last else level for level in self.model(images)]


def _from_transformers(name: str, model: str) -> FeatureTeacher:
    transformers = require("transformers", "hf", f"The teacher {name}")
    with fetching(name):
        network = transformers.AutoModel.from_pretrained(model, use_safetensors=True, trust_remote_code=False)
        network = getattr(network, "vision_model", network)
        if "pixel_values" not in inspect.signature(network.forward).parameters:
            raise UserError(f"{name} takes no images. Name a vision model, such as hf:facebook/dinov2-small.")
        if hasattr(network.config, "num_queries"):
            raise UserError(
                f"{name} is a detector without feature maps to teach. Train on its boxes: yolox-distill label -c {name}"
            )
        processor = transformers.AutoImageProcessor.from_pretrained(model, trust_remote_code=False)
    normalises = getattr(processor, "do_normalize", False)
    patch_size = getattr(network.config, "patch_size", None)
    return FeatureTeacher(
        _TransformersMaps(network),
        mean=processor.image_mean if normalises else (0.0,) * 3,
        std=processor.image_std if normalises else (1.0,) * 3,
        rgb=not getattr(processor, "do_flip_channel_order", False),
        patch_size=patch_size if isinstance(patch_size, int) else None,
    )


class _TransformersMaps(nn.Module):
    """A staged network's hidden maps, or a plain transformer's last tokens laid out as one map."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.options: dict[str, Any] = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            self.options["interpolate_pos_encoding"] = True
        # A masked autoencoder (He et al. 2022) drops most patches, and sorts the rest by random noise.
        self.shuffles = model.config.model_type == "vit_mae"
        if self.shuffles:
            model.config.mask_ratio = 0.0

    def forward(self, images: Tensor) -> list[Tensor]:
        options = self.options
        if self.shuffles:
            order = torch.arange(math.prod(self._grid(images)), device=images.device)
            options = options | {"noise": order.expand(len(images), -1)}
        output = self.model(pixel_values=images, **options)
        stages = getattr(output, "reshaped_hidden_states", None) or output.hidden_states
        if stages[-1].dim() == 4:
            return list(stages)
        rows, columns = self._grid(images)
        if output.last_hidden_state.shape[1] < rows * columns:
            raise UserError(
                f"{type(self.model).__name__} drops or merges its patches, so its tokens make no feature map at any "
                "input size. Choose another model, such as hf:facebook/dinov2-small."
            )
        # The class token and any registers come first.
        patches = output.last_hidden_state[:, -rows * columns :]
        return [patches.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)]

    def _grid(self, images: Tensor) -> list[int]:
        return [side // self.model.config.patch_size for side in images.shape[2:]]
