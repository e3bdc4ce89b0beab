"""Building the network of a configuration, and opening a trained one under that configuration."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.weights import read_architecture, release_size
from yolox_distill.config.options import ModelOptions
from yolox_distill.config.settings import SETTINGS
from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError, naming_the_users_line
from yolox_distill.exp.base import SHAPE_SETTINGS, Exp, architecture_in
from yolox_distill.exp.review import refuse_own_loss
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inference import BATCH_SIZE, CONFIDENCE, NMS_IOU
from yolox_distill.inference.detector import Detector
from yolox_distill.inference.exported import ExportedModel
from yolox_distill.inference.hub_detector import HubDetector
from yolox_distill.inference.opening import Model, is_exported, open_model
from yolox_distill.inputs.datasets import open_data
from yolox_distill.models.blocks import get_activation
from yolox_distill.models.darknet import YOLOFPN
from yolox_distill.models.network import Architecture
from yolox_distill.precision import Precision
from yolox_distill.precision.pins import pin_matching
from yolox_distill.release_names import named_release

CPU = Precision(torch.device("cpu"))


@naming_the_users_line()
def build_network(config: RunConfig) -> nn.Module:
    """Returns the Exp's network. `get_model` is called once: YOLOX's Exp files reset the biases on every call."""
    exp = config.exp()
    network = exp.get_model()
    if not isinstance(network, nn.Module):
        raise UserError(f"get_model() returned {network!r}. Return the network.")
    refuse_own_loss(network)
    exp.model = network
    pin_matching(network, config.fp32_modules, "fp32_modules")
    return network


def standard_architecture(config: RunConfig, network: nn.Module) -> Architecture | None:
    """Returns the architecture that rebuilds `network` without its Exp, or None for a custom network."""
    architecture = architecture_in(config)
    if not config.has_own("get_model"):
        return architecture
    # Many overrides only pass depthwise=True, or freeze a part.
    candidates = [replace(architecture, depthwise=depthwise) for depthwise in (False, True)]
    if isinstance(getattr(network, "backbone", None), YOLOFPN):
        candidates = [Architecture.darknet53(architecture.num_classes)]
    return next((one for one in candidates if _blueprint(one.build()) == _blueprint(network)), None)


def _blueprint(network: nn.Module) -> list[object]:
    """Returns each layer's class, settings and plain attributes."""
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
def configured_model(
    path: Path, config: RunConfig, precision: Precision = CPU, *, legacy: bool = False, exp_flag: str = "-f"
) -> Model:
    """Returns what `open_model` makes of a file, with the size, class names and network that the configuration gives.

    The size and the class names are the user's overrides, else what the file records, else the Exp's own. An override
    that describes the network is applied where the file leaves it open, and else must be true of the file.
    """
    classes, tile = config.override_or("class_names"), config.tile_size
    if is_exported(path):
        model = open_model(path, precision, size=overridden_size(config), tile=tile, classes=classes, legacy=legacy)
        assert isinstance(model.network, ExportedModel)
        model.network.refuse_looser_thresholds(config.override_or("test_conf", 1.0), config.override_or("nmsthre", 0.0))
        if fixed := list(filter(config.is_overridden, (*SHAPE_SETTINGS, "fp32_modules"))):
            raise UserError(f"{fixed[0]} cannot change the network in {path}. Leave it out, or give it to export.")
    else:
        checkpoint = load_checkpoint(path)
        if named_release(path) or checkpoint.info.architecture:
            _refuse_other_shape(config, read_architecture(checkpoint, exp_flag), f"{path} was trained with")
        classes, size = classes or checkpoint.info.classes or config.class_names, input_size_of(checkpoint, config)
        network = _network_for(checkpoint, config, exp_flag)
        model = open_model(
            checkpoint,
            precision,
            size=size,
            tile=tile,
            classes=classes,
            network=network,
            legacy=legacy,
            exp_flag=exp_flag,
        )
        pin_matching(model.network, config.fp32_modules, "fp32_modules")
    if (count := config.override_or("num_classes")) and count != model.class_count:
        raise UserError(f"{model.path} has {model.class_count} classes, not {count}. Leave num_classes out.")
    return model


def _network_for(checkpoint: Checkpoint, config: RunConfig, exp_flag: str) -> nn.Module | None:
    """Returns the network that is to receive the checkpoint's weights, or None where the file alone says which."""
    if not _is_built_by_exp(checkpoint, config):
        return _architecture(checkpoint, config, exp_flag).build() if _overridden_shape(config) else None
    count = checkpoint.class_count or len(checkpoint.info.classes or ()) or config.num_classes
    if count is None and config.data_dir:
        count = len(open_data(config, training=False)[0].classes)
    config = config.replaced(num_classes=count)
    network = build_network(config)
    refuse_ignored_shape(config, network)
    return network


