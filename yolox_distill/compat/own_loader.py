"""A loader of the user's own, behind our `BatchLoader`."""

from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loguru import logger
from torch.nn.functional import interpolate

from yolox_distill.boxes import corners
from yolox_distill.compat.helpers import get_rank
from yolox_distill.compat.transforms import NO_NORMALISING
from yolox_distill.compat.user_code import blaming
from yolox_distill.data.batches import STEPS_PER_SIZE
from yolox_distill.data.source import Size
from yolox_distill.errors import UserError
from yolox_distill.structures import Batch, Targets

_FORM = "(images [n, 3, height, width], labels [n, boxes, 5] of class, centre and size, ...)"


class OwnLoader:
    """Runs a loader that yields YOLOX's batches, over and over, and resizes them for multi-scale training."""

    def __init__(
        self, loader: Any, class_count: int, seed: int, sizes: tuple[Size, ...], mosaic_steps: int, device: torch.device
    ) -> None:
        self.loader, self.class_count, self.seed = loader, class_count, seed
        self.sizes, self.mosaic_steps, self.device = sizes, mosaic_steps, device

    def trial_batch(self) -> Batch:
        return self._convert(next(self._batches(0)), max(self.sizes))

    def load(self, steps: range) -> Generator[Batch]:
        if steps.start and steps:
            logger.warning("The Exp's own loader starts afresh, so the data order may differ from an unbroken run's")
        close_mosaic: Callable[[], None] | None = getattr(self.loader, "close_mosaic", None)
        batches = self._batches(steps.start)
        for step in steps:
            if close_mosaic and step >= self.mosaic_steps:
                close_mosaic()
                # Workers hold copies of the dataset, and batches made ahead.
                close_mosaic, batches = None, self._batches(step)
            choice = np.random.default_rng([self.seed, step // STEPS_PER_SIZE]).integers(len(self.sizes))
            yield self._convert(next(batches), self.sizes[choice])

    def cache(self, file: Path | None) -> None:
        logger.warning("Nothing is cached, because the Exp's own loader reads the images itself")

    def fingerprint(self) -> str:
        return f"{len(self.loader)} batches of the Exp's own loader"

    def _batches(self, step: int) -> Iterator[Any]:
        np.random.seed(np.random.SeedSequence([self.seed, step, get_rank()]).generate_state(1))
        while True:
            empty = True
            try:
                with blaming():
                    for batch in self.loader:
                        empty = False
                        yield batch
            except Exception as error:
                # A worker's exception arrives as text, with the user's line in it.
                if "Original Traceback" not in str(error):
                    raise
                raise UserError(f"The Exp's own loader failed. {error}") from error
            if empty:
                raise UserError(
                    "The loader from get_data_loader() yields no batches. Return one that can be restarted."
                )

    def _convert(self, batch: Any, size: Size) -> Batch:
        pair = batch[:2] if isinstance(batch, tuple | list) else ()
        if [getattr(part, "ndim", 0) for part in pair] != [4, 3] or (pair[0].shape[1], pair[1].shape[2]) != (3, 5):
            raise UserError(f"The loader from get_data_loader() must yield {_FORM}.")
        images, labels = (torch.as_tensor(part).cpu().float() for part in pair)
        if images.min() < 0 or 0 < images.max() <= 1:
            raise UserError(f"Normalising images in the loader from get_data_loader() {NO_NORMALISING}")
        valid = (labels[..., 3:] > 0).all(dim=2)
        classes = labels[..., 0].long() * valid
        if ((classes < 0) | (classes >= self.class_count)).any():
            raise UserError(
                f"The Exp's own loader gives a class outside 0 to {self.class_count - 1}. Check num_classes."
            )
        zoom = torch.tensor([size[1] / images.shape[3], size[0] / images.shape[2]])
        boxes = corners(labels[..., 1:3] * zoom, labels[..., 3:] * zoom)
        counts = valid.sum(1).tolist()
        targets = Targets.padded(*([rows.numpy() for rows in part[valid].split(counts)] for part in (boxes, classes)))
        images = images.to(self.device)
        if images.shape[2:] != size:
            images = interpolate(images, size, mode="bilinear")
        return Batch(images.round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous(), targets).to(self.device)
