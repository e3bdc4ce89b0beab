"""Detecting objects from Python."""

import copy
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.weights import load_for_inference, read_architecture
from yolox_distill.data.loading.source import Size, fit_scale, letterbox
from yolox_distill.errors import UserError
from yolox_distill.inference.defaults import BATCH_SIZE, CONFIDENCE, NMS_IOU
from yolox_distill.inference.onnx_model import OnnxModel, is_onnx
from yolox_distill.inference.pixels import ImageLike, to_bgr
from yolox_distill.inference.postprocess import Predict, candidates, select_detections
from yolox_distill.inference.preparing import checked_size, default_size, fit_to_half, known_classes, speed_up
from yolox_distill.models.network import describe
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.structures import network_input

__all__ = ["Detections", "Detector"]

_CUSTOM_NETWORK = "-f (in Python, pass the network to Detector.load as network=)"


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one image, best first."""

    boxes: NDArray[np.float32]  # [n, 4]: x1, y1, x2, y2 in the upright image's own pixels, clipped to it
    scores: NDArray[np.float32]  # [n]
    labels: NDArray[np.int64]  # [n]: positions in `Detector.classes`
    names: tuple[str, ...]  # [n]: each object's class

    def __len__(self) -> int:
        return len(self.scores)


class Detector:
    """A trained network with its preprocessing and NMS. Make one with `Detector.load`, and call it on images."""

    def __init__(
        self,
        model: Predict,
        classes: Sequence[str],
        size: Size,
        precision: Precision,
        confidence: float = CONFIDENCE,
        nms_iou: float = NMS_IOU,
        batch_size: int = BATCH_SIZE,
    ) -> None:
        for name, share in (("confidence", confidence), ("nms_iou", nms_iou)):
            if not 0 <= share <= 1:
                raise UserError(f"{name} must be from 0 to 1, not {share!r}.")
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, not {batch_size!r}.")
        self.classes = tuple(classes)
        self.size = size  # height and width of the network's input
        self.precision = precision
        self.confidence = confidence
        self.nms_iou = nms_iou
        self.batch_size = batch_size
        self._model = model
        self._fits_precision = not precision.is_half

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | Checkpoint,
        *,
        device: str | torch.device | None = None,
        fp16: bool = False,
        bf16: bool = False,
        size: int | Sequence[int] | None = None,
        confidence: float = CONFIDENCE,
        nms_iou: float = NMS_IOU,
        classes: Sequence[str] | None = None,
        legacy: bool = False,
        network: nn.Module | None = None,
        batch_size: int = BATCH_SIZE,
    ) -> "Detector":
        """Opens a checkpoint, slim weights, an ONNX file or a release by name, and runs no code from it.

        `size` and `classes` replace what the file records. `network` is a custom network, such as
        `exp.get_model()`; the weights are loaded into a copy. `legacy` is for weights from before August 2021.
        """
        precision = Precision.choose(None if device is None else str(device), fp16=fp16, bf16=bf16)
        chosen = None if size is None else checked_size(size)
        file = path.path if isinstance(path, Checkpoint) else Path(path).expanduser()
        model: Predict
        if is_onnx(file):
            if network is not None:
                raise UserError(f"{file} holds its own network. Leave network= out.")
            model = exported = OnnxModel(file, precision, chosen, legacy=legacy)
            exported.warn_of_thresholds(confidence, nms_iou)
            precision, chosen = exported.precision, exported.info.size
            count, recorded = exported.info.class_count, exported.info.classes
        else:
            checkpoint = path if isinstance(path, Checkpoint) else load_checkpoint(file)
            model = network = _loaded_network(checkpoint, network, legacy)
            speed_up(network, precision.device)
            chosen = chosen or checkpoint.info.test_size or default_size(file)
            count, recorded = describe(network, chosen).num_classes, checkpoint.info.classes
        names = known_classes(file, count, classes, recorded) or tuple(map(str, range(count)))
        return cls(model, names, chosen, precision, confidence, nms_iou, batch_size)

    @overload
    def __call__(self, images: ImageLike, *, rgb: bool = False) -> Detections: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, images: Iterable[ImageLike], *, rgb: bool = False) -> list[Detections]: ...

    def __call__(self, images: Any, *, rgb: bool = False) -> Detections | list[Detections]:
        """Takes a path, an array or a PIL image, or a list of them. Arrays are BGR, as from cv2, unless `rgb`."""
        if isinstance(images, str | bytes | np.ndarray | Tensor) or not isinstance(images, Iterable):
            return self._detect([images], rgb)[0]
        found, remaining = [], iter(images)
        while batch := list(islice(remaining, self.batch_size)):
            found += self._detect(batch, rgb)
        return found

    def __repr__(self) -> str:
        return f"Detector({len(self.classes)} classes, {self.size[0]}x{self.size[1]} px, {self.precision})"

    @torch.no_grad()
    def _detect(self, images: Sequence[Any], rgb: bool) -> list[Detections]:
        originals = [to_bgr(image, rgb=rgb) for image in images]
        fitted = torch.from_numpy(np.stack([letterbox(image, self.size) for image in originals]))
        batch = network_input(fitted.to(self.precision.device))
        found = self._candidates(batch)
        if self.precision.is_half and isinstance(self._model, nn.Module) and not found.isfinite().all():
            fit_to_half(self._model, batch, self.precision)
            found = self._candidates(batch)
        if not found[..., 4].isfinite().all():
            raise UserError(
                "The network's output is not finite. Run or export it in float32; "
                "if it is so there too, its weights have diverged."
            )
        selected = select_detections(found, self.confidence, self.nms_iou)
        return [self._in_original(rows.cpu().numpy(), image) for rows, image in zip(selected, originals, strict=True)]

    def _candidates(self, batch: Tensor) -> Tensor:
        if not self._fits_precision and isinstance(self._model, nn.Module):
            fit_to_half(self._model, batch, self.precision)
            self._fits_precision = True
        with self.precision.autocast():
            return candidates(self._model(batch))

    def _in_original(self, rows: NDArray[Any], image: NDArray[Any]) -> Detections:
        height, width = image.shape[:2]
        boxes = (rows[:, :4] / fit_scale((height, width), self.size)).clip(0, [width, height] * 2).astype(np.float32)
        # Nothing is left of a box that lay in the padding.
        visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        labels = rows[visible, 5].astype(np.int64)
        return Detections(boxes[visible], rows[visible, 4], labels, tuple(self.classes[label] for label in labels))


def _loaded_network(checkpoint: Checkpoint, custom: nn.Module | None, legacy: bool) -> nn.Module:
    if custom is None:
        # Building draws first weights, which must not move the caller's random numbers.
        with random_state_kept(torch.device("cpu")):
            network: nn.Module = read_architecture(checkpoint, _CUSTOM_NETWORK).build()
        remedy = f"If it is a custom network, name the Exp file that builds it with {_CUSTOM_NETWORK}."
    else:
        network, remedy = copy.deepcopy(custom), "Give it the network or the Exp that trained it, as it was set then."
    return load_for_inference(network, checkpoint, remedy, legacy=legacy)
