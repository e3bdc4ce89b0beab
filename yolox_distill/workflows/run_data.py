"""All the images of a run: labelled, unlabelled and those that it is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from yolox_distill.compat.translation import HookedDataset
from yolox_distill.data.classes import distinct_names
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.holdout import hold_out_unlabeled
from yolox_distill.data.table import Annotations
from yolox_distill.data.unlabeled import read_unlabeled
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import default_data_folder
from yolox_distill.exp.hooked_data import overrides_loader_hooks
from yolox_distill.workflows.datasets import open_data, take_class_count
from yolox_distill.workflows.teacher_sources import TeacherSource
from yolox_distill.workflows.teachers import taught_classes


@dataclass(frozen=True)
class RunData:
    dataset: Dataset | None
    unlabeled: Annotations | None
    val: Annotations  # without a dataset, some of the unlabelled images

    @property
    def classes(self) -> tuple[str, ...]:
        return self.val.classes

    @property
    def labelled(self) -> Dataset | None:
        """The dataset, unless it is only there to be scored on."""
        only_scored = self.dataset and self.unlabeled and not can_train_on(self.dataset)
        return None if only_scored else self.dataset

    @property
    def figure_name(self) -> str:
        return "AP" if self.dataset else "agreement"


def names_a_dataset(exp: Exp) -> bool:
    """As a run without unlabelled images would find one, the generated sample aside."""
    has_hooks = type(exp).get_data is not Exp.get_data or overrides_loader_hooks(exp, training=True)
    in_default_place = not exp.use_sample_data and default_data_folder().is_dir()
    return bool(has_hooks or exp.data_dir is not None or exp.train_ann or exp.val_ann or in_default_place)


def open_run_data(exp: Exp, teachers: Sequence[TeacherSource]) -> RunData:
    """Sets `exp.num_classes`."""
    if exp.unlabeled_dir is None:
        if teachers and exp.was_overridden("unlabeled_share"):
            raise UserError("unlabeled_share is set, but no unlabelled images are named. Pass --unlabeled DIR.")
        dataset = open_data(exp)
        return RunData(dataset, None, dataset.for_evaluation())
    if not teachers:
        raise UserError("Only a teacher can supervise unlabelled images. Pass --teacher FILE, or drop --unlabeled.")

    folder = Path(exp.unlabeled_dir)
    if names_a_dataset(exp):
        dataset = open_data(exp)
        val = dataset.for_evaluation()
        scored = [val, *(table for split, table in dataset.tables().items() if split != "train")]
        return RunData(dataset, read_unlabeled(folder, dataset.classes, scored), val)

    classes = distinct_names(exp.class_names) if exp.class_names else taught_classes(teachers)
    take_class_count(exp, classes, "the teacher")
    unlabeled, held_out = hold_out_unlabeled(read_unlabeled(folder, classes))
    logger.info(
        f"No dataset is named, so the teacher alone teaches, on {len(unlabeled)} images. {len(held_out)} more are held "
        "out to measure agreement with it, which is not accuracy. A labelled val split in --data would give AP."
    )
    return RunData(None, unlabeled, held_out)


def can_train_on(dataset: Dataset) -> bool:
    return isinstance(dataset, HookedDataset) or "train" in dataset.split_names
