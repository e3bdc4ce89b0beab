"""Opening a trained model from its file, with its input size and class names, and making it ready to detect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from loguru import logger
from torch import Tensor, nn

from yolox_distill.checkpoint.contents import Checkpoint, ModelInfo, load_checkpoint
from yolox_distill.checkpoint.weights import load_for_inference, read_architecture, release_size
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError
from yolox_distill.inference.exported import ExportedModel
from yolox_distill.inference.onnx_model import OnnxModel
from yolox_distill.inference.tflite_model import TfliteModel
from yolox_distill.inference.tiles import check_tile
from yolox_distill.models.blocks import fold_batch_norm
from yolox_distill.models.network import describe, to_channels_last
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import make_islands

_PROBE_SIZE = (640, 640)  # for counting the classes of a network whose size is unknown
_RUNTIMES: dict[str, type[ExportedModel]] = {".onnx": OnnxModel, ".tflite": TfliteModel}


@dataclass
class Model:
    """A trained network in eval mode, from a checkpoint or an exported file."""

    path: Path
    network: nn.Module
    recorded: ModelInfo  # what the file says about itself
    checkpoint: Checkpoint | None  # None for an exported file
    classes: Sequence[str] | None  # the names that the user or the file gave
    given_size: Size | None  # the size that the user, the file or its release gave
    tile: Size | None = None  # the network sees an image of that size in tiles of this one

    @property
    def size(self) -> Size:
        """The height and width that images are fitted to. It is never guessed, since a wrong one costs much AP."""
        if self.given_size is None:
            raise unknown_size(self.path)
        return self.given_size

    @cached_property
    def class_count(self) -> int:
        if isinstance(self.network, ExportedModel):
            return self.network.info.class_count
        return describe(self.network, self.given_size or _PROBE_SIZE).num_classes

    def class_names(self) -> tuple[str, ...] | None:
        """Returns the given class names, else COCO's for 80 classes, else None."""
        names, count = self.classes, self.class_count
        if names is not None:
            if len(names) != count:
                raise UserError(
                    f"{self.path} has {count} classes, and {len(names)} names were given. Name each, in its order."
                )
            return tuple(map(str, names))
        if count == len(COCO_CLASSES):
            logger.info(f"{self.path} has 80 nameless classes, which are taken to be COCO's")
            return COCO_CLASSES
        logger.warning(
            f"{self.path} does not name its {count} classes, so they go by number. "
            "Name them, in its order, with the override class_names (in Python, classes=[...])."
        )
        return None

    def prepare(self, precision: Precision) -> Precision:
        """Makes the network fast, in place, and returns the precision to run it under: an exported file has its own."""
        if isinstance(self.network, ExportedModel):
            return self.network.precision
        fold_batch_norm(self.network)
        to_channels_last(self.network.to(precision.device))
        return precision


def open_model(
    source: Path | Checkpoint,
    precision: Precision,
    *,
    size: Size | None = None,
    tile: Size | None = None,
    classes: Sequence[str] | None = None,
    network: nn.Module | None = None,
    legacy: bool = False,
    exp_flag: str = "-f",
) -> Model:
    """Opens an ONNX or TFLite file, a checkpoint, slim weights or a release by name, and runs no code from it.

    Args:
        precision: Matters only to an exported file, which is bound to its device when it is opened.
        size, tile, classes: Replace what the file records.
        network: A custom network, which receives the weights. By default the standard one that they imply is built.
        legacy: The weights expect normalised RGB.
        exp_flag: The flag that names a custom network's Exp, for messages.
    """
    if isinstance(source, Path) and is_exported(source):
        if network is not None:
            raise UserError(f"{source} holds its own network. Leave network= out.")
        opened = open_exported(source, precision, size, tile=tile, legacy=legacy)
        info = ModelInfo(classes=opened.info.classes, test_size=opened.info.whole_size or opened.info.size)
        classes = info.classes if classes is None else classes
        return _in_tiles(Model(source, opened, info, None, classes, size or info.test_size, opened.info.tile), tile)
    checkpoint = source if isinstance(source, Checkpoint) else load_checkpoint(source)
    remedy = f"Give {exp_flag} the Exp that trained it, with the same overrides; a standard YOLOX needs none."
    if network is None:
        network = read_architecture(checkpoint, exp_flag).build()
        remedy = f"If it is a custom network, name the Exp file that builds it with {exp_flag}."
    load_for_inference(network, checkpoint, remedy, legacy=legacy)
    info = checkpoint.info
    size = size or info.test_size or release_size(checkpoint)
    classes = info.classes if classes is None else classes
    return _in_tiles(Model(checkpoint.path, network, info, checkpoint, classes, size), tile)


def _in_tiles(model: Model, tile: Size | None) -> Model:
    model.tile = tile or model.tile
    if model.tile:
        check_tile(model.tile, model.size)
    return model


def is_exported(path: Path) -> bool:
    """Returns whether the file's ending is one that a runtime opens."""
    return path.suffix.lower() in _RUNTIMES


def open_exported(
    path: Path,
    precision: Precision,
    size: Size | None = None,
    *,
    tile: Size | None = None,
    legacy: bool = False,
    threads: int | None = None,
) -> ExportedModel:
    """Opens a file in the runtime that its ending names."""
    return _RUNTIMES[path.suffix.lower()](path, precision, size, tile=tile, legacy=legacy, threads=threads)


def unknown_size(path: Path) -> UserError:
    return UserError(
        f"{path} does not record its input size. Give the one that it was trained at with --tsize N or H,W, or its Exp "
        "with -f or -n. In Python that is test_size=, or size= in Detector.load."
    )


def fit_to_half(network: nn.Module, images: Tensor, precision: Precision) -> None:
    """Pins to float32 the layers that fail in half on these images."""

    @torch.no_grad()
    def run(trial: Precision) -> None:
        with trial.autocast():
            network(images)

    islands = make_islands(network, run, precision).islands
    if islands:
        logger.warning(island_warning(islands))


def island_warning(islands: Mapping[str, str]) -> str:
    """Returns the message about layers that now run in float32. `islands` gives each one's reason, by path."""
    (first, reason), *rest = islands.items()
    others = f", and so do {len(rest)} more layers" if rest else ""
    return f"{first} {reason}. It runs in float32 from now on{others}."
