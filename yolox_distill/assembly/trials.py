"""The training runs of a comparison, named so that it finds, resumes and reuses them."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from loguru import logger

from yolox_distill.assembly import first_release
from yolox_distill.assembly.inputs import changed_since, inputs_digest
from yolox_distill.assembly.lineage import Lineage
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.parts import run_folder
from yolox_distill.assembly.resolve import Plan, resolve
from yolox_distill.assembly.resume import identity
from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.data.loading.source import Size
from yolox_distill.data.splitting.partition import find_leaks
from yolox_distill.distributed import ALONE, World
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.exp.settings import setting
from yolox_distill.precision.islands import random_state_kept


class Trial(NamedTuple):
    """The arguments of `train` for one run. It resumes if it has begun, and is only read back if it has finished."""

    exp: Exp
    options: TrainOptions
    world: World
    like: Mapping[str, Any] | None


class Trials:
    """The runs of one comparison. Each is named by all that decides it, so only the very same run is ever reused."""

    def __init__(self, exp: Exp, options: TrainOptions, folder: Path, world: World = ALONE) -> None:
        self._exp, self._folder, self._world = exp, folder, world
        self._options = replace(options, resume=False, allow_changes=False)
        self._alone = replace(
            self._options,
            teacher=None,
            teacher_exp=None,
            alone=True,
            validates_like=tuple(options.teachers),
            legacy=options.legacy and bool(options.checkpoint),
        )
        self._teacher_hashes: set[str] = set()  # of the files of teachers that know the classes
        self._like: Mapping[str, Any] | None = None  # the record of a run that the first release began here
        self._split_like: Mapping[str, Any] | None = None  # that of a run which a release held other images out for
        self._teacher_size: Size | None = None
        self._inputs: dict[bool, str] = {}  # by whether there is a teacher

    def begin(self, recipe: str | None, seed: int) -> Plan:
        """Returns the plan of the first run, and settles what the others share with it."""
        exp, options = self._exp_of(recipe, seed), self._options
        self._like = self._begun_by_first_release(exp, recipe)
        if self._like:
            logger.warning(
                f"{self._folder} was begun by an earlier release, so this goes on under that release's defaults, "
                "without pretrained weights. Name another folder with -expn to compare under today's."
            )
        else:
            self._keep_released_split(recipe, seed)
        plan = self._plan(exp, options)
        self._teacher_size = setting(plan.exp, "teacher_size")
        members = zip(options.teachers, plan.teacher.members if plan.teacher else (), strict=False)
        self._teacher_hashes = {
            file_hash(Path(name)) for name, member in members if member.knows_every_class and Path(name).is_file()
        }
        if options.checkpoint and plan.data.labelled:
            self.alone(seed)  # The baseline may need `pretrained`, whose faults must show before any training.
        return plan

    def distilled(self, recipe: str | None, seed: int) -> Trial:
        """Returns the run with `recipe` as `distill`, or with the Exp's own if that is None."""
        return self._trial(self._exp_of(recipe, seed), self._options, _folder_title(recipe))

    def alone(self, seed: int) -> Trial:
        """Returns the baseline's run. It is not pruned from a teacher, even where -c or `pretrained` names one."""
        exp, options = self._exp_of(None, seed), self._alone
        if self._teacher_size:  # The same batches, shrunk alike.
            exp.override("teacher_size", self._teacher_size)
        while not self._like and self._teacher_hashes:
            start = self._plan(exp, options).start
            if start.kind != "pruned" or start.sha256 not in self._teacher_hashes:
                break
            if options.checkpoint:
                options = replace(options, checkpoint=None, legacy=False)
            else:
                exp.pretrained = None
        return self._trial(exp, options, "alone")

    def _trial(self, exp: Exp, options: TrainOptions, title: str) -> Trial:
        with_teacher = not options.alone
        if self._like:
            digest = first_release.trial_digest(exp, options, self._world.size, self._like, with_teacher=with_teacher)
        else:
            plan = self._plan(exp, options)
            if with_teacher not in self._inputs:
                self._inputs[with_teacher] = inputs_digest(plan)
            # Only what differs from the defaults, so that a release with new settings finds the old runs.
            own = {key: value for key, value in identity(plan.record).items() if value != getattr(Exp, key, None)}
            decisive = [sorted(own.items()), self._inputs[with_teacher]]
            digest = hashlib.sha256(repr(decisive).encode()).hexdigest()[:8]
        exp.override("exp_name", f"{title}_seed{exp.seed}_{self._world.gather(digest)[0]}")
        started = self._world.gather(run_folder(exp).latest.exists())[0]
        return Trial(exp, replace(options, resume=started), self._world, self._like or self._split_like)

    def _exp_of(self, recipe: str | None, seed: int) -> Exp:
        exp = checked_copy(self._exp)
        for key, value in {"seed": seed, "output_dir": self._folder, **({"distill": recipe} if recipe else {})}.items():
            exp.override(key, value)
        return exp

    def _plan(self, exp: Exp, options: TrainOptions, like: Mapping[str, Any] | None = None) -> Plan:
        """Returns a plan without showing its log, since the run itself will say the same."""
        with logger.contextualize(file_only=True), random_state_kept(options.precision().device):
            return resolve(exp, options, self._world, like or self._like or self._split_like)

    def _keep_released_split(self, recipe: str | None, seed: int) -> None:
        """Goes on with the share of train that a release held out for this run, unless train had copies of it."""
        for latest in sorted(self._folder.glob(f"{_folder_title(recipe)}_seed{seed}_*/latest_ckpt.pth")):
            self._split_like = load_checkpoint(latest).contents["run"]
            if Lineage((), self._split_like).began_as_released and not first_release.is_first_release(self._split_like):
                dataset = self._plan(self._exp_of(recipe, seed), self._options).data.labelled
                if dataset and dataset.split_names == ("train",):
                    train, val, _ = dataset.partition
                    if not find_leaks(train, {"val": val}) and self.distilled(recipe, seed).options.resume:
                        return
            self._split_like = None
            self._inputs.clear()

    def _begun_by_first_release(self, exp: Exp, recipe: str | None) -> Mapping[str, Any] | None:
        """Returns the record of this very run, if the first release began it and what it reads is still the same."""
        for latest in sorted(self._folder.glob(f"{_folder_title(recipe)}_seed{exp.seed}_*/latest_ckpt.pth")):
            record = load_checkpoint(latest).contents["run"]
            if not first_release.is_first_release(record):
                continue
            digest = first_release.trial_digest(exp, self._options, self._world.size, record, with_teacher=True)
            if latest.parent.name.endswith(digest):
                plan = self._plan(exp, self._options, record)
                is_same = all(plan.record[key] == record[key] for key in ("train_data", "val_data"))
                change = changed_since(plan, latest.stat().st_mtime) if is_same else "the labels"
                if not self._world.gather(change)[0]:
                    return record
                logger.warning(
                    f"An earlier release's runs in {self._folder} are not reused, after a change to {change}"
                )
        return None


def _folder_title(recipe: str | None) -> str:
    return re.sub(r"[^\w.=]+", "+", recipe or "distilled")[:80]
