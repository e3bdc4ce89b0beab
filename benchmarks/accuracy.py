"""The training runs behind the accuracy figures in docs/results.md.

A case takes two to eight minutes a seed on one core. Results are kept as they come, so the script can be stopped, and
several copies can run side by side on different cases.
"""

import argparse
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from loguru import logger
from measuring import DEVICE, REPOSITORY, assets

from yolox_distill.commands.train import TrainResult, train
from yolox_distill.config.options import TrainOptions, is_hub_name
from yolox_distill.distill.methods import METHODS
from yolox_distill.exp import get_exp
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inputs.evaluation import prepare_evaluation
from yolox_distill.precision import Precision
from yolox_distill.text import table
from yolox_distill.training.folder import RunFolder
from yolox_distill.trials.comparison import mean_and_spread
from yolox_distill.trials.runs import Trials

_COCO, _RESCALED, _BCCD_TEACHER = "yolox_nano_coco.pth", "yolox_nano_coco_rescaled.pth", "bccd_nano_best_ckpt.pth"


@dataclass(frozen=True)
class Case:
    """One kind of run of a starter Exp. Weights are files among the assets, hub names, or cases at seed 0."""

    data: str
    overrides: str
    seeds: int = 3
    teacher: str | None = None
    recipe: str | None = None  # None is the default one
    pretrained: str | None = _COCO
    start: str | None = None  # as -c
    starter: str = "student"
    fp16: bool = False
    labelled: int | None = None  # how many training images keep their labels
    unlabeled: bool = False  # the others serve without them

    def but(self, overrides: str = "", **changes: Any) -> "Case":
        return replace(self, overrides=f"{self.overrides} {overrides}", **changes)


_BCCD_NANO = Case("bccd", "input_size 256 max_epoch 10")
_BCCD_HALF = _BCCD_NANO.but("width 0.125 max_epoch 20")
_SHORT_HALF = _BCCD_NANO.but("width 0.125", seeds=1)
_AQUARIUM_NANO = Case("aquarium", "input_size 192 max_epoch 10")
_AQUARIUM_HALF = Case("aquarium", "input_size 256 max_epoch 20 width 0.125")
_SCRATCH = _BCCD_HALF.but(pretrained=None, teacher=_BCCD_TEACHER)
# From the start of the run without a teacher, so that the method alone makes the difference.
_AQUARIUM_TAUGHT = _AQUARIUM_HALF.but(start=_COCO, teacher="aquarium_nano_256.pth")
_RESCALED_METHODS = ("weighted_hint", "mgd", "fgd")
# Three steps an epoch, so about as many steps as on the whole split.
_FEW = _SCRATCH.but("max_epoch 170 warmup_epochs 9 no_aug_epochs 6 eval_interval 40", labelled=20)
_SHRUNK = _AQUARIUM_NANO.but("teacher_size 384")
_HUNDRED = _SHRUNK.but(seeds=1, labelled=100)
CASES = {
    # Fine-tuning
    "aquarium_nano": _AQUARIUM_NANO,
    "aquarium_nano_rescaled": _AQUARIUM_NANO.but(pretrained=_RESCALED),
    "aquarium_nano_384": _AQUARIUM_NANO.but("input_size 384", seeds=1),
    "aquarium_nano_384_rescaled": _AQUARIUM_NANO.but("input_size 384", seeds=1, pretrained=_RESCALED),
    "aquarium_teacher": _AQUARIUM_NANO.but("input_size 256 max_epoch 20", seeds=1),
    "bccd_nano": _BCCD_NANO,
    "bccd_teacher": _BCCD_NANO.but("max_epoch 20", seeds=1),
    "bccd_dense_teacher": _BCCD_NANO.but("width 0.25", seeds=1, starter="teacher"),
    # Half a nano, with and without a teacher
    "bccd_half": _BCCD_HALF,
    "bccd_half_distilled": _BCCD_HALF.but(teacher=_BCCD_TEACHER),
    "bccd_half_good_teacher": _BCCD_HALF.but(teacher="bccd_teacher"),
    "bccd_half_distilled_short": _SHORT_HALF.but(teacher=_BCCD_TEACHER, seeds=3),
    "aquarium_half": _AQUARIUM_HALF,
    "aquarium_half_distilled": _AQUARIUM_HALF.but(teacher="aquarium_teacher"),
    # The other cells of the default recipe
    "bccd_nano_weak_teacher": _BCCD_NANO.but(teacher=_BCCD_TEACHER),
    "aquarium_nano_distilled": _AQUARIUM_NANO.but(teacher="aquarium_teacher"),
    "bccd_half_short": _SHORT_HALF,
    "bccd_half_coco_hints": _SHORT_HALF.but(teacher=_COCO, recipe="backbone"),
    "bccd_nano_coco_hints": _BCCD_NANO.but(teacher=_COCO, recipe="backbone", seeds=1),
    # A teacher that sees more pixels
    "shrunk_alone": _SHRUNK,
    "shrunk_alone_long": _SHRUNK.but("max_epoch 22", seeds=1),
    "shrunk": _SHRUNK.but(teacher="aquarium_nano_384"),
    "shrunk_from_teacher": _SHRUNK.but(teacher="aquarium_nano_384", start="aquarium_nano_384", seeds=1),
    "not_shrunk": _AQUARIUM_NANO.but(teacher="aquarium_nano_384", seeds=1),
    "hundred_teacher": _HUNDRED.but("input_size 384"),
    "hundred_alone": _HUNDRED,
    "hundred_unlabeled": _HUNDRED.but(teacher="hundred_teacher", unlabeled=True),
    # The choice of a start
    "start_dense": _SHORT_HALF.but(teacher=_BCCD_TEACHER, start="bccd_dense_teacher"),
    "start_scratch": _SHORT_HALF.but(teacher=_BCCD_TEACHER, pretrained=None),
    # From scratch
    "scratch_alone": _SCRATCH.but(teacher=None),
    "scratch": _SCRATCH,
    "scratch_coco_teacher": _SCRATCH.but(teacher=_COCO, seeds=1),
    "float32": _SCRATCH.but(recipe="objectness,cwd"),
    "float16": _SCRATCH.but(recipe="objectness,cwd", fp16=True),
    **{method: _SCRATCH.but(recipe=method, seeds=1) for method in (*METHODS, "lad")},
    **{method: _SCRATCH.but(recipe=method) for method in _RESCALED_METHODS},
    **{f"aquarium_{method}": _AQUARIUM_TAUGHT.but(recipe=method) for method in _RESCALED_METHODS},
    "dinov2": _SCRATCH.but(teacher="hf:facebook/dinov2-small", seeds=1),
    "few": _FEW,
    "few_unlabeled": _FEW.but(unlabeled=True),
}


