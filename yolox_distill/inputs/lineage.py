"""The images that trained weights have learnt from, which no score of theirs or of their students may count."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.config.options import TrainOptions
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.loading.source import fingerprint
from yolox_distill.data.splitting.history import ImageHistory, learnt_by_any
from yolox_distill.data.splitting.partition import Images, find_leaks
from yolox_distill.data.splitting.released import released_train_and_val
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inference.exported import ExportedModel
from yolox_distill.inference.opening import Model

Record = Mapping[str, Any]


def run_record(checkpoint: Checkpoint | None) -> Record:
    """Returns what a checkpoint says about its run, or slim weights about their images. Foreign ones say nothing."""
    if not (checkpoint and checkpoint.is_ours):
        return {}
    return {"classes": checkpoint.info.classes} | (
        checkpoint.contents.get("run") or {"held_out": checkpoint.info.held_out}
    )


def model_record(model: Model) -> Record:
    """Returns the same for a checkpoint or an exported file."""
    if isinstance(model.network, ExportedModel):
        return {"held_out": model.network.info.held_out}
    return run_record(model.checkpoint)


def held_out_of(checkpoint: Checkpoint | None) -> str | None:
    """Returns what an export keeps of a history: the images that its run held out of train, which may be none.

    None stands for those that a run without a history held out.
    """
    record = run_record(checkpoint)
    return record.get("held_out") if record else ""


def trained_weights(
    config: RunConfig, options: TrainOptions, teachers: Iterable[Checkpoint | None], resumed: Checkpoint | None
) -> list[Record]:
    """Returns the records of all the weights that a run may learn from: its teachers, and its start or its own past."""
    start = None if resumed else options.checkpoint or config.pretrained
    files = [Path(name).expanduser() for name in (start, *(options.withheld_teachers or ())) if name]
    return list(map(run_record, [*teachers, resumed, *(load_checkpoint(file) for file in files if file.is_file())]))


@dataclass(frozen=True)
class Lineage:
    """The records of the weights behind a network."""

    records: Sequence[Record]
    # Where a run goes on with the split that its release made: the fingerprints of the tables that it trained on.
    released_train_data: str | None = None
    may_change: bool = False  # as with --allow-changes

    def keeps(self, as_released: Annotations) -> bool:
        """Returns whether the run goes on with these images, which its release would have trained it on."""
        trained = self.released_train_data
        return trained is not None and (not self.may_change or _is_among(as_released, trained))

    def parted(self, dataset: Dataset) -> Dataset:
        """Returns the dataset, set to validate on nothing that these weights have learnt."""
        dataset = dataset.with_histories(self.histories(dataset))
        released = _released_tables(dataset) if self.released_train_data else None
        return dataset.parted_as_released() if released and self.keeps(released[0]) else dataset

    def histories(self, dataset: Dataset | None) -> list[ImageHistory]:
        """Returns the histories that are recorded, and what this dataset shows of the other weights'."""
        histories = [ImageHistory.of_record(record["images"]) for record in self.records if "images" in record]
        others = [record for record in self.records if record and "images" not in record]
        if dataset and "train" in dataset.split_names:
            with suppress(UserError):  # Then no run was made on it, and scoring needs no train split.
                histories += filter(None, [_inferred_history(record, dataset) for record in others])
        return histories

    def record(
        self, learnt: Sequence[Images], val: Images, dataset: Dataset | None, as_released: bool
    ) -> dict[str, Any]:
        """Returns the part of a run's record that says which images it has."""
        inherited = dataset.histories if dataset else self.histories(None)
        test = dataset.partition.test if dataset and "train" in dataset.split_names else None
        scored = [val, test] if test else [val]
        files = {"train_files": _files_digest(learnt), "val_files": _files_digest([val])}
        if dataset and inherited:
            # As the very files, since among all that is inherited their pictures may no longer be recognised.
            given = [dataset.images_of(table) for split, table in dataset.tables().items() if split != "train"]
            learnt = [*learnt, *(one.where(learnt_by_any(inherited, one.signatures)) for one in given)]
        if not as_released:
            history = ImageHistory.of([one.signatures for one in learnt], [one.signatures for one in scored], inherited)
        else:
            history = _history(learnt, scored, inherited)
            if count := history.has_learnt(val.signatures).sum():
                logger.warning(
                    f"This run goes on with the split that it began with, and has learnt {count} of its {len(val)} "
                    "validation images. That flatters its AP: take the figure from `eval`, which leaves them out."
                )
        is_held_out = dataset and "val" not in dataset.split_names
        files["held_out"] = _short_digests(val).tobytes().hex() if is_held_out else ""
        return {"images": history.as_record(), "released_split": as_released, **files}


def _history(
    learnt: Sequence[Images], scored: Sequence[Images], inherited: Sequence[ImageHistory] = ()
) -> ImageHistory:
    """Returns the history of a run that may have learnt from copies of its scored images."""
    known, unseen = list(learnt), []
    for images in scored:
        is_copy = images.marked([leak.row for part in learnt for leak in find_leaks(images, {"train": part})])
        known.append(images.where(is_copy))
        unseen.append(images.where(~is_copy))
    return ImageHistory.of([one.signatures for one in known], [one.signatures for one in unseen], inherited)


def _inferred_history(record: Record, dataset: Dataset) -> ImageHistory | None:
    """Returns what an export, or a checkpoint without a history, has learnt of this dataset, as far as that shows."""
    is_export, has_val = "train_data" not in record, "val" in dataset.split_names
    if is_export and (has_val or record["held_out"] == ""):
        return None
    tables = dataset.tables()
    given = [table for split, table in tables.items() if split != "train"]
    train, val = released_train_and_val({"train": tables["train"]})
    for learnt, scored in ((tables["train"], given), (train, [val, *given])):
        if _is_among(learnt, record.get("train_data", "")):
            return _history([dataset.images_of(learnt)], list(map(dataset.images_of, scored)))
    if has_val or set(record.get("classes") or dataset.classes).isdisjoint(dataset.classes):
        return None
    # With the data's classes, it may well be of an earlier state of this dataset.
    images = dataset.images_of(tables["train"])
    if held_out := record.get("held_out"):
        is_held = np.isin(_short_digests(images), np.frombuffer(bytes.fromhex(held_out), "<u4"))
    else:
        is_held = np.isin(list(images.table.paths), list(val.paths))
    if not is_held.any():
        return None
    unseen = [images.where(is_held), *map(dataset.images_of, given)]
    return ImageHistory.of([images.where(~is_held).signatures], [one.signatures for one in unseen])


def _short_digests(images: Images) -> NDArray[np.uint32]:
    return images.signatures.digests.astype("<u4")


def _released_tables(dataset: Dataset) -> tuple[Annotations, Annotations] | None:
    with suppress(UserError):  # Then no run was made on it, and scoring needs no train split.
        if "train" in dataset.split_names:
            return released_train_and_val(dataset.tables())
    return None


def _is_among(table: Annotations, fingerprints: str) -> bool:
    return fingerprint(table) in fingerprints.split(" and ")


def _files_digest(parts: Iterable[Images]) -> str:
    """Returns a text that changes with an image's file or a box's marks."""
    digest = hashlib.sha256()
    for images in parts:
        # Not the images that a user's code gives, which it may draw at random.
        files = [row for row in range(len(images)) if images.signatures.is_file(row)]
        for array in (images.signatures.digests[files], images.table.crowd, images.table.difficult):
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]
