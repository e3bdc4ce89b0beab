"""YOLOX's stock datasets, read by our readers, and the base classes that users' own are written with."""

import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.data.classes import alphabetical, merged_names
from yolox_distill.data.dataset import Dataset as OpenedDataset
from yolox_distill.data.dataset import Parting, with_usual_parts
from yolox_distill.data.draft import Draft, Note, split_mentioned
from yolox_distill.data.formats.coco import find_coco_files, read_categories, read_coco
from yolox_distill.data.formats.pairing import Finder
from yolox_distill.data.formats.per_image import Unlabelled, read_entries
from yolox_distill.data.formats.text import read_lines
from yolox_distill.data.formats.tree import Tree
from yolox_distill.data.formats.voc import VOC
from yolox_distill.data.images import read_image
from yolox_distill.data.loading.source import Image, ImageSource, Size, fitted_size, resized
from yolox_distill.data.repair import validate
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.evaluators.class_evidence import in_classes
from yolox_distill.text import listed

_READING = ("pull_item", "load_anno", "read_img", "load_resized_img", "load_image")
_NEVER_CALLED = ("load_anno_from_ids", "_load_coco_annotations")


class Dataset(torch.utils.data.Dataset[Any]):
    def __init__(self, input_dimension: Size, mosaic: bool = True) -> None:
        self.input_dim = (input_dimension[0], input_dimension[1])
        self.enable_mosaic = mosaic

    @staticmethod
    def mosaic_getitem(getitem: Callable[[Any, int], Any]) -> Callable[[Any, Any], Any]:
        """Lets `__getitem__` take the (mosaic, index) pairs of YoloBatchSampler."""

        @wraps(getitem)
        def taking_pairs(self: "Dataset", key: Any) -> Any:
            if isinstance(key, tuple):
                self.enable_mosaic, key = key
            return getitem(self, key)

        return taking_pairs

    resize_getitem = mosaic_getitem  # its name in older files


class CacheDataset(Dataset):
    """A dataset that may ask for a cache. The run keeps it, so the arguments that locate YOLOX's files are unused."""

    def __init__(
        self,
        input_dimension: Size,
        num_imgs: int | None = None,
        data_dir: str | None = None,
        cache_dir_name: str | None = None,
        path_filename: object = None,
        cache: bool = False,
        cache_type: str = "ram",
    ) -> None:
        super().__init__(input_dimension)
        self.cache, self.cache_type = cache, cache_type