def partly_labelled(case: Case, folder: Path) -> tuple[Path, Path]:
    """Returns the data with only some of its training images, and a folder of the other training images."""
    root = (folder / f"{case.data}_{case.labelled}").absolute()
    data, raw = root / "labelled", root / "raw"
    with FileLock(f"{root}.lock"):
        if not root.exists():
            shutil.copytree(assets() / "data" / case.data, data, copy_function=shutil.copyfile)
            for part in (data, *filter(Path.is_dir, data.rglob("*"))):
                part.chmod(0o755)  # The assets may be read-only.
            raw.mkdir()
            if case.data == "bccd":
                names = (listing := data / "ImageSets/Main/train.txt").read_text().split()
                listing.write_text("\n".join(names[: case.labelled]))
                others = [data / "JPEGImages" / f"{name}.jpg" for name in names[case.labelled :]]
            else:
                # Evenly, since neighbours in this order are frames of one tank.
                images = sorted((data / "train/images").iterdir())
                kept = {images[index * len(images) // case.labelled] for index in range(case.labelled)}
                others = [image for image in images if image not in kept]
                for image in others:
                    (data / "train/labels" / f"{image.stem}.txt").unlink()
            for image in others:
                image.rename(raw / image.name)
    return data, raw


def weights(name: str, folder: Path) -> str | Path:
    if name in CASES:
        return trained(CASES[name], 0, folder)[1].best_checkpoint
    return name if is_hub_name(name) else assets() / "weights" / name


def trained(case: Case, seed: int, folder: Path) -> tuple[RunConfig, TrainResult]:
    exp = get_exp(REPOSITORY / f"exps/{case.starter}.py")
    data, raw = partly_labelled(case, folder) if case.labelled else (assets() / "data" / case.data, None)
    exp.merge(["data_num_workers", "0", "data_dir", str(data), *case.overrides.split()])
    exp.override("pretrained", case.pretrained and weights(case.pretrained, folder))
    exp.unlabeled_dir = str(raw) if case.unlabeled else None
    options = TrainOptions(
        teacher=case.teacher and weights(case.teacher, folder),
        checkpoint=Path(weights(case.start, folder)) if case.start else None,
        fp16=case.fp16,
        cache="ram",
    )
    config = RunConfig.of(exp)
    trials = Trials(config, options, folder)
    return config, train(*(trials.distilled(case.recipe, seed) if case.teacher else trials.alone(seed)))


def run(case: Case, seed: int, folder: Path) -> dict[str, Any]:
    """Returns a run's figures. The best checkpoint is chosen on val, and scored on test."""
    config, result = trained(case, seed, folder)
    test = prepare_evaluation(result.best_checkpoint, config, Precision(DEVICE), "test").scores()
    state = torch.load(RunFolder(result.folder).latest)["training"]
    return {
        "val": result.best_ap,
        "test": test.ap,
        "skipped": state["meter"]["skipped"] / state["progress"]["step"],
        "start": result.start,
        "methods": result.methods,
        "stopped_distilling": result.stopped_distilling,
    }


def report(results: list[dict]) -> str:
    rows = []
    for name in CASES:
        runs = sorted((result for result in results if result["case"] == name), key=lambda result: result["seed"])
        if runs:
            val, test = ([one[split] for one in runs] for split in ("val", "test"))
            by_seed = ", ".join(f"{100 * ap:.2f}" for ap in test)
            rows.append(
                [
                    name,
                    mean_and_spread(val),
                    mean_and_spread(test),
                    by_seed,
                    f"{max(one['skipped'] for one in runs):.1%}",
                ]
            )
    return table(["case", "val AP", "test AP", "test AP by seed", "most steps skipped"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {' '.join(CASES)}")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: each case's own, from 0")
    parser.add_argument("--output", type=Path, default=Path("YOLOX_outputs/accuracy"), metavar="FOLDER")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    torch.set_num_threads(1)
    args.output.mkdir(parents=True, exist_ok=True)
    record = args.output / "results.jsonl"
    record.touch()

    def results() -> list[dict]:
        return [json.loads(line) for line in record.read_text().splitlines()]

    for name in args.cases or CASES:
        for seed in args.seeds or range(CASES[name].seeds):
            if not any((result["case"], result["seed"]) == (name, seed) for result in results()):
                logger.info(f"Case {name}, seed {seed}")
                figures = run(CASES[name], seed, args.output)
                with record.open("a") as file:
                    print(json.dumps({"case": name, "seed": seed, **figures}), file=file)
    print(report(results()))


if __name__ == "__main__":
    main()
