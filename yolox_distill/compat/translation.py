"""Translating the objects that YOLOX's loader hooks return into our dataset and settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils import data as torch_data

from yolox_distill.compat.datasets import Opening, StockDataset, VOCDetection, is_stock
from yolox_distill.compat.loaders import (
    COCOEvaluator,
    DataLoader,
    InfiniteSampler,
    MosaicDetection,
    TrainTransform,
    ValTransform,
    VOCEvaluator,
    YoloBatchSampler,
    worker_init_reset_seed,
)
from yolox_distill.compat.user_data import OwnImages, own_table, read_own_image
from yolox_distill.data.classes import distinct_names
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.draft import Layout, Note
from yolox_distill.data.images import read_image
from yolox_distill.data.loading.source import ImageSource, Size
from yolox_distill.data.relabelling import ClassMap
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import ReadImage

_WHOLE_SPLIT_SAMPLERS = (torch_data.SequentialSampler, torch_data.RandomSampler, torch_data.DistributedSampler)
_FIRST_ALL_POINTS_YEAR = "2010"


@dataclass(frozen=True)
class HookedSplit:
    """The dataset and the settings that the training hooks, or the evaluation hooks, returned."""

    dataset: Any = None
    settings: dict[str, Any] = field(default_factory=dict)
    own_loader: Any = None  # one that cannot be put as settings, and has to be run
    order_seed: int | None = None

    @property
    def wants_cache(self) -> bool:
        return getattr(self.dataset, "cache", False) is True


def training_split(loader: Any, batch_share: int) -> HookedSplit:
    if not (hasattr(loader, "__iter__") and hasattr(loader, "__len__")):
        raise UserError(f"get_data_loader() returned a {type(loader).__name__}. Return a loader with a length.")
    batches = getattr(loader, "batch_sampler", None)
    if getattr(batches, "batch_size", batch_share) != batch_share:
        raise UserError(
            f"get_data_loader() makes batches of {loader.batch_sampler.batch_size}; a device needs {batch_share}. "
            "Use its batch_size argument, divided by the world size, and set the size with -b."
        )
    if not _is_usual(loader):
        return HookedSplit(own_loader=loader)
    mosaic, batches = loader.dataset, loader.batch_sampler
    settings = {
        "input_size": mosaic.input_dim,
        "data_num_workers": loader.num_workers,
        "flip_prob": mosaic.preproc.flip_prob,
        "hsv_prob": mosaic.preproc.hsv_prob,
        "mosaic_scale": mosaic.scale,
        # The sampler's switch overrules the wrapper's with every index.
        "mosaic_prob": mosaic.mosaic_prob if batches.mosaic else 0.0,
        **{key: getattr(mosaic, key) for key in ("degrees", "translate", "shear", "enable_mixup", "mixup_prob")},
        "mixup_scale": mosaic.mixup_scale,
    }
    return HookedSplit(mosaic._dataset, settings, order_seed=batches.sampler.seed)


def evaluation_split(evaluator: Any) -> HookedSplit:
    if type(evaluator) not in (COCOEvaluator, VOCEvaluator):
        raise UserError(
            f"get_evaluator() returned a {type(evaluator).__name__}, and an evaluator of your own is not supported. "
            "Return a COCOEvaluator or a VOCEvaluator."
        )
    loader = evaluator.dataloader
    dataset = getattr(loader, "dataset", loader)
    if not hasattr(dataset, "pull_item"):
        raise UserError(f"The evaluation dataset needs pull_item(index), and {type(dataset).__name__} has none.")
    for part, usual in (
        (getattr(loader, "sampler", None), _WHOLE_SPLIT_SAMPLERS),
        (getattr(dataset, "preproc", None), (ValTransform,)),
    ):
        if part is not None and type(part) not in usual:
            raise UserError(f"{type(part).__name__} is not supported in evaluation. Use {usual[0].__name__}.")
    settings = {"test_size": evaluator.img_size, "test_conf": evaluator.confthre, "nmsthre": evaluator.nmsthre}
    if type(evaluator) is VOCEvaluator:
        year = str(dataset.image_set[-1][0]) if isinstance(dataset, VOCDetection) else ""
        settings["metric"] = "voc07" if year.isdigit() and year < _FIRST_ALL_POINTS_YEAR else "voc"
    return HookedSplit(dataset, settings)


class HookedDataset(Dataset):
    """A `Dataset` of the splits that YOLOX's loader hooks returned, which knows how their images are read."""

    def __init__(self, train: HookedSplit, val: HookedSplit, opening: Opening, class_count: int | None) -> None:
        self.training = train
        datasets = {split: side.dataset for split, side in (("train", train), ("val", val)) if side.dataset is not None}
        classes = _classes(list(datasets.values()), opening, class_count)
        root = opening.datasets[0].root if opening.datasets else Path.cwd()
        super().__init__(Layout("the Exp's own", root, {}), classes)
        self.split_names = tuple(datasets)
        self._opened = opening.datasets
        self._stock = {split: dataset for split, dataset in datasets.items() if is_stock(dataset)}
        for split, dataset in datasets.items():
            self._tables[split] = dataset.table if split in self._stock else own_table(dataset, split, classes)
        own = {split: dataset for split, dataset in datasets.items() if split not in self._stock}
        read_own = partial(read_own_image, own, len(classes))
        self.read: ReadImage = read_own if "val" in own else read_image
        self._read_own = read_own if own else None

    def notes(self) -> list[tuple[str, Note]]:
        """Returns the notes of every stock dataset, also of those inside a wrapper or a loader of the user's own."""
        val = self._stock.get("val")
        return [("val" if opened is val else "train", note) for opened in self._opened for note in opened.notes()]

    def relabelled(
        self, class_map: ClassMap | None, *, classes: Sequence[str] | None = None, use_crowds: bool = False
    ) -> Dataset:
        """Returns a copy with other labels, unless training takes them from the user's code and not from our table."""
        loader, dataset = self.training.own_loader, self.training.dataset
        if (class_map or use_crowds) and (loader is not None or (dataset is not None and "train" not in self._stock)):
            source = "the Exp's own loader" if loader is not None else f"{type(dataset).__name__}.pull_item"
            raise UserError(
                f"{'class_map' if class_map else 'use_crowds'} cannot change the labels that {source} gives. Change "
                "them there, or return the dataset from get_data() and remove the loader hooks."
            )
        return super().relabelled(class_map, classes=classes, use_crowds=use_crowds)

    def images(self, train: Annotations, size: Size) -> ImageSource:
        return ImageSource(train, size) if "train" in self._stock else OwnImages(self.training.dataset, train, size)


