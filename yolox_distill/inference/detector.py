"""Detecting objects from Python."""

import copy
import os
from collections.abc import Iterable, Sequence
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor, nn

from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.weights import release_size
from yolox_distill.data.images import UNSCALED_REMEDY, is_unscaled, read_image
from yolox_distill.data.loading.source import Size, fit_scale, letterbox
from yolox_distill.errors import UserError
from yolox_distill.inference import BATCH_SIZE, CONFIDENCE, NMS_IOU
from yolox_distill.inference.detections import Detections, Predict, candidates, inside_image, select_detections
from yolox_distill.inference.onnx_model import OnnxModel, is_onnx
from yolox_distill.inference.preparing import Model, fit_to_half, with_weights
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.structures import LARGEST_STRIDE, network_input

__all__ = ["Detections", "Detector"]

ImageLike = str | os.PathLike[str] | NDArray[Any] | Image.Image
_CUSTOM_NETWORK = "-f (in Python, pass the network to Detector.load as network=)"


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
        class_agnostic: bool = False,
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
        self.class_agnostic = class_agnostic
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
        class_agnostic: bool = False,
    ) -> "Detector":
        """Opens a checkpoint, slim weights, an ONNX file or a release by name, and runs no code from it.

        Args:
            path: The file, or a release such as "yolox-s".
            device: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
            fp16, bf16: Runs under autocast in that type.
            size: The input's side, or its height and width, in place of the file's. YOLOX's checkpoints need it.
            confidence: The lowest score that is kept.
            nms_iou: The IoU above which the weaker of two boxes of a class is dropped.
            classes: The class names in order, in place of the file's.
            legacy: The weights expect normalised RGB, as before August 2021.
            network: A custom network, such as `exp.get_model()`. The weights go into a copy.
            batch_size: How many images of a list run together.
            class_agnostic: Boxes of different classes suppress each other too.
        """
        precision = Precision.choose(None if device is None else str(device), fp16=fp16, bf16=bf16)
        given_size = None if size is None else _checked_size(size)
        if isinstance(classes, str):
            raise UserError(f"The class names must be a list, not the text {classes!r}.")
        file = path.path if isinstance(path, Checkpoint) else Path(path).expanduser()
        if is_onnx(file):
            if network is not None:
                raise UserError(f"{file} holds its own network. Leave network= out.")
            model = Model.from_onnx(OnnxModel(file, precision, given_size, legacy=legacy), classes)
        else:
            checkpoint = path if isinstance(path, Checkpoint) else load_checkpoint(file)
            # Building draws first weights, which must not move the caller's random numbers.
            with random_state_kept(torch.device("cpu")):
                network = with_weights(checkpoint, copy.deepcopy(network), _CUSTOM_NETWORK, legacy=legacy)
            info = checkpoint.info
            classes = info.classes if classes is None else classes
            model = Model(
                file, network, info, checkpoint, classes, given_size or info.test_size or release_size(checkpoint)
            )
        return cls.from_model(model, precision, confidence, nms_iou, batch_size, class_agnostic)

    @classmethod
    def from_model(
        cls,
        model: Model,
        precision: Precision,
        confidence: float,
        nms_iou: float,
        batch_size: int,
        class_agnostic: bool = False,
    ) -> "Detector":
        """A detector that takes over the model's network."""
        if isinstance(model.network, OnnxModel):
            model.network.warn_of_thresholds(confidence, nms_iou)
        size, precision = model.size, model.prepare(precision)
        names = model.class_names() or tuple(map(str, range(model.class_count)))
        return cls(model.network, names, size, precision, confidence, nms_iou, batch_size, class_agnostic)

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
        # One at a time, so that a batch of large files is never in memory at full size.
        originals = (to_bgr(image, rgb=rgb) for image in images)
        sizes, fitted = zip(*((image.shape[:2], letterbox(image, self.size)) for image in originals), strict=True)
        batch = network_input(torch.from_numpy(np.stack(fitted)).to(self.precision.device))
        found = self._candidates(batch)
        if self.precision.is_half and isinstance(self._model, nn.Module) and not found.isfinite().all():
            fit_to_half(self._model, batch, self.precision)
            found = self._candidates(batch)
        if not found[..., 4].isfinite().all():
            raise UserError(
                "The network's output is not finite. Run or export it in float32; "
                "if it is so there too, its weights have diverged."
            )
        selected = select_detections(found, self.confidence, self.nms_iou, self.class_agnostic)
        return [self._in_original(rows.cpu().numpy(), size) for rows, size in zip(selected, sizes, strict=True)]

    def _candidates(self, batch: Tensor) -> Tensor:
        if not self._fits_precision and isinstance(self._model, nn.Module):
            fit_to_half(self._model, batch, self.precision)
            self._fits_precision = True
        with self.precision.autocast():
            return candidates(self._model(batch))

    def _in_original(self, rows: NDArray[Any], size: Size) -> Detections:
        return inside_image(rows[:, :4] / fit_scale(size, self.size), rows[:, 4], rows[:, 5], size, self.classes)


def _checked_size(size: int | Sequence[int]) -> Size:
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(isinstance(n, Integral) and n > 0 and n % LARGEST_STRIDE == 0 for n in sides):
        raise UserError(f"The size must be a multiple of {LARGEST_STRIDE}, or two for height and width, not {size!r}.")
    return int(sides[0]), int(sides[1])


def to_bgr(image: ImageLike, *, rgb: bool = False) -> NDArray[np.uint8]:
    """The image as upright BGR pixels, [height, width, 3]. `rgb` states an array's order of channels."""
    if isinstance(image, str | os.PathLike):
        return read_image(str(Path(image).expanduser()))
    if isinstance(image, Image.Image):
        return _from_array(_from_pil(image), rgb=True)
    if isinstance(image, np.ndarray):
        return _from_array(image, rgb=rgb)
    hint = " cv2.imread returns None for a file that it cannot read." if image is None else ""
    raise UserError(f"An image must be a path, a NumPy array or a PIL image, not {type(image).__name__}.{hint}")


def _from_pil(image: Image.Image) -> NDArray[Any]:
    if image.mode in ("I", "F"):
        raise UserError(f"A PIL image of mode {image.mode} has no fixed range. Scale it to 0 to 255, as mode L or RGB.")
    try:
        upright = ImageOps.exif_transpose(image) or image
    except OSError as error:
        raise UserError(f"The PIL image cannot be decoded: {error}. Replace its file.") from error
    if upright.mode.startswith("I;16"):
        if is_unscaled(np.asarray(upright)):
            raise UserError(f"This 16-bit image decodes nearly black or to one grey. {UNSCALED_REMEDY}")
        # As OpenCV reads such a file. Pillow's conversion would clip it to white.
        return (np.asarray(upright) >> 8).astype(np.uint8)
    return np.asarray(upright.convert("RGBA" if upright.has_transparency_data else "RGB"))


def _from_array(array: NDArray[Any], *, rgb: bool) -> NDArray[np.uint8]:
    if array.dtype != np.uint8:
        raise UserError(
            f"An image array must be uint8, from 0 to 255, not {array.dtype}. "
            "Scale it to that range, then convert it with .astype('uint8')."
        )
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UserError(
            f"An image array must be [height, width], or [height, width, 1, 3 or 4 channels], not {list(array.shape)}. "
            "Put the channels last, and pass several images as a list."
        )
    if pixels.shape[2] == 1:
        return np.repeat(pixels, 3, axis=2)
    return np.ascontiguousarray(pixels[..., 2::-1] if rgb else pixels[..., :3])
