"""The YOLOX of MMDetection and of MMYOLO, which is the same network under other names."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

_HEAD = {
    **{f"multi_level_{kind}_convs": f"head.{kind}_convs" for kind in ("cls", "reg")},
    **{f"multi_level_conv_{kind}": f"head.{kind}_preds" for kind in ("cls", "reg", "obj")},
}
_HEAD_PREFIXES = ("bbox_head.", "bbox_head.head_module.")
_PARTS = {
    "backbone.stem": "backbone.backbone.stem",
    **{f"backbone.stage{stage}": f"backbone.backbone.dark{stage + 1}" for stage in (1, 2, 3, 4)},
    **{prefix + name: ours for prefix in _HEAD_PREFIXES for name, ours in _HEAD.items()},
    # MMDetection's neck
    "neck.reduce_layers.0": "backbone.lateral_conv0",
    "neck.reduce_layers.1": "backbone.reduce_conv1",
    "neck.top_down_blocks.0": "backbone.C3_p4",
    "neck.top_down_blocks.1": "backbone.C3_p3",
    "neck.downsamples.0": "backbone.bu_conv2",
    "neck.downsamples.1": "backbone.bu_conv1",
    "neck.bottom_up_blocks.0": "backbone.C3_n3",
    "neck.bottom_up_blocks.1": "backbone.C3_n4",
    "neck.out_convs": "head.stems",
    # MMYOLO's neck
    "neck.reduce_layers.2": "backbone.lateral_conv0",
    "neck.top_down_layers.0.0": "backbone.C3_p4",
    "neck.top_down_layers.0.1": "backbone.reduce_conv1",
    "neck.top_down_layers.1": "backbone.C3_p3",
    "neck.downsample_layers.0": "backbone.bu_conv2",
    "neck.downsample_layers.1": "backbone.bu_conv1",
    "neck.bottom_up_layers.0": "backbone.C3_n3",
    "neck.bottom_up_layers.1": "backbone.C3_n4",
    "neck.out_layers": "head.stems",
}
_LAYERS = {
    "main_conv": "conv1",
    "short_conv": "conv2",
    "final_conv": "conv3",
    "blocks": "m",
    "depthwise_conv": "dconv",
    "pointwise_conv": "pconv",
}
_PART = re.compile("|".join(f"^{re.escape(part)}(?=\\.)" for part in _PARTS))


def is_mmdetection(weights: Mapping[str, Tensor]) -> bool:
    return any(f"{prefix}multi_level_conv_obj.0.weight" in weights for prefix in _HEAD_PREFIXES)


def with_yolox_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the weights under YOLOX's names, without the second copy that its EMA hook keeps under `ema_` names."""

    def renamed(name: str) -> str:
        return ".".join(_LAYERS.get(word, word) for word in _PART.sub(lambda part: _PARTS[part[0]], name).split("."))

    return {renamed(name): tensor for name, tensor in weights.items() if not name.startswith("ema_")}


def recorded_classes(contents: Mapping[str, Any], weights: Mapping[str, Tensor]) -> tuple[str, ...] | None:
    """Returns the class names where version 2 or 3 keeps them, unless the list is stale and does not fit the head."""
    meta = contents.get("meta")
    if not isinstance(meta, Mapping):
        return None
    dataset = meta.get("dataset_meta")
    names = dataset.get("classes") if isinstance(dataset, Mapping) else meta.get("CLASSES")
    count = max(len(weights.get(f"{prefix}multi_level_conv_cls.0.weight", ())) for prefix in _HEAD_PREFIXES)
    return tuple(map(str, names)) if isinstance(names, tuple | list) and len(names) == count else None
