"""What an export that runs in int8 adds: calibrating, scoring the file against its float network, and timing both."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from loguru import logger
from torch import Tensor, nn

from yolox_distill.data.table import Annotations
from yolox_distill.data.unlabeled import read_unlabeled
from yolox_distill.errors import NoAnnotations, UserError
from yolox_distill.evaluators.evaluator import Evaluator, against_teacher
from yolox_distill.exp.run_config import Layer, RunConfig
from yolox_distill.exporting.costs import int8_latencies
from yolox_distill.exporting.graph import Source
from yolox_distill.exporting.targets import TARGETS, Target
from yolox_distill.inference.layouts import ExportInfo
from yolox_distill.inference.opening import Model, open_exported
from yolox_distill.inputs.calibration import calibrated, calibration_images, check_target, trained_scheme
from yolox_distill.inputs.datasets import DATA_SETTINGS, evaluator_for, names_data, open_data
from yolox_distill.inputs.evaluation import prepare_evaluation
from yolox_distill.inputs.networks import CPU
from yolox_distill.quantisation.calibration import CALIBRATION_IMAGES, min_max_scheme
from yolox_distill.quantisation.equalising import equalised
from yolox_distill.quantisation.preparing import prepared
from yolox_distill.quantisation.simulation import simulated

_NOISE = 0.01  # of AP, which is never refused
_WORTH_TRAINING = 0.03  # as a share of the AP
_UNLABELED_IMAGES = 128


@dataclass(frozen=True)
class ExportData:
    """The images of an int8 export."""

    images: Tensor  # to calibrate on, in uint8
    unlabeled: Annotations | None = None  # the images of a folder without labels
    unscored: frozenset[str] = frozenset()  # the paths that calibration takes from the scored split


def open_export_data(model: Model, config: RunConfig, target: Target = TARGETS["cpu"]) -> ExportData | None:
    """Returns the data of an int8 export, after saying so if the checkpoint suits the target badly.

    That is a dataset or a folder of images. It is None if the Exp names neither, and the checkpoint has its ranges.
    """
    is_trained = trained_scheme(model.checkpoint) is not None
    calibrates = target.quantises_by_converter or not is_trained
    data = _named_data(model, config, calibrates)
    if data is None and calibrates:
        raise UserError(
            f"For int8 on {target.name}, the network is calibrated on images. Pass --data PATH: the training data, or "
            "a folder of such images."
        )
    if is_trained and calibrates:
        logger.warning(
            f"The converter of {target.name} chooses its own ranges, so those that {model.path} learnt in "
            "train --int8 are not used. Its weights are calibrated anew, as those of a float checkpoint would be."
        )
    if target.activation and _has_silu(model):
        logger.warning(
            f"{model.path} uses SiLU, which suits {target.name} badly: in int8 it is slower than ReLU, and can lose "
            f"more of its AP. {_relu_remedy(model, target, _data_words(config, data))}"
        )
    return data


def _named_data(model: Model, config: RunConfig, calibrates: bool) -> ExportData | None:
    if not (names_data(config) or any(map(config.is_overridden, DATA_SETTINGS))):
        return None
    try:
        dataset, _ = open_data(config, training=True)
    except NoAnnotations:
        if not config.data_dir:
            raise
        table = read_unlabeled(Path(config.data_dir), ())
        return ExportData(calibration_images(config, table, None, model.size), table)
    if "train" in dataset.split_names:
        # Without a val split, this leaves out the images that are held out to be scored.
        table = dataset.split("train") if "val" in dataset.split_names else dataset.for_training()[0]
        return ExportData(calibration_images(config, table, dataset, model.size))
    scored = dataset.for_evaluation()
    if not calibrates or len(scored) < 2:
        return ExportData(calibration_images(config, scored, dataset, model.size))
    table = scored.select(range(0, len(scored), 2)).spread(CALIBRATION_IMAGES)
    logger.info(f"{dataset.root} has no train split, so {len(table)} images calibrate the file and the others score it")
    return ExportData(calibration_images(config, table, dataset, model.size), unscored=frozenset(table.paths))


def int8_source(source: Source, model: Model, data: ExportData | None) -> Source:
    """Returns the source with its int8 scheme, or with the network that is prepared for the target's converter."""
    target, info = source.target, source.info
    if data and target.quantises_by_converter:
        source = replace(source, network=_network_for_converter(model, target, data.images))
        if target.int8 == "toolchain":
            return source
        info = replace(info, precision="int8", int8={"calibration_images": len(data.images)})
        return replace(source, info=info, calibration=data.images)
    if trained := trained_scheme(model.checkpoint):
        check_target(trained, model.path, target)
        logger.info(f"Using the ranges that {model.path} was trained with. {trained}")
        scheme = trained
    else:
        assert data
        scheme = calibrated(model.network, data.images, target)
    summary = scheme.summary() | {"trained": bool(trained)}
    return replace(source, scheme=scheme, info=replace(info, precision="int8", int8=summary))


def _network_for_converter(model: Model, target: Target, images: Tensor) -> nn.Module:
    """Returns the float network to write for a target whose own converter quantises it. It may be inexact."""
    logger.info(f"Equalising on {len(images)} images")
    if target.weight_rounding is None:
        return equalised(model.network, images)
    return prepared(model.network, images, symmetric_weights=target.weight_rounding == "symmetric")


