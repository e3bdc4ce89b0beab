"""The students that a user chooses among: Exps that differ in width, depth or input size."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from yolox_distill.assembly.networks import (
    SHAPE_SETTINGS,
    architecture_of,
    build_network,
    open_model,
    overridden_size,
    refuse_ignored_shape,
)
from yolox_distill.assembly.parts import follow_input_size
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.exporting.verifying import drawn_images
from yolox_distill.inference.onnx_model import is_onnx


def with_settings(exp: Exp, settings: Mapping[str, Any]) -> Exp:
    """Returns a copy with these overrides. It is scored and exported at the `input_size` among them."""
    exp = checked_copy(exp)
    follows = {"test_size": settings["input_size"]} if "input_size" in settings else {}
    for key, value in {**follows, **settings}.items():
        exp.override(key, value)
    return exp


def untrained(exp: Exp) -> tuple[nn.Module, Size]:
    """Returns the Exp's network in eval mode, and its size. Unless the Exp gives its classes, it has COCO's 80."""
    exp = checked_copy(exp)
    follow_input_size(exp)
    exp.num_classes = exp.num_classes or len(exp.class_names or COCO_CLASSES)
    if exp.class_names and len(exp.class_names) != exp.num_classes:
        raise UserError(f"num_classes is {exp.num_classes}, and class_names has {len(exp.class_names)}. Drop one.")
    network, size = build_network(exp).train(), overridden_size(exp) or exp.test_size or exp.input_size
    refuse_ignored_shape(exp, network)
    # With BatchNorm's initial statistics, values would fade into denormal numbers, on which a CPU is slow.
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        network(drawn_images(size))
    return network.eval(), size


def exp_like(path: Path, exp: Exp) -> Exp:
    """Returns an Exp that builds the standard network of a checkpoint."""
    model = None if is_onnx(path) else open_model(path, exp)
    architecture = model and architecture_of(model, exp)
    if not (model and architecture and architecture.backbone == "cspdarknet"):
        raise UserError(f"--budget tries other widths and sizes, which {path} does not allow. Name an Exp instead.")
    settings = {key: getattr(architecture, key) for key in (*SHAPE_SETTINGS, "num_classes")}
    # The budget chooses the size, of which only the shape is kept.
    return with_settings(exp, settings | {"input_size": model.given_size or exp.input_size})
