"""Feature teachers by name, from timm and from Hugging Face's transformers."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from yolox_distill.distill.foreign import FeatureTeacher
from yolox_distill.errors import UserError
from yolox_distill.extras import require
from yolox_distill.models.hub import fetching


def load_hub_teacher(name: str) -> FeatureTeacher:
    """`name` is timm:MODEL or hf:OWNER/MODEL."""
    library, _, model = name.partition(":")
    return _LOADERS[library](name, model)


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
        self.options = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            self.options["interpolate_pos_encoding"] = True

    def forward(self, images: Tensor) -> list[Tensor]:
        output = self.model(pixel_values=images, **self.options)
        stages = getattr(output, "reshaped_hidden_states", None) or output.hidden_states
        if stages[-1].dim() == 4:
            return list(stages)
        rows, columns = (side // self.model.config.patch_size for side in images.shape[2:])
        # The class token and any registers come first.
        patches = output.last_hidden_state[:, -rows * columns :]
        return [patches.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)]


_LOADERS: dict[str, Callable[[str, str], FeatureTeacher]] = {"timm": _from_timm, "hf": _from_transformers}
