"""Settling the size at which a run's batches are built and its teacher runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from loguru import logger

from yolox_distill.assembly.parts import training_sizes
from yolox_distill.assembly.teachers import TeacherSource
from yolox_distill.data.loading.source import Size
from yolox_distill.distill.downscaling import Downscaling
from yolox_distill.distill.teachers.frozen import BaseTeacher
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.settings import is_own, setting
from yolox_distill.structures import LARGEST_STRIDE

_MUCH_LARGER = 1.5


def settle_teacher_size(
    exp: Exp, sources: Sequence[TeacherSource], teacher: BaseTeacher | None, saved: Mapping[str, Any], may_choose: bool
) -> None:
    """Sets `teacher_size` to a size that is larger than the input's, or to None.

    Unless the user gave one, a resumed run keeps its own, and a new one takes the teacher's if it `may_choose`.
    """
    if is_own(exp, "teacher_size"):
        return
    size = exp.teacher_size
    if size is None and saved and tuple(saved["settings"]["input_size"]) == exp.input_size:
        size = saved["settings"].get("teacher_size")
    elif size is None and (trained_at := _much_larger_size(exp, sources, teacher)):
        if may_choose:
            size = trained_at
        else:
            logger.info(f"The teacher was trained at a larger size. Try teacher_size {_typed(trained_at)}.")
    exp.teacher_size = None if size == exp.input_size else size
    if size is None or size == exp.input_size:
        return
    height, own = size[0], _typed(exp.input_size)
    if height <= exp.input_size[0]:
        raise UserError(f"teacher_size {_typed(size)} must be larger than input_size {own}. Raise it, or leave it out.")
    if size != (fitting := _scaled(exp.input_size, height / exp.input_size[0])):
        raise UserError(f"teacher_size must have the shape of input_size {own}. Set it to {_typed(fitting)}.")
    logger.info(
        f"Batches are built at {_typed(size)} px{' for the teacher' * bool(teacher)}, and shrunk for the student. "
        f"To do without that, set teacher_size {own}."
    )


def batch_input_size(exp: Exp) -> Size:
    """Returns the size that the training images are fitted to."""
    return setting(exp, "teacher_size") or exp.input_size


def downscaling(exp: Exp) -> Downscaling | None:
    """Returns the way from a batch to the student's input, or None where they have one size."""
    ratio = batch_input_size(exp)[0] / exp.input_size[0]
    return Downscaling({_scaled(size, ratio): size for size in training_sizes(exp)}, ratio) if ratio > 1 else None


def batch_sizes(exp: Exp) -> tuple[Size, ...]:
    """Returns the sizes that the loader draws from."""
    shrunk = downscaling(exp)
    return tuple(shrunk.student_sizes) if shrunk else training_sizes(exp)


def _much_larger_size(exp: Exp, sources: Sequence[TeacherSource], teacher: BaseTeacher | None) -> Size | None:
    """Returns the teachers' training size in the input's shape, or None unless each teacher's is much larger."""
    files = [sources[index].checkpoint for index in (teacher.predictors if teacher else ())]
    sides = [max(file.info.input_size) if file and file.info.input_size else 0 for file in files]
    ratio = min(sides, default=0) / max(exp.input_size)
    if ratio < _MUCH_LARGER:
        return None
    # Batches are scaled by the ratio of the heights, so the width follows the height once that is rounded.
    return _scaled(exp.input_size, _scaled(exp.input_size, ratio)[0] / exp.input_size[0])


def _scaled(size: Size, ratio: float) -> Size:
    height, width = (LARGEST_STRIDE * int(side * ratio / LARGEST_STRIDE + 0.5) for side in size)
    return height, width


def _typed(size: Size) -> str:
    return str(size[0]) if size[0] == size[1] else f"{size[0]},{size[1]}"
