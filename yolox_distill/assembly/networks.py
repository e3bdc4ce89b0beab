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
from yolox_distill.checkpoint.weights import read_architecture, release_size
from yolox_distill.data.loading.source import Size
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
from yolox_distill.models.blocks import get_activation
from yolox_distill.models.darknet import YOLOFPN
from yolox_distill.models.network import Architecture
from yolox_distill.precision import Precision
from yolox_distill.precision.pins import pin_matching
from yolox_distill.release_names import named_release
from yolox_distill.user_code import naming_the_users_line

SHAPE_SETTINGS = ("depth", "width", "depthwise", "act")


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

    The size and the class names are the user's overrides, else what the file records, else the Exp's own. An override
    that describes the network is applied where the file leaves it open, and else must be true of the file.
    `precision` matters only to an ONNX file, which is bound to its device when it is opened.
    """
    exp = checked_copy(exp or Exp())
    size, classes = overridden_size(exp), _override(exp, "class_names")
    if is_onnx(path):
        network = OnnxModel(path, precision or Precision(torch.device("cpu")), size, legacy=legacy)
        network.refuse_looser_thresholds(_override(exp, "test_conf", 1.0), _override(exp, "nmsthre", 0.0))
        if fixed := [key for key in (*SHAPE_SETTINGS, "fp32_modules") if exp.was_overridden(key)]:
            raise UserError(f"{fixed[0]} cannot change the network in {path}. Leave it out, or give it to export.")
        return _with_class_count(Model.from_onnx(network, classes), _override(exp, "num_classes"))
    checkpoint, count = load_checkpoint(path), _override(exp, "num_classes")
    if named_release(path) or checkpoint.info.architecture:
        _refuse_other_shape(exp, read_architecture(checkpoint, exp_flag), f"{path} was trained with")
    if builder := _builder(checkpoint, exp):
        built = build_network(builder)
        refuse_ignored_shape(builder, built)
    elif _overridden_shape(exp):
        built = _architecture(checkpoint, exp, exp_flag).build()
    else:
        built = None
    loaded = with_weights(checkpoint, built, exp_flag, legacy=legacy)
    pin_matching(loaded, exp.fp32_modules, "fp32_modules")
    info, size = checkpoint.info, input_size_of(checkpoint, exp)
    model = Model(checkpoint.path, loaded, info, checkpoint, classes or info.classes or exp.class_names, size)
    return _with_class_count(model, count)


def overridden_size(exp: Exp) -> Size | None:
    """Returns the input size that --tsize or an override asks for."""
    return _override(exp, "test_size") or _override(exp, "input_size")


def input_size_of(checkpoint: Checkpoint, exp: Exp) -> Size | None:
    """Returns the size to run a checkpoint at: an override's, else its own, the Exp's or its release's, or None."""
    info = checkpoint.info
    # The override that a run was given says nothing new, and that run may have been scored at another size.
    repeats_the_run = checkpoint.is_ours and not _override(exp, "test_size") and exp.input_size == info.input_size
    if size := (None if repeats_the_run else overridden_size(exp)) or info.test_size:
        return size
    exp = checked_copy(exp)
    follow_input_size(exp)
    if type(exp) is not Exp or is_set_by_user(exp, "input_size"):
        return exp.test_size or exp.input_size
    return (exp.test_size if is_set_by_user(exp, "test_size") else None) or release_size(checkpoint)


def refuse_ignored_shape(exp: Exp, network: nn.Module) -> None:
    """Stops if the Exp's own `get_model` has visibly not followed an override of the network's shape."""
    if type(exp).get_model is Exp.get_model or not _overridden_shape(exp):
        return
    if architecture := standard_architecture(exp, network):
        _refuse_other_shape(exp, architecture, "The Exp's get_model() always builds")
    activation = type(get_activation(exp.act))
    if exp.was_overridden("act") and not any(isinstance(layer, activation) for layer in network.modules()):
        raise UserError(f"The Exp's get_model() does not follow act {exp.act}. Pass self.act to its layers.")


def _overridden_shape(exp: Exp) -> dict[str, Any]:
    return {key: getattr(exp, key) for key in SHAPE_SETTINGS if exp.was_overridden(key)}


def _refuse_other_shape(exp: Exp, architecture: Architecture, subject: str) -> None:
    for key, value in _overridden_shape(exp).items():
        if (own := getattr(architecture, key)) != value:
            raise UserError(f"{subject} {key} {own}, not {value}. Leave {key} out, or train a network with it.")


def _architecture(checkpoint: Checkpoint, exp: Exp, exp_flag: str) -> Architecture:
    """The checkpoint's architecture under the overrides. Tensors show no activation, and refuse any other change."""
    architecture = read_architecture(checkpoint, exp_flag)
    if architecture.backbone == "darknet53":
        _refuse_other_shape(exp, architecture, "Darknet53 always has")
    return replace(architecture, **_overridden_shape(exp))


def _with_class_count(model: Model, count: int | None) -> Model:
    if count and count != model.class_count:
        raise UserError(f"{model.path} has {model.class_count} classes, not {count}. Leave num_classes out.")
    return model


def architecture_of(model: Model, exp: Exp) -> Architecture | None:
    """The settings that rebuild what `open_model` made of a checkpoint, or None for a custom network."""
    assert model.checkpoint
    exp = checked_copy(exp)
    exp.num_classes = model.class_count
    builder = _builder(model.checkpoint, exp)
    return standard_architecture(builder, model.network) if builder else _architecture(model.checkpoint, exp, "-f")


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
