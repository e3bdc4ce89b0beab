"""Building a network from an Exp, and opening a trained one from its file."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from yolox_distill.assembly.datasets import find_data
from yolox_distill.assembly.options import ModelOptions
from yolox_distill.assembly.parts import follow_input_size
from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.weights import read_architecture
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.exp.review import refuse_own_loss
from yolox_distill.exp.settings import is_set_by_user, setting_types
from yolox_distill.inference import BATCH_SIZE, CONFIDENCE, NMS_IOU
from yolox_distill.inference.detector import Detector
from yolox_distill.inference.hub_detector import HubDetector
from yolox_distill.inference.onnx_model import OnnxModel, is_onnx
from yolox_distill.inference.preparing import Model, with_weights
from yolox_distill.models.darknet import YOLOFPN
from yolox_distill.models.network import Architecture
from yolox_distill.precision import Precision
from yolox_distill.precision.pins import pin_matching
from yolox_distill.user_code import naming_the_users_line


def build_network(exp: Exp) -> nn.Module:
    """The Exp's network. `get_model` is called once: YOLOX's Exp files reset the biases on every call."""
    with naming_the_users_line():
        network = exp.get_model()
    if not isinstance(network, nn.Module):
        raise UserError(f"get_model() returned {network!r}. Return the network.")
    refuse_own_loss(network)
    exp.model = network
    pin_matching(network, exp.fp32_modules, "fp32_modules")
    return network


def standard_architecture(exp: Exp, network: nn.Module) -> Architecture | None:
    """The settings that rebuild `network` without its Exp, or None for a custom network."""
    architecture = Architecture(exp.depth, exp.width, exp.depthwise, exp.num_classes or 0, exp.act)
    if type(exp).get_model is Exp.get_model:
        return architecture
    # Many overrides only pass depthwise=True, or freeze a part.
    candidates = [replace(architecture, depthwise=depthwise) for depthwise in (False, True)]
    if isinstance(getattr(network, "backbone", None), YOLOFPN):
        candidates = [Architecture.darknet53(architecture.num_classes)]
    for candidate in candidates:
        if _blueprint(candidate.build()) == _blueprint(network):
            return candidate
    return None


def _blueprint(network: nn.Module) -> list[object]:
    """Each layer's class, settings and plain attributes."""
    plain = bool | int | float | str | tuple
    return [
        (
            path,
            type(layer),
            {key: value for key, value in vars(layer).items() if isinstance(value, plain) and key != "training"},
        )
        for path, layer in network.named_modules()
    ]


@naming_the_users_line()
def open_model(
    path: Path,
    exp: Exp | None = None,
    precision: Precision | None = None,
    *,
    legacy: bool = False,
    exp_flag: str = "-f",
) -> Model:
    """Opens a checkpoint, slim weights, a release by name or an ONNX file, and leaves `exp` as it was.

    The size and the class names are the user's overrides, else what the file records, else the Exp's own.
    `precision` matters only to an ONNX file, which is bound to its device when it is opened.
    """
    exp = checked_copy(exp or Exp())
    size, classes = (_override(exp, key) for key in ("test_size", "class_names"))
    if is_onnx(path):
        network = OnnxModel(path, precision or Precision(torch.device("cpu")), size, legacy=legacy)
        network.refuse_looser_thresholds(_override(exp, "test_conf", 1.0), _override(exp, "nmsthre", 0.0))
        return Model.from_onnx(network, classes)
    checkpoint = load_checkpoint(path)
    follow_input_size(exp)
    has_size = type(exp) is not Exp or is_set_by_user(exp, "input_size")
    info, own_size = checkpoint.info, exp.test_size or exp.input_size
    size = own_size if exp.was_overridden("test_size") else info.test_size or (own_size if has_size else None)
    builder = _builder(checkpoint, exp)
    loaded = with_weights(checkpoint, build_network(builder) if builder else None, exp_flag, legacy=legacy)
    pin_matching(loaded, exp.fp32_modules, "fp32_modules")
    return Model(checkpoint.path, loaded, info, checkpoint, classes or info.classes or exp.class_names, size)


def architecture_of(model: Model, exp: Exp) -> Architecture | None:
    """The settings that rebuild what `open_model` made of a checkpoint, or None for a custom network."""
    assert model.checkpoint
    exp = checked_copy(exp)
    exp.num_classes = model.class_count
    builder = _builder(model.checkpoint, exp)
    return standard_architecture(builder, model.network) if builder else read_architecture(model.checkpoint, "-f")


def _builder(checkpoint: Checkpoint, exp: Exp) -> Exp | None:
    """The Exp, if it builds the network. A plain `Exp()` only carries settings, and a file's own description wins."""
    if type(exp) is Exp or (checkpoint.info.architecture and type(exp).get_model is Exp.get_model):
        return None
    exp.num_classes = checkpoint.class_count or len(checkpoint.info.classes or ()) or exp.num_classes
    if exp.num_classes is None and exp.data_dir:
        exp.num_classes = len(find_data(copy.deepcopy(exp), training=False).classes)
    return exp


def open_detector(
    name: str | Path, exp: Exp, options: ModelOptions, confidence: float = CONFIDENCE
) -> Detector | HubDetector:
    """The detector of `predict` and `label`. A name that is text, and no Path, is a hub's.

    An Exp's own thresholds and batch size are for scoring and training, so only overrides count.
    """
    precision, confidence = options.precision(), _override(exp, "test_conf", confidence)
    if isinstance(name, Path):
        model = open_model(name, exp, precision, legacy=options.legacy)
        nms_iou, batch_size = _override(exp, "nmsthre", NMS_IOU), _override(exp, "batch_size", BATCH_SIZE)
        return Detector.from_model(model, precision, confidence, nms_iou, batch_size)
    flags = {"nmsthre": "--nms", "batch_size": "-b"}
    given = {
        flags.get(key, key): exp.was_overridden(key) for key in setting_types().keys() - {"test_conf", "test_size"}
    }
    given |= {"--legacy": options.legacy, "An Exp": type(exp) is not Exp}
    if unfit := [flag for flag, is_given in given.items() if is_given]:
        raise UserError(f"{unfit[0]} does not apply to {name}. Leave it out.")
    return HubDetector(name, precision, confidence, _override(exp, "test_size"))


def _override(exp: Exp, key: str, default: Any = None) -> Any:
    return getattr(exp, key) if exp.was_overridden(key) else default
