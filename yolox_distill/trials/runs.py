"""The training runs of a comparison, named so that it finds, resumes and reuses them."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from yolox_distill.checkpoint.files import file_hash
from yolox_distill.config.options import TrainOptions
from yolox_distill.config.settings import Settings
from yolox_distill.data.draft import split_called
from yolox_distill.data.loading.source import Size
from yolox_distill.data.table import Annotations
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.evaluators.scores import NEAR_ZERO_AP
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.run.data import RunData
from yolox_distill.run.digest import inputs_digest
from yolox_distill.run.planning import Run, plan_run
from yolox_distill.run.start import Misfit


class Trial(NamedTuple):
    """The arguments of `train` for one run. It resumes if it has begun, and is only read back if it has finished."""

    config: RunConfig
    options: TrainOptions
    world: World


class Trials:
    """The runs of one comparison. Each is named by all that decides it, so only the very same run is ever reused."""

    def __init__(self, config: RunConfig, options: TrainOptions, folder: Path, world: World = ALONE) -> None:
        self._config, self._folder, self._world = config, folder, world
        self._options = replace(options, resume=False, allow_changes=False)
        self._teacher_hashes: set[str] = set()  # of the files of teachers that know the classes
        self._teacher_size: Size | None = None
        self._may_start_from_teacher = False
        self._inputs: dict[bool, str] = {}  # by whether the run is a baseline

    def begin(self, recipe: str | None, seed: int) -> Run:
        """Returns the first run, planned, and settles what the others share with it."""
        run = _planned(self._config_of(recipe, seed), self._options, self._world)
        self._teacher_size = run.config.teacher_size
        members = zip(self._options.teachers, run.teacher.members if run.teacher else (), strict=False)
        self._teacher_hashes = {
            file_hash(Path(name)) for name, member in members if member.knows_every_class and Path(name).is_file()
        }
        # -c and `pretrained None` choose the start, and a teacher near zero is never one.
        start_is_open = not self._options.checkpoint and bool(run.config.pretrained)
        is_good = bool(self._teacher_hashes) and (run.plan.teacher_ap or 0) >= NEAR_ZERO_AP
        self._may_start_from_teacher = start_is_open and is_good
        if self._options.checkpoint and run.data.labelled:
            self.alone(seed)  # The baseline may need `pretrained`, whose faults must show before any training.
        return run

    def distilled(self, recipe: str | None, seed: int) -> Trial:
        """Returns the run with `recipe` as `distill`, or with the Exp's own if that is None."""
        config, title = self._config_of(recipe, seed), re.sub(r"[^\w.=]+", "+", recipe or "distilled")[:80]
        return self._trial(config, _planned(config, self._options, self._world), title)

    def alone(self, seed: int) -> Trial:
        """Returns the baseline's run. It is not pruned from a teacher, even where -c or `pretrained` names one."""
        config, given = self._config_of(None, seed), self._options
        if self._teacher_size:  # The same batches, shrunk alike.
            config = config.replaced(teacher_size=self._teacher_size)
        options = replace(given, teacher=None, teacher_exp=None, withheld_teachers=tuple(given.teachers))
        run = _planned(config, replace(options, legacy=given.legacy and bool(given.checkpoint)), self._world)
        while run.plan.start.kind == "pruned" and run.plan.start.sha256 in self._teacher_hashes:
            config = config if run.options.checkpoint else config.replaced(pretrained=None)
            run = _planned(config, replace(options, checkpoint=None, legacy=False), self._world)
        return self._trial(config, run, "alone")

    def from_teacher(self, seed: int) -> Trial | None:
        """Returns the run that only starts from the teacher's weights, or None where there is no such run."""
        config = self._config_of(None, seed)
        if self._teacher_size:
            config = config.replaced(teacher_size=self._teacher_size)
        # Only rank 0 opens a start, so each rank first asks by itself whether this one fits.
        options = teacher_as_start(config, self._options) if self._may_start_from_teacher else None
        return self._trial(config, _planned(config, options, self._world), "from_teacher") if options else None

    def _trial(self, config: RunConfig, run: Run, title: str) -> Trial:
        if run.options.is_baseline not in self._inputs:
            self._inputs[run.options.is_baseline] = inputs_digest(run)
        # Only what differs from the defaults, so that a release with new settings finds the old runs.
        own = {key: value for key, value in run.plan.identity().items() if value != getattr(Settings, key, None)}
        decisive = [sorted(own.items()), self._inputs[run.options.is_baseline]]
        digest = self._world.gather(hashlib.sha256(repr(decisive).encode()).hexdigest()[:8])[0]
        config = config.replaced(exp_name=f"{title}_seed{config.seed}_{digest}")
        has_begun = self._world.gather(config.run_folder.latest.exists())[0]
        return Trial(config, replace(run.options, resume=has_begun), self._world)

    def _config_of(self, recipe: str | None, seed: int) -> RunConfig:
        named = {"distill": recipe} if recipe else {}
        return self._config.with_overrides({"seed": seed, "output_dir": self._folder, **named})


def teacher_as_start(config: RunConfig, options: TrainOptions) -> TrainOptions | None:
    """Returns the options that fine-tune the teacher's weights without distilling, or None if they do not fit."""
    if len(options.teachers) != 1 or not (file := Path(options.teachers[0])).is_file():
        return None
    untaught = replace(options, teacher=None, teacher_exp=None, withheld_teachers=(str(file),), checkpoint=file)
    try:
        _planned(config, untaught, ALONE)
    except Misfit:
        return None
    return untaught


def verdict_images(data: RunData, named: str | None) -> tuple[str, Annotations]:
    """Returns the split that runs are scored on, and those of its images that none of them has learnt from."""
    dataset = data.labelled
    assert dataset
    split = split_called(named) if named else "test" if data.test else "val"
    if split == "val":
        return split, data.val
    if split == "test" and data.test:
        return split if "test" in dataset.split_names else "half of val", data.test
    table = dataset.split(named or "")
    if split == "test":
        raise UserError(
            "No test image is left to score: each is a val image, or one that the teacher or the start was trained on. "
            "Give the test split other images, or leave --split out."
        )
    return "train", table


def _planned(config: RunConfig, options: TrainOptions, world: World) -> Run:
    """Returns a planned run without showing its log, since the run itself will say the same."""
    with logger.contextualize(file_only=True), random_state_kept(options.precision().device):
        return plan_run(config, options, world)
