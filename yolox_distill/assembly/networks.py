"""Building a network, or a `Detector`, from an Exp, a checkpoint or both."""

from pathlib import Path
from typing import Any

from torch import nn

from yolox_distill.checkpoint.contents import Checkpoint, ModelInfo, load_checkpoint
from yolox_distill.checkpoint.weights import load_for_inference, read_architecture
from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.exp.review import refuse_own_loss
from yolox_distill.inference.detector import Detector
from yolox_distill.inference.onnx_model import is_onnx
from yolox_distill.models.network import Architecture
from yolox_distill.precision.pins import pin_matching
from yolox_distill.user_code import naming_the_users_line


def build_network(exp: Exp) -> nn.Module:
    """Calls `get_model` once: YOLOX's Exp files reset the biases on every call."""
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
    for depthwise in (False, True):
        candidate = Architecture(exp.depth, exp.width, depthwise, architecture.num_classes, exp.act)
        if _blueprint(candidate.build()) == _blueprint(network):
            return candidate
    return None


def load_network(checkpoint: Checkpoint, exp: Exp | None, exp_flag: str, *, legacy: bool = False) -> nn.Module:
    """The checkpoint's network, strictly loaded. An Exp, where given, builds it."""
    if exp is None:
        network: nn.Module = read_architecture(checkpoint, exp_flag).build()
        remedy = f"If it is a custom network, name the Exp file that builds it with {exp_flag}."
    else:
        names = checkpoint.info.classes
        exp.num_classes = exp.num_classes or (len(names) if names else checkpoint.class_count)
        network = build_network(exp)
        remedy = f"Give {exp_flag} the Exp that trained it, with the same overrides; a standard YOLOX needs none."
    return load_for_inference(network, checkpoint, remedy, legacy=legacy)


def builder_of(checkpoint: Checkpoint, exp: Exp) -> Exp | None:
    """A plain `Exp()` only carries settings; a subclass also builds the network, unless the file describes it."""
    if type(exp) is Exp or (checkpoint.info.architecture and type(exp).get_model is Exp.get_model):
        return None
    exp.num_classes = checkpoint.class_count or len(checkpoint.info.classes or ()) or exp.num_classes
    return exp


def chosen_size(exp: Exp, info: ModelInfo) -> Size | None:
    """What the file records wins over an Exp's default, since training may have overridden that."""
    own = exp.test_size or exp.input_size
    if exp.was_overridden("test_size"):
        return own
    return info.test_size or (None if type(exp) is Exp else own)


def chosen_classes(exp: Exp, info: ModelInfo) -> tuple[str, ...] | None:
    return exp.class_names if exp.was_overridden("class_names") else info.classes or exp.class_names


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
def load_detector(path: str | Path, exp: Exp | None = None, **options: Any) -> Detector:
    """Takes the keywords of `Detector.load`. They win over the Exp's overrides, and those over the file's record."""
    path = Path(path).expanduser()
    if exp is None:
        return Detector.load(path, **options)
    exp = checked_copy(exp)
    given = {key: value for key, value in options.items() if value is not None}
    if is_onnx(path):
        overridden = {"size": "test_size", "classes": "class_names"}
        settings = {option: getattr(exp, key) for option, key in overridden.items() if exp.was_overridden(key)}
        return Detector.load(path, **settings | given)
    checkpoint = load_checkpoint(path)
    settings = {"size": chosen_size(exp, checkpoint.info), "classes": chosen_classes(exp, checkpoint.info)}
    if builder := builder_of(checkpoint, exp):
        settings["network"] = load_network(checkpoint, builder, "-f")
    return Detector.load(checkpoint, **settings | given)
