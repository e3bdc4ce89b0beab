"""Detecting objects from Python: the `Detector`, the images that it takes and the `Detections` that it returns."""

import copy
import json
import os
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor, nn

from yolox_distill.atomic import write_whole
from yolox_distill.checkpoint.contents import Checkpoint
from yolox_distill.data.images import DECODED_SUFFIXES, UNSCALED_REMEDY, is_unscaled, read_image
from yolox_distill.data.loading.source import Size, letterbox
from yolox_distill.data.unlabeled import image_files
from yolox_distill.errors import UserError
from yolox_distill.inference import BATCH_SIZE, CONFIDENCE, NMS_IOU, RECONNECT_SECONDS
from yolox_distill.inference.detections import Predict, detect_batch
from yolox_distill.inference.drawing import draw_detections, save_picture
from yolox_distill.inference.exported import ExportedModel, runs_in
from yolox_distill.inference.frames import Frame, Frames, ImageFiles
from yolox_distill.inference.opening import Model, fit_to_half, open_model
from yolox_distill.inference.sources import VIDEO_SUFFIXES, Source, is_url
from yolox_distill.inference.tiles import size_in_words
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.structures import LARGEST_STRIDE, network_input

ImageLike = str | os.PathLike[str] | NDArray[Any] | Image.Image
_EXP_FLAG = "-f (in Python, pass the network to Detector.load as network=)"


class Detection(NamedTuple):
    """One object, in plain Python values."""

    box: tuple[float, float, float, float]
    score: float
    label: int
    name: str


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one image, best first. An index gives one `Detection`; a slice, a mask or indices give several."""

    boxes: NDArray[np.float32]  # [n, 4]: x1, y1, x2, y2 in the upright image's own pixels, clipped to it
    scores: NDArray[np.float32]  # [n]
    labels: NDArray[np.int64]  # [n]: indices into `Detector.classes`
    names: tuple[str, ...]  # [n]: each object's class

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, rows: int | np.integer[Any]) -> Detection: ...

    @overload
    def __getitem__(self, rows: slice | Sequence[int] | NDArray[Any]) -> "Detections": ...

    def __getitem__(self, rows: Any) -> "Detection | Detections":
        if isinstance(rows, Integral):
            row = int(rows)
            return Detection(
                tuple(self.boxes[row].tolist()), float(self.scores[row]), int(self.labels[row]), self.names[row]
            )
        kept = np.arange(len(self))[rows]
        return Detections(
            self.boxes[kept], self.scores[kept], self.labels[kept], tuple(self.names[row] for row in kept)
        )

    def to_supervision(self) -> Any:
        """Returns a copy as `supervision.Detections`, for that library's trackers, zones and annotators."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise UserError(f"This needs {error.name}. Install it with: pip install supervision") from error
        names = {"class_name": np.array(self.names, dtype=str)}
        return supervision.Detections(
            self.boxes.copy(), confidence=self.scores.copy(), class_id=self.labels.copy(), data=names
        )

    def draw(self, image: ImageLike, *, rgb: bool = False, tags: bool = True) -> Image.Image:
        """Returns a PIL picture of the boxes on the `image` that they were found in, which a notebook shows.

        Args:
            image, rgb: As they were passed to the detector.
            tags: Writes the class and the score beside each box that has room for them.
        """
        return draw_detections(to_bgr(image, rgb=rgb), self, {one.label: one.name for one in self}, tags=tags)

    def save(
        self, path: str | os.PathLike[str], image: ImageLike | None = None, *, rgb: bool = False, tags: bool = True
    ) -> None:
        """Writes a .json file with each `Detection`, or a picture as from `draw`. An existing file is replaced.

        Args:
            path: The file. Its ending chooses the format.
            image, rgb, tags: For a picture, as for `draw`.
        """
        file = Path(path).expanduser()
        if file.suffix.lower() == ".json":
            write_whole(file, json.dumps([one._asdict() for one in self], ensure_ascii=False).encode())
        elif file.suffix.lower() not in DECODED_SUFFIXES:
            raise UserError(f"The ending of {file} chooses the format. Use .json, or a picture's such as .jpg or .png.")
        elif image is None:
            raise UserError(f"A picture needs the image that the boxes were found in: save({file.name!r}, image).")
        elif isinstance(image, str | os.PathLike) and file.resolve() == Path(image).expanduser().resolve():
            raise UserError(f"{file} is the image itself. Give the picture another name.")
        else:
            save_picture(self.draw(image, rgb=rgb, tags=tags), file)


def inside_image(
    boxes: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any], size: Sequence[int], classes: Sequence[str]
) -> Detections:
    """Returns the detections clipped to an image of this height and width, without those of which nothing is left."""
    boxes = boxes.clip(0, [size[1], size[0]] * 2).astype(np.float32)
    kept = (labels >= 0) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    labels = labels[kept].astype(np.int64)
    return Detections(boxes[kept], scores[kept].astype(np.float32), labels, tuple(classes[label] for label in labels))


