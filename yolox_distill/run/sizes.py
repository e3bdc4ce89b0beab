"""Deciding the sizes of a run: those of multi-scale training, and the larger one at which a teacher may run."""

from loguru import logger

from yolox_distill.data.loading.source import Size
from yolox_distill.distill.downscaling import Downscaling
from yolox_distill.errors import UserError
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.run.plan import Plan
from yolox_distill.structures import LARGEST_STRIDE


def training_sizes(config: RunConfig) -> tuple[Size, ...]:
    """Returns the sizes of multi-scale training: heights in steps of 32 px, at the input's aspect ratio.

    Crops vary in scale as much as whole images would.
    """
    rows, columns = (side // LARGEST_STRIDE for side in config.input_size)
    # YOLOX's ±5 steps would reach zero on a small input.
    reach = min(config.multiscale_range, (rows - 1) // 2)
    low, high = config.random_size or (rows - reach, rows + reach)
    if config.crop_size:
        low, high = (max(round(bound * config.crop_size[0] / config.input_size[0]), 1) for bound in (low, high))
        rows, columns = (side // LARGEST_STRIDE for side in config.crop_size)
    cells = ((height, max(height * columns // rows, 1)) for height in range(low, high + 1))
    return tuple((LARGEST_STRIDE * height, LARGEST_STRIDE * width) for height, width in cells)


def check_crops_and_tiles(config: RunConfig) -> None:
    if config.is_overridden("tile_size") and config.tile_size:
        raise UserError("tile_size is for eval, predict and export. To train on parts of the images, set crop_size.")
    crop, size = config.crop_size, config.input_size
    if crop and (crop[0] > size[0] or crop[1] > size[1]):
        raise UserError(
            f"crop_size {_typed(crop)} does not fit into input_size {_typed(size)}, the size of a whole image. "
            "Lower it, raise input_size, or set crop_size None."
        )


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


def batch_crop_size(config: RunConfig) -> Size | None:
    """Returns the size of the crops that are cut from those images, so that the student gets them at its own scale."""
    crop, ratio = config.crop_size, batch_input_size(config)[0] / config.input_size[0]
    return crop and (round(crop[0] * ratio), round(crop[1] * ratio))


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