def toolchain_simulation(source: Source, data: ExportData | None) -> nn.Module | None:
    """Returns a network that rounds as the target's toolchain is expected to, or None if the file is in int8 itself."""
    if data is None or source.target.int8 != "toolchain":
        return None
    return simulated(source.network, min_max_scheme(source.network, data.images))


def int8_evaluator(path: Path, model: Model, config: RunConfig, data: ExportData, *, legacy: bool) -> Evaluator | None:
    """Returns what will score the file: the data's labels, or else the float network's own detections, if any."""
    config = config.with_values(Layer.OVERRIDE, test_size=model.size)
    if data.unlabeled is None:
        evaluator = prepare_evaluation(path, config, CPU, legacy=legacy).evaluator
        scored = [row for row, file in enumerate(evaluator.annotations.paths) if file not in data.unscored]
        return replace(evaluator, annotations=evaluator.annotations.select(scored))
    images = replace(data.unlabeled.spread(_UNLABELED_IMAGES), classes=tuple(map(str, range(model.class_count))))
    evaluator = against_teacher(replace(evaluator_for(config, images, None), tile=model.tile), model.network, CPU)
    return evaluator if len(evaluator.annotations.labels) else None


def score_int8(
    model: Model,
    target: Target,
    rounded: nn.Module | Path,
    evaluator: Evaluator | None,
    config: RunConfig,
    data: ExportData | None,
) -> tuple[float, float] | tuple[None, None]:
    """Returns the AP of the float network and of its int8 file, or stops if that has lost too much of it.

    `rounded` is that file, or the simulation of one that a toolchain will quantise.

    Without labels there is no AP. The limit then holds for AP50 against the float network's detections, since at
    stricter overlaps that figure falls far more than accuracy does.
    """
    if evaluator is None or data is None:
        logger.warning(
            "The file is not scored. That takes --data PATH, with images in which the network finds objects."
        )
        return None, None
    max_loss, has_labels, form = config.int8_max_loss, data.unlabeled is None, "simulated int8"
    if isinstance(rounded, Path):
        rounded, form = open_exported(rounded, CPU), "int8"
        if nms := rounded.info.nms:  # Both get the file's thresholds.
            evaluator = replace(evaluator, confidence=nms.confidence, nms_iou=nms.iou)
    key, name = ("AP", "AP") if has_labels else ("AP50", "agreement with the float network")
    before, after = (evaluator.evaluate(network, CPU).figures[key] or 0.0 for network in (model.network, rounded))
    images = len(evaluator.annotations)
    logger.info(f"On {images} images, {name} is {100 * before:.2f} in float and {100 * after:.2f} in {form}")
    loss, remedy = before - after, _remedy(model, target, _data_words(config, data))
    if loss > max(_NOISE, max_loss * before):
        raise UserError(
            f"In {form}, {name} falls from {100 * before:.1f} to {100 * after:.1f}, so nothing was written. {remedy}\n"
            f"To accept a loss of {loss / before:.0%}, raise int8_max_loss, which is {max_loss:g}."
        )
    if has_labels and loss > max(_NOISE, _WORTH_TRAINING * before):
        logger.warning(f"int8 loses {100 * loss:.1f} AP of {100 * before:.1f}. {remedy}")
    return (before, after) if has_labels else (None, None)


def _has_silu(model: Model) -> bool:
    return any(isinstance(layer, nn.SiLU) for layer in model.network.modules())


def _data_words(config: RunConfig, data: ExportData | None) -> list[str]:
    """Returns the flag and the path that give `train` the export's data."""
    return ["--unlabeled" if data and data.unlabeled else "--data", str(config.data_dir or "PATH")]


def _relu_remedy(model: Model, target: Target, data_words: list[str]) -> str:
    words = ["-f", "EXP", "--teacher", str(model.path), *data_words, "--target", target.name]
    words += [] if target.activation else ["act", "relu"]
    return f"Distil it into a ReLU network: yolox-distill train {shlex.join(words)}"


def _remedy(model: Model, target: Target, data_words: list[str]) -> str:
    """Returns how to get a network that loses less on this target."""
    if _has_silu(model):
        return f"Its SiLU cannot be equalised exactly. {_relu_remedy(model, target, data_words)}"
    if target.quantises_by_converter:
        return "Calibrate on images like those that are scored, and keep custom layers to those in docs/deploy.md."
    if trained_scheme(model.checkpoint):
        return "Train with --int8 for longer, by max_epoch."
    words = ["--int8", "-c", str(model.path), *data_words, "--target", target.name]
    return f"Win it back by training: yolox-distill train {shlex.join(words)}"


def time_int8(source: Source, info: ExportInfo, file: Path) -> tuple[float, float]:
    """Returns the time of a float file and of the int8 file, and says which is the faster."""
    in_float, in_int8 = int8_latencies(source, info, file)
    times = f"one image takes {in_int8:.1f} ms in int8 and {in_float:.1f} ms in float, in onnxruntime on this CPU"
    if in_int8 > in_float:
        logger.warning(f"The int8 file is slower than float: {times}. Time both on the device, with profile.")
    else:
        logger.info(f"The int8 file is faster than float: {times}")
    return in_float, in_int8