def cache_read_img(use_cache: bool = True) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(read_img: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(read_img)
        def uncached(self: object, index: int, use_cache: bool = use_cache) -> Any:
            return read_img(self, index)

        return uncached

    return decorate


def get_yolox_datadir() -> str:
    return os.environ.get("YOLOX_DATADIR", "datasets")


@dataclass
class Opening:
    """The state that the datasets created by one Exp's hooks share: their classes, their folder and their split."""

    classes: tuple[str, ...] | None = None
    data_dir: Path | None = None  # from the command line, which wins over a path written in a hook
    datasets: list["StockDataset"] = field(default_factory=list)
    parted: Parting = with_usual_parts
    is_training: bool = False

    def settle_classes(self) -> tuple[str, ...]:
        if not self.classes:
            self.classes = merged_names(dataset.names for dataset in self.datasets)
            if all(isinstance(dataset, VOCDetection) for dataset in self.datasets):
                self.classes = alphabetical(self.classes)
        return self.classes


OPENING: ContextVar[Opening] = ContextVar("opening")


class StockDataset(CacheDataset):
    """The base of YOLOX's datasets: an annotation table, behind the methods that subclasses and wrappers call."""

    root: Path
    names: tuple[str, ...]  # the classes of its own files
    _draft: Draft

    def __init__(self, img_size: Size, preproc: Any, cache: bool, cache_type: str) -> None:
        super().__init__(img_size, cache=cache, cache_type=cache_type)
        for name in _NEVER_CALLED:
            if hasattr(self, name):
                raise UserError(f"{type(self).__name__}.{name}() is not supported. Override pull_item and load_anno.")
        self.img_size, self.preproc = img_size, preproc
        self._opening = OPENING.get(Opening())
        self._opening.datasets.append(self)

    @cached_property
    def table(self) -> Annotations:
        return validate(self._draft, self._opening.settle_classes())

    def notes(self) -> list[Note]:
        _ = self.table  # checking the draft adds to its notes
        return list(self._draft.notes)

    def __len__(self) -> int:
        return len(self.table) if "table" in vars(self) else int(self._draft.found.sum())

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state for a worker: the table, without the draft, which cannot be pickled."""
        return vars(self) | {"table": self.table, "_draft": None, "_opening": None}

    def load_image(self, index: int) -> Image:
        return read_image(self.table.paths[index], self.table.size(index))

    def load_resized_img(self, index: int) -> Image:
        return resized(self.load_image(index), fitted_size(self.table.size(index), self.img_size))

    def read_img(self, index: int, use_cache: bool = True) -> Image:
        return self.load_resized_img(index)

    def load_anno(self, index: int) -> NDArray[Any]:
        return np.column_stack(ImageSource(self.table, self.img_size).boxes(index))

    def pull_item(self, index: int) -> tuple[Image, NDArray[Any], Size, Any]:
        return self.read_img(index), self.load_anno(index), self.table.size(index), np.array([index])

    @CacheDataset.mosaic_getitem
    def __getitem__(self, index: int) -> tuple[Any, ...]:
        image, boxes, size, number = self.pull_item(index)
        if self.preproc:
            image, boxes = self.preproc(image, boxes, self.input_dim)
        return image, boxes, size, number

    def _open_root(self, data_dir: str | os.PathLike[str]) -> Tree:
        self.root, named = Path(data_dir).expanduser().resolve(), self._opening.data_dir
        if named and not self.root.is_relative_to(named):
            logger.info(f"{type(self).__name__} reads {named}, which the command line names, in place of {data_dir}")
            self.root = named
        if not self.root.is_dir():
            raise UserError(f"There is no folder {self.root}. Pass --data PATH, or set YOLOX_DATADIR.")
        return Tree(self.root)


def is_stock(dataset: Any) -> bool:
    """Returns whether our readers give the dataset's images and boxes, with no method of the user's in between."""
    unchanged = (getattr(type(dataset), name) is getattr(StockDataset, name) for name in _READING)
    return isinstance(dataset, StockDataset) and all(unchanged)


class COCODataset(StockDataset):
    def __init__(
        self,
        data_dir: str | None = None,
        json_file: str | None = None,
        name: str = "train2017",
        img_size: Size = (416, 416),
        preproc: Any = None,
        cache: bool = False,
        cache_type: str = "ram",
    ) -> None:
        super().__init__(img_size, preproc, cache, cache_type)
        tree = self._open_root(data_dir or Path(get_yolox_datadir()) / "COCO")
        split = split_mentioned(name) or "train"
        # Our train_ann and val_ann are None until a user sets them.
        file = self.root / "annotations" / (json_file or f"instances_{split}2017.json")
        file = Path(os.path.normpath(file))
        if not file.is_file():
            file = _file_elsewhere(tree, file, json_file)
        self.data_dir, self.json_file, self.name = str(self.root), json_file, name
        self.names = read_categories(file)
        self._draft = read_coco(file, Finder(tree), [self.root / name], split)


def _file_elsewhere(tree: Tree, missing: Path, json_file: str | None) -> Path:
    """Returns the COCO file that stands for `missing` in a folder that is not laid out as COCO is, such as Roboflow's.

    That is the file at `json_file` below the folder or, for a name of COCO's own, the only file of that split.
    """
    if json_file and (tree.root / json_file).is_file():
        return tree.root / json_file
    present = [file.relative_to(tree.root) for file in find_coco_files(tree)]
    if stock := re.fullmatch(r"instances_(train|val|test)2017\.json", missing.name):
        fitting = [file for file in present if split_mentioned(str(file)) == stock[1]]
        if len(fitting) == 1:
            logger.info(f"COCODataset reads {fitting[0]}, since {tree.root} has no annotations/{missing.name}")
            return tree.root / fitting[0]
    choice = f"Name one of these in json_file: {listed(list(map(str, present)))}. Or remove" if present else "Remove"
    raise UserError(
        f"There is no annotation file {missing}. {choice} the Exp's dataset hooks, and --data reads any known format."
    )


class VOCDetection(StockDataset):
    def __init__(
        self,
        data_dir: str,
        image_sets: Any = (("2007", "trainval"), ("2012", "trainval")),
        img_size: Size = (416, 416),
        preproc: Any = None,
        *,
        dataset_name: str = "VOC0712",
        cache: bool = False,
        cache_type: str = "ram",
    ) -> None:
        super().__init__(img_size, preproc, cache, cache_type)
        tree = self._open_root(data_dir)
        self.image_set, self.name = list(image_sets), dataset_name
        entries = [entry for listing in self.image_set for entry in self._entries(listing)]
        self._draft = read_entries(tree, VOC, split_mentioned(str(self.image_set)) or "train", entries)
        self.names = alphabetical(self._draft.names)

    def _entries(self, listing: str | tuple[str, str]) -> list[Path | Unlabelled]:
        """Returns the files of one list. Many users leave out the years, and keep ImageSets/ directly in the folder."""
        year, name = ("", listing) if isinstance(listing, str) else listing
        project = self.root if (self.root / "ImageSets").is_dir() else self.root / f"VOC{year}"
        file = project / "ImageSets" / "Main" / f"{name}.txt"
        if not file.is_file():
            raise UserError(f"There is no image list {file}. Check data_dir and image_sets.")
        files = {stem: project / "Annotations" / f"{stem}.xml" for _, stem in read_lines(file, any_size=True)}
        return [xml if xml.is_file() else Unlabelled(stem, project) for stem, xml in files.items()]


class RecognisedSplit(StockDataset):
    """The dataset that an Exp's default hooks return: one split of a dataset in any format that we recognise."""

    def __init__(self, dataset: OpenedDataset, split: str, img_size: Size, preproc: Any) -> None:
        super().__init__(img_size, preproc, False, "ram")
        self.root, self.names = dataset.root, dataset.classes
        dataset = self._opening.parted(dataset)
        if split == "train" or (self._opening.is_training and "train" in dataset.split_names):
            self._own_table = dataset.for_training()[split == "val"]
        else:
            self._own_table = dataset.for_evaluation()
        self._notes = [note for _, note in dataset.notes()] if split == "train" else []

    @cached_property
    def table(self) -> Annotations:
        return in_classes(self._own_table, self._opening.settle_classes())

    def notes(self) -> list[Note]:
        return self._notes

    def __len__(self) -> int:
        return len(self._own_table)
