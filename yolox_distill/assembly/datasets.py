"""Opening the dataset that an Exp names: by `get_data`, through YOLOX's loader hooks, or the generated sample."""

import warnings
from pathlib import Path

from loguru import logger

from yolox_distill.assembly.parts import set_unless_overridden
from yolox_distill.compat.datasets import OPENING, Opening
from yolox_distill.compat.helpers import get_world_size
from yolox_distill.compat.translation import HookedDataset, HookedSplit, evaluation_split, training_split
from yolox_distill.data.dataset import Dataset, Parting, with_usual_parts
from yolox_distill.data.images import read_image
from yolox_distill.data.synthetic import SAMPLE_SIDE, write_sample
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import ReadImage
from yolox_distill.exp.base import Exp, call_hook, has_own
from yolox_distill.exp.review import refuse_unsupported_hooks
from yolox_distill.exp.settings import setting
from yolox_distill.text import listed
from yolox_distill.user_code import naming_the_users_line

SAMPLE_FOLDER = Path("datasets/sample")
_EVALUATION_HOOKS = ("get_eval_dataset", "get_eval_loader", "get_evaluator")
_TRAINING_HOOKS = ("get_dataset", "get_data_loader")


def open_data(exp: Exp, parted: Parting = with_usual_parts) -> Dataset:
    """Returns the Exp's dataset, to train on. Sets `exp.num_classes` from it."""
    dataset = find_data(exp, training=True, parted=parted)
    take_class_count(exp, dataset.classes, str(dataset.root))
    return dataset


def take_class_count(exp: Exp, classes: tuple[str, ...], owner: str) -> None:
    if exp.num_classes not in (None, len(classes)):
        raise UserError(
            f"num_classes is {exp.num_classes}, but {owner} has {len(classes)} classes: {listed(classes)}. "
            "Remove num_classes, or list the classes in class_names; class_map drops, merges and renames them."
        )
    exp.num_classes = len(classes)


@naming_the_users_line()
def find_data(exp: Exp, *, training: bool, parted: Parting = with_usual_parts) -> Dataset:
    """Returns the dataset from `get_data`, or through YOLOX's loader hooks where the Exp overrides one.

    It is passed through `parted`, and so is any dataset that the hooks take their splits from.
    """
    refuse_unsupported_hooks(exp)
    if exp.data_dir is None and exp.use_sample_data and not has_own(exp, "get_data"):
        _use_sample(exp)
    has_hooks = overrides_loader_hooks(exp, training=training)
    dataset = open_through_hooks(exp, parted, training=training) if has_hooks else exp.get_data()
    if not isinstance(dataset, Dataset):
        raise UserError(f"get_data() returned a {type(dataset).__name__}. Return Dataset.from_records(...).")
    if setting(exp, "class_map") or exp.use_crowds:
        dataset = dataset.relabelled(setting(exp, "class_map"), classes=exp.class_names, use_crowds=exp.use_crowds)
    return parted(dataset)


def runs_on_sample(exp: Exp) -> bool:
    """Returns whether the data that was opened for this Exp is the generated sample."""
    return exp.data_dir is not None and Path(exp.data_dir).resolve() == SAMPLE_FOLDER.resolve()


def image_reader(dataset: Dataset | None) -> ReadImage:
    """Returns the function that reads the images to score."""
    return dataset.read if isinstance(dataset, HookedDataset) else read_image


def _use_sample(exp: Exp) -> None:
    if not SAMPLE_FOLDER.exists():
        write_sample(SAMPLE_FOLDER)
    exp.data_dir = str(SAMPLE_FOLDER)
    small = {
        "input_size": (SAMPLE_SIDE, SAMPLE_SIDE),
        "test_size": None,
        "multiscale_range": 0,
        "random_size": None,
    }
    set_unless_overridden(exp, small)
    logger.info(
        f"No dataset is named, so this runs on the generated sample in {SAMPLE_FOLDER}, at "
        f"{exp.input_size[0]}x{exp.input_size[1]} px. Pass --data PATH for your own."
    )


def overrides_loader_hooks(exp: Exp, *, training: bool) -> bool:
    return has_own(exp, *_EVALUATION_HOOKS, *(_TRAINING_HOOKS if training else ()))


def open_through_hooks(exp: Exp, parted: Parting, *, training: bool) -> HookedDataset:
    """Returns the dataset of YOLOX's loader hooks, and takes over the settings that they chose, but no override."""
    typed_folder = Path(exp.data_dir).resolve() if exp.data_dir and exp.was_overridden("data_dir") else None
    classes, ranks = None if setting(exp, "class_map") else exp.class_names, get_world_size()
    opening = Opening(classes, typed_folder, parted=parted, is_training=training)
    exp.test_size = exp.test_size or exp.input_size
    token = OPENING.set(opening)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            train = HookedSplit()
            if training:
                loader = call_hook(exp.get_data_loader, exp.batch_size, ranks > 1, no_aug=False, cache_img=None)
                train = training_split(loader, exp.batch_size // ranks)
            val = evaluation_split(call_hook(exp.get_evaluator, exp.batch_size, ranks > 1, testdev=False, legacy=False))
    finally:
        OPENING.reset(token)
    if train.wants_cache and getattr(train.dataset, "cache_type", "ram") != "ram":
        raise UserError("A dataset's cache_type other than 'ram' is not supported. Pass --cache disk instead.")
    chosen = train.settings | val.settings
    if not has_own(exp, "get_data_loader"):
        chosen.pop("data_num_workers", None)  # Our own hook only repeats the setting, which would then count as set.
    set_unless_overridden(exp, chosen)
    exp.check()
    return HookedDataset(train, val, opening, exp.num_classes)