def _is_built_by_exp(checkpoint: Checkpoint, config: RunConfig) -> bool:
    # A plain Exp() only carries settings, and a file's own description wins over those.
    return config.exp_class is not Exp and (config.has_own("get_model") or not checkpoint.info.architecture)


def architecture_of(model: Model, config: RunConfig) -> Architecture | None:
    """Returns the architecture of what `configured_model` made of a checkpoint, or None for a custom network."""
    assert model.checkpoint
    if _is_built_by_exp(model.checkpoint, config):
        return standard_architecture(config.replaced(num_classes=model.class_count), model.network)
    return _architecture(model.checkpoint, config, "-f")


def overridden_size(config: RunConfig) -> Size | None:
    """Returns the input size that --tsize or an override asks for."""
    return config.override_or("test_size") or config.override_or("input_size")


def input_size_of(checkpoint: Checkpoint, config: RunConfig) -> Size | None:
    """Returns the size to run a checkpoint at: an override's, else its own, the Exp's or its release's, or None."""
    info = checkpoint.info
    # The override that a run was given says nothing new, and that run may have been scored at another size.
    repeats_run = checkpoint.is_ours and not config.override_or("test_size") and config.input_size == info.input_size
    if size := (None if repeats_run else overridden_size(config)) or info.test_size:
        return size
    if config.exp_class is not Exp or config.is_set("input_size"):
        return config.eval_size
    return (config.test_size if config.is_set("test_size") else None) or release_size(checkpoint)


def refuse_ignored_shape(config: RunConfig, network: nn.Module) -> None:
    """Stops if the Exp's own `get_model` has visibly not followed an override of the network's shape."""
    if not (config.has_own("get_model") and _overridden_shape(config)):
        return
    if architecture := standard_architecture(config, network):
        _refuse_other_shape(config, architecture, "The Exp's get_model() always builds")
    activation = type(get_activation(config.act))
    if config.is_overridden("act") and not any(isinstance(layer, activation) for layer in network.modules()):
        raise UserError(f"The Exp's get_model() does not follow act {config.act}. Pass self.act to its layers.")


def _overridden_shape(config: RunConfig) -> dict[str, Any]:
    return {key: getattr(config, key) for key in SHAPE_SETTINGS if config.is_overridden(key)}


def _refuse_other_shape(config: RunConfig, architecture: Architecture, subject: str) -> None:
    for key, value in _overridden_shape(config).items():
        if (own := getattr(architecture, key)) != value:
            raise UserError(f"{subject} {key} {own}, not {value}. Leave {key} out, or train a network with it.")


def _architecture(checkpoint: Checkpoint, config: RunConfig, exp_flag: str) -> Architecture:
    """Returns the checkpoint's architecture under the overrides. Tensors show no activation, but all the rest."""
    architecture = read_architecture(checkpoint, exp_flag)
    if architecture.backbone == "darknet53":
        _refuse_other_shape(config, architecture, "Darknet53 always has")
    return replace(architecture, **_overridden_shape(config))


def open_detector(
    name: str | Path, config: RunConfig, options: ModelOptions, confidence: float = CONFIDENCE
) -> Detector | HubDetector:
    """Returns the detector of `predict` and `label`. A name that is text, and no Path, is a hub's.

    An Exp's own thresholds and batch size are for scoring and training, so only overrides count.
    """
    precision, confidence = options.precision(), config.override_or("test_conf", confidence)
    if isinstance(name, Path):
        model = configured_model(name, config, precision, legacy=options.legacy)
        nms_iou, batch_size = config.override_or("nmsthre", NMS_IOU), config.override_or("batch_size", BATCH_SIZE)
        return Detector.from_model(model, precision, confidence, nms_iou, batch_size)
    flags = {"nmsthre": "--nms", "batch_size": "-b"}
    given = {flags.get(key, key): config.is_overridden(key) for key in SETTINGS.keys() - {"test_conf", "test_size"}}
    given |= {"--legacy": options.legacy, "An Exp": config.exp_class is not Exp}
    if unfit := [flag for flag, is_given in given.items() if is_given]:
        raise UserError(f"{unfit[0]} does not apply to {name}. Leave it out.")
    return HubDetector(name, precision, confidence, config.override_or("test_size"))