def _classes(datasets: list[Any], opening: Opening, class_count: int | None) -> tuple[str, ...]:
    """Returns the class names: the Exp's, else those of a user's dataset, else the files', else numbers."""
    declared = (getattr(dataset, key, None) for dataset in datasets for key in ("class_names", "classes", "_classes"))
    names = next((names for names in declared if isinstance(names, tuple | list) and names), ())
    opening.classes = opening.classes or distinct_names(names)
    opening.datasets += [
        dataset for dataset in datasets if isinstance(dataset, StockDataset) and dataset not in opening.datasets
    ]
    for dataset in opening.datasets:
        dataset._opening = opening
    classes = opening.settle_classes() or tuple(map(str, range(class_count or 0)))
    if not classes:
        raise UserError(f"{type(datasets[0]).__name__} does not name its classes. Set class_names or num_classes.")
    return classes


def _is_usual(loader: Any) -> bool:
    return (
        type(loader) in (DataLoader, torch_data.DataLoader)
        and loader.collate_fn is torch_data.default_collate
        and loader.worker_init_fn in (None, worker_init_reset_seed)
        and type(loader.dataset) is MosaicDetection
        and type(loader.dataset.preproc) is TrainTransform
        and type(batches := loader.batch_sampler) is YoloBatchSampler
        and type(sampler := batches.sampler) is InfiniteSampler
        and sampler.shuffle
        and sampler.size == len(loader.dataset)
    )
