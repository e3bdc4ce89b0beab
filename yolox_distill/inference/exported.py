"""What the runtimes of exported files share. Each has a small subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from loguru import logger
from torch import Tensor, nn

from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError
from yolox_distill.inference.layouts import ExportInfo, as_rows, read_output
from yolox_distill.precision import Precision


class ExportedModel(nn.Module, ABC):
    """An exported file as a module that maps a batch of images to candidates.

    `tile`, if given, must be the file's input size. So must `size`, unless images of that size are cut into tiles.
    """

    library: ClassVar[str]  # the name of the runtime
    info: ExportInfo

    def __init__(
        self,
        path: Path,
        precision: Precision,
        size: Size | None = None,
        *,
        tile: Size | None = None,
        legacy: bool = False,
        threads: int | None = None,
    ) -> None:
        super().__init__()
        if precision.is_half:
            raise UserError(
                f"{path} runs in the precision that it was exported in. Leave --fp16 and --bf16 off here; "
                "export chooses it."
            )
        if legacy:
            raise UserError(f"--legacy does not apply to {path}. Export the old weights with --legacy instead.")
        self.path, self.precision = path, precision
        # torch's count respects OMP_NUM_THREADS, which the runtimes ignore.
        self._threads = threads or torch.get_num_threads()
        self._open(tile or size)
        self._refuse_other_size(size, tile)

    @abstractmethod
    def _open(self, size: Size | None) -> None:
        """Loads the file and sets `info`. If it cannot run on the device of `precision`, that is replaced too."""

    @abstractmethod
    def _outputs(self, images: Tensor) -> list[Tensor]:
        """Returns the file's outputs in float32, for any number of images. Both are channels first."""

    @abstractmethod
    def blank_pass(self) -> tuple[Callable[[], object], int]:
        """Returns a call that runs the runtime alone on blank images, to be timed, and the number of those images."""

    @property
    def runtime(self) -> str:
        return f"{self.library}, {thread_count(self._threads)}"

    def forward(self, images: Tensor) -> Tensor:
        return read_output(self.run(images), self.info.layout, self._grid)

    def likely_candidates(self, pixels: Tensor, confidence: float) -> Tensor:
        """Returns the candidates that may reach this score, for [images, height, width, 3] in uint8.

        A score is at most its objectness, so most anchors need no decoding. The rest are chosen in NumPy, whose calls
        cost less than torch's once the network has emptied the processor's caches.
        """
        rows = self.run(pixels.permute(0, 3, 1, 2))
        if self.info.layout == "nms":
            return read_output(rows, "nms", self._grid)
        values = rows.numpy()
        # Half, since int8 may round a probability to above 1. What is not a number stays, to be reported.
        likely = np.flatnonzero(~(values[..., 4] < confidence / 2).all(axis=0))
        cells, strides = (torch.from_numpy(part.numpy()[likely]) for part in self._grid)
        return read_output(torch.from_numpy(values[:, likely]), self.info.layout, (cells, strides))

    def run(self, images: Tensor) -> Tensor:
        """Returns the file's output as rows, for any number of BGR images."""
        return as_rows(self._outputs(images.flip(1) if self.info.colour_order == "RGB" else images), self.info.layout)

    @cached_property
    def _grid(self) -> tuple[Tensor, Tensor]:
        return self.info.grid()

    def warn_of_thresholds(self, confidence: float, nms_iou: float) -> None:
        """Warns if the NMS inside the file is stricter than these default thresholds."""
        if message := self._stricter_than(confidence, nms_iou):
            logger.warning(message)

    def refuse_looser_thresholds(self, confidence: float, nms_iou: float) -> None:
        """Stops if the NMS inside the file is stricter than these thresholds, which the user asked for."""
        if message := self._stricter_than(confidence, nms_iou):
            raise UserError(message)

    def _stricter_than(self, confidence: float, nms_iou: float) -> str | None:
        """Returns a message if the file's NMS drops what these thresholds would keep, which nothing brings back."""
        own = self.info.nms
        if not (own and (confidence < own.confidence or nms_iou > own.iou)):
            return None
        return (
            f"{self.path} has its own NMS, which drops scores below {own.confidence:g} and overlaps above "
            f"{own.iou:g}. For looser thresholds, export it again."
        )

    def _refuse_other_size(self, size: Size | None, tile: Size | None) -> None:
        own = self.info.size
        takes, as_tile = f"{self.path} takes only {own[0]}x{own[1]} px", f"--tile {own[0]},{own[1]}"
        if tile not in (None, own):
            raise UserError(f"{takes}. Give {as_tile}, or export with the other --tile.")
        if size not in (None, own) and not (tile or self.info.whole_size):
            or_tiles = f" To run it on tiles of the larger image, add {as_tile}." * (
                size[0] > own[0] or size[1] > own[1]
            )
            raise UserError(f"{takes}. Leave --tsize off, or export at the other size.{or_tiles}")

    def _recorded(self, metadata: Mapping[str, str], size: Size, outputs: Sequence[Tensor]) -> ExportInfo:
        """Returns what the metadata says, if that is true of the file's input size and of its outputs."""
        try:
            info = ExportInfo.from_metadata(metadata)
            if info.size != size or not describes(info, outputs):
                raise ValueError(f"it does not describe an input of {list(size)} and an output of {shapes(outputs)}")
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"The metadata of {self.path} cannot be used ({error}). {self._export_again}") from error
        return info

    @property
    def _export_again(self) -> str:
        return f"Export the checkpoint with: yolox-distill export -c CKPT --output model{self.path.suffix.lower()}"


def describes(info: ExportInfo, outputs: Sequence[Tensor]) -> bool:
    return list(info.outputs.values()) == [output.shape[1:] for output in outputs]


def shapes(outputs: Sequence[Tensor]) -> str:
    return ", ".join(str(list(output.shape)) for output in outputs)


def thread_count(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def precision_name(network: object, precision: Precision) -> str:
    """Returns the name of the type that a network runs in. An exported file brings its own."""
    return network.info.precision if isinstance(network, ExportedModel) else precision.name


def runs_in(network: object, precision: Precision) -> str:
    """Returns the type, the device and any runtime of a network, in words."""
    where = str(precision).replace(precision.name, precision_name(network, precision), 1)
    return f"{where}, through {network.library}" if isinstance(network, ExportedModel) else where
