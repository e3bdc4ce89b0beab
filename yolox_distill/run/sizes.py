"""Deciding the sizes of a run: those of multi-scale training, and the larger one at which a teacher may run."""

from loguru import logger

from yolox_distill.data.loading.source import Size
from yolox_distill.distill.downscaling import Downscaling
from yolox_distill.errors import UserError
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.run.plan import Plan
from yolox_distill.structures import LARGEST_STRIDE


def training_sizes(config: RunConfig) -> tuple[Size, ...]:
    """Returns the sizes of multi-scale training: heights in steps of 32 px, at the input's aspect ratio."""
    rows, columns = (side // LARGEST_STRIDE for side in config.input_size)
    # YOLOX's ±5 steps would reach zero on a small input.
    reach = min(config.multiscale_range, (rows - 1) // 2)
    low, high = config.random_size or (rows - reach, rows + reach)
    cells = ((height, max(height * columns // rows, 1)) for height in range(low, high + 1))
    return tuple((LARGEST_STRIDE * height, LARGEST_STRIDE * width) for height, width in cells)


def refuse_single_pixel_maps(config: RunConfig, images_at_once: int) -> None:
    if images_at_once == 1 and min(training_sizes(config)) == (32, 32) and len(training_sizes(config)) > 1:
        raise UserError("BatchNorm cannot train on one image of 32x32 px. Raise -b, or the sizes in random_size.")


def with_teacher_size(config: RunConfig, saved: Plan | None) -> RunConfig:
    """Returns the configuration with a `teacher_size` that is larger than the input's, or None.

    Unless the user gave one, a resumed run keeps its own, and a new one has none.
    """
    size = config.teacher_size
    if size is None and saved and tuple(saved.settings["input_size"]) == config.input_size:
        size = saved.settings["teacher_size"]
    if size is None or size == config.input_size:
        return config.replaced(teacher_size=None)
    height, own = size[0], _typed(config.input_size)
    if height <= config.input_size[0]:
        raise UserError(f"teacher_size {_typed(size)} must be larger than input_size {own}. Raise it, or leave it out.")
    if size != (fitting := _scaled(config.input_size, height / config.input_size[0])):
        raise UserError(f"teacher_size must have the shape of input_size {own}. Set it to {_typed(fitting)}.")
    logger.info(f"Batches are built at {_typed(size)} px, and shrunk to {own} px for the student")
    return config.replaced(teacher_size=size)


def batch_input_size(config: RunConfig) -> Size:
    """Returns the size that the training images are fitted to."""
    return config.teacher_size or config.input_size


def downscaling(config: RunConfig) -> Downscaling | None:
    """Returns the way from a batch to the student's input, or None where they have one size."""
    ratio = batch_input_size(config)[0] / config.input_size[0]
    return Downscaling({_scaled(size, ratio): size for size in training_sizes(config)}, ratio) if ratio > 1 else None


def batch_sizes(config: RunConfig) -> tuple[Size, ...]:
    """Returns the sizes that the loader draws from."""
    shrunk = downscaling(config)
    return tuple(shrunk.student_sizes) if shrunk else training_sizes(config)


def _scaled(size: Size, ratio: float) -> Size:
    height, width = (LARGEST_STRIDE * int(side * ratio / LARGEST_STRIDE + 0.5) for side in size)
    return height, width


def _typed(size: Size) -> str:
    return str(size[0]) if size[0] == size[1] else f"{size[0]},{size[1]}"
