"""Opening the dataset that a configuration names, and the augmentation and the evaluator that go with it."""

import warnings
from pathlib import Path

from loguru import logger

from yolox_distill.compat.datasets import OPENING, Opening
from yolox_distill.compat.loaders import around_zero
from yolox_distill.compat.translation import HookedDataset, HookedSplit, evaluation_split, training_split
from yolox_distill.compat.utils import get_world_size
from yolox_distill.data.dataset import Dataset, Parting, with_usual_parts
from yolox_distill.data.images import read_image
from yolox_distill.data.loading.augment import Augmentation
from yolox_distill.data.loading.source import ImageSource, Size
from yolox_distill.data.synthetic import SAMPLE_SIDE, write_sample
from yolox_distill.data.table import Annotations
from yolox_distill.distributed import usable_cores
from yolox_distill.errors import UserError, naming_the_users_line
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.exp.base import call_hook
from yolox_distill.exp.review import refuse_unsupported_hooks
from yolox_distill.exp.run_config import RunConfig

SAMPLE_FOLDER = Path("datasets/sample")
EVAL_BATCH_SIZE = 16
DATA_SETTINGS = ("data_dir", "train_ann", "val_ann", "test_ann", "use_sample_data", "class_map", "use_crowds")
EVALUATION_HOOKS = ("get_eval_dataset", "get_eval_loader", "get_evaluator")
LOADER_HOOKS = ("get_dataset", "get_data_loader", *EVALUATION_HOOKS)


@naming_the_users_line()
def open_data(config: RunConfig, *, training: bool, parted: Parting = with_usual_parts) -> tuple[Dataset, RunConfig]:
    """Returns the dataset, and the configuration with what opening it has changed, such as the sample's size.

    The dataset comes from `get_data`, or through YOLOX's loader hooks where the Exp overrides one. It is passed through
    `parted`, and so is any dataset that the hooks take their splits from.
    """
    config = config.sharing_one_exp()
    refuse_unsupported_hooks(config.exp())
    if config.data_dir is None and config.use_sample_data and not config.has_own("get_data"):
        config = _on_sample(config)
    dataset: Dataset
    if config.has_own(*(LOADER_HOOKS if training else EVALUATION_HOOKS)):
        dataset, config = _open_through_hooks(config, parted, training=training)
    else:
        dataset, config = config.exp().get_data(), config.after_hooks()
    if not isinstance(dataset, Dataset):
        raise UserError(f"get_data() returned a {type(dataset).__name__}. Return Dataset.from_records(...).")
    if config.class_map or config.use_crowds:
        dataset = dataset.relabelled(config.class_map, classes=config.class_names, use_crowds=config.use_crowds)
    return parted(dataset), config


def names_data(config: RunConfig) -> bool:
    """Returns whether the user has named a dataset, by its path or through a hook."""
    return bool(config.data_dir or config.has_own("get_data", *LOADER_HOOKS))


def runs_on_sample(config: RunConfig) -> bool:
    """Returns whether the data that was opened with this configuration is the generated sample."""
    return config.data_dir is not None and Path(config.data_dir).resolve() == SAMPLE_FOLDER.resolve()


def _on_sample(config: RunConfig) -> RunConfig:
    if not SAMPLE_FOLDER.exists():
        write_sample(SAMPLE_FOLDER)
    config = config.replaced(data_dir=SAMPLE_FOLDER)
    config = config.with_values(input_size=SAMPLE_SIDE, test_size=None, multiscale_range=0, random_size=None)
    logger.info(
        f"No dataset is named, so this runs on the generated sample in {SAMPLE_FOLDER}, at "
        f"{config.input_size[0]}x{config.input_size[1]} px. Pass --data PATH for your own."
    )
    return config


def _open_through_hooks(config: RunConfig, parted: Parting, *, training: bool) -> tuple[HookedDataset, RunConfig]:
    """Returns the dataset of YOLOX's loader hooks, and takes over the settings that they chose, but no override."""
    typed_folder = Path(folder).resolve() if (folder := config.override_or("data_dir")) else None
    classes, ranks = None if config.class_map else config.class_names, get_world_size()
    opening = Opening(classes, typed_folder, parted=parted, is_training=training)
    config = config.replaced(test_size=config.eval_size)
    exp, token = config.exp(), OPENING.set(opening)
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
    if not config.has_own("get_data_loader"):
        chosen.pop("data_num_workers", None)  # Our own hook only repeats the setting, which would then count as set.
    config = config.after_hooks().with_values(**chosen)
    return HookedDataset(train, val, opening, config.num_classes), config


def training_images(table: Annotations, dataset: Dataset | None, size: Size) -> ImageSource:
    """Returns the source of a training table's images, which the user's own code may give in place of files."""
    return (dataset.images if isinstance(dataset, HookedDataset) else ImageSource)(table, size)


def augmentation(config: RunConfig) -> Augmentation:
    return Augmentation(
        mosaic_prob=config.mosaic_prob,
        mixup_prob=config.mixup_prob if config.enable_mixup else 0.0,
        hsv_prob=config.hsv_prob,
        flip_prob=config.flip_prob,
        degrees=around_zero(config.degrees),
        translate=around_zero(config.translate),
        shear=around_zero(config.shear),
        mosaic_scale=config.mosaic_scale,
        mixup_scale=config.mixup_scale,
    )


def worker_count(config: RunConfig) -> int:
    # More than one a core only get in each other's way.
    return min(config.data_num_workers, usable_cores())


def evaluator_for(
    config: RunConfig, table: Annotations, dataset: Dataset | None, batch_size: int = EVAL_BATCH_SIZE
) -> Evaluator:
    """Returns the evaluator that scores networks on this table of the dataset."""
    # Starting workers costs more than they save on a few images.
    workers = worker_count(config) if len(table) > 256 else 0
    max_dets = config.max_dets if config.is_set("max_dets") else None
    read = dataset.read if isinstance(dataset, HookedDataset) else read_image
    thresholds = config.test_conf, config.nmsthre
    return Evaluator(table, config.eval_size, *thresholds, max_dets, batch_size, workers, config.metric, read)