@dataclass(eq=False)
class Detector:
    """A trained network with its preprocessing and NMS. Make one with `Detector.load`, and call it on images."""

    network: Predict
    classes: tuple[str, ...]
    size: Size  # the height and width that images are fitted to
    precision: Precision
    confidence: float = CONFIDENCE
    nms_iou: float = NMS_IOU
    batch_size: int = BATCH_SIZE
    class_agnostic: bool = False
    tile_size: Size | None = None

    def __post_init__(self) -> None:
        for name, share in (("confidence", self.confidence), ("nms_iou", self.nms_iou)):
            if not 0 <= share <= 1:
                raise UserError(f"{name} must be from 0 to 1, not {share!r}.")
        if self.batch_size < 1:
            raise UserError(f"batch_size must be at least 1, not {self.batch_size!r}.")
        self._has_run = False
        self.seconds = {"resizing": 0.0, "network": 0.0}  # spent so far, for the speed that `predict` reports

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
        tile_size: int | Sequence[int] | None = None,
    ) -> "Detector":
        """Opens a checkpoint, slim weights, an ONNX or TFLite file or a release by name, and runs no code from it.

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
            tile_size: Runs on overlapping tiles of this size, cut from the image once it is fitted to `size`.
        """
        precision = Precision.choose(None if device is None else str(device), fp16=fp16, bf16=bf16)
        given_size, tile = (None if one is None else _checked_size(one) for one in (size, tile_size))
        if isinstance(classes, str):
            raise UserError(f"The class names must be a list, not the text {classes!r}.")
        source = path if isinstance(path, Checkpoint) else Path(path).expanduser()
        # Building draws first weights, which must not move the caller's random numbers.
        with random_state_kept(torch.device("cpu")):
            own = copy.deepcopy(network)
            model = open_model(
                source,
                precision,
                size=given_size,
                tile=tile,
                classes=classes,
                network=own,
                legacy=legacy,
                exp_flag=_EXP_FLAG,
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
        """Returns a detector of an opened model, whose network it changes in place."""
        if isinstance(model.network, ExportedModel):
            model.network.warn_of_thresholds(confidence, nms_iou)
        size, precision = model.size, model.prepare(precision)
        names = model.class_names() or tuple(map(str, range(model.class_count)))
        return cls(model.network, names, size, precision, confidence, nms_iou, batch_size, class_agnostic, model.tile)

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

    def stream(
        self, source: str | int | os.PathLike[str], *, reconnect: float = RECONNECT_SECONDS, insecure: bool = False
    ) -> Generator[tuple[Frame, Detections], None, None]:
        """Yields each frame of a source with its detections, and keeps neither.

        A camera or a live stream goes on until the loop is left. Frames that come while the loop is busy are dropped.

        Args:
            source: A video, a folder of images, an rtsp:// or http:// URL, or a camera's number.
            reconnect: For how many seconds a camera or a stream that breaks off is tried again.
            insecure: Accepts any certificate from an https:// or rtsps:// server.
        """
        named = Source.of(source)
        if named.path and named.kind != "video":
            frames: Frames = ImageFiles(image_files(named.path) if named.kind == "folder" else [named.path])
        else:
            from yolox_distill.inference.streams import open_video  # PyAV is loaded only for video.

            frames = open_video(named, reconnect, insecure)
        with closing(frames):
            for batch in frames.batches(self.batch_size):
                yield from zip(batch, self([frame.image for frame in batch]), strict=True)

    def __repr__(self) -> str:
        size = size_in_words(self.size, self.tile_size)
        return f"Detector({len(self.classes)} classes, {size}, {runs_in(self.network, self.precision)})"

    def _detect(self, images: Sequence[Any], rgb: bool) -> list[Detections]:
        start = time.perf_counter()
        # One at a time, so that a batch of large files is never in memory at full size.
        originals = (to_bgr(image, rgb=rgb) for image in images)
        sizes, fitted = zip(*((image.shape[:2], letterbox(image, self.size)) for image in originals), strict=True)
        batch = torch.from_numpy(np.stack(fitted) if len(fitted) > 1 else fitted[0][None])
        self.seconds["resizing"] += time.perf_counter() - start
        run = partial(
            detect_batch,
            self.network,
            batch,
            sizes,
            self.precision,
            self.confidence,
            self.nms_iou,
            self.class_agnostic,
            tile=self.tile_size,
        )
        if not self._has_run:
            self._fit_to_half(batch)
            self._has_run = True
        found = run()
        if found.overflows:
            self._fit_to_half(batch)
            found = run()
        if found.overflows:
            raise UserError(
                "The network's output is not finite. Run or export it in float32; "
                "if it is so there too, its weights have diverged."
            )
        self.seconds["network"] += found.network_seconds
        return [
            inside_image(rows[:, :4], rows[:, 4], rows[:, 5], size, self.classes)
            for rows, size in zip(found.rows, sizes, strict=True)
        ]

    def _fit_to_half(self, batch: Tensor) -> None:
        if self.precision.is_half and isinstance(self.network, nn.Module):
            fit_to_half(self.network, network_input(batch.to(self.precision.device)), self.precision)


def _checked_size(size: int | Sequence[int]) -> Size:
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(isinstance(n, Integral) and n > 0 and n % LARGEST_STRIDE == 0 for n in sides):
        raise UserError(f"The size must be a multiple of {LARGEST_STRIDE}, or two for height and width, not {size!r}.")
    return int(sides[0]), int(sides[1])


def to_bgr(image: ImageLike, *, rgb: bool = False) -> NDArray[np.uint8]:
    """Returns the image as upright BGR pixels, [height, width, 3]. `rgb` states an array's order of channels."""
    if isinstance(image, str | os.PathLike):
        return _from_file(os.fspath(image))
    if isinstance(image, Image.Image):
        return _from_array(_from_pil(image), rgb=True)
    if isinstance(image, np.ndarray):
        return _from_array(image, rgb=rgb)
    hint = " cv2.imread returns None for a file that it cannot read." if image is None else ""
    raise UserError(f"An image must be a path, a NumPy array or a PIL image, not {type(image).__name__}.{hint}")


def _from_file(name: str) -> NDArray[np.uint8]:
    path = Path(name).expanduser()
    if is_url(name) or path.is_dir() or path.suffix.lower() in VIDEO_SUFFIXES:
        raise UserError(
            f"{'A URL' if is_url(name) else path} is not one image file. Loop over a video, a stream or a folder with: "
            "for frame, found in detector.stream(source)"
        )
    return read_image(str(path))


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
