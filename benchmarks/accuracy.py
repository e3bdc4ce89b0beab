"""The training runs behind docs/distillation.md and docs/precision.md.

A case takes about three minutes a seed on one core. Results are kept as they come, so the script can be
stopped, and several copies can run side by side on different cases.
"""

import argparse
import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from filelock import FileLock
from loguru import logger
from measuring import DEVICE, REPOSITORY, assets

from yolox_distill.assembly.options import TrainOptions, is_hub_name
from yolox_distill.distill.methods import METHODS
from yolox_distill.exp import Exp, get_exp
from yolox_distill.precision import Precision
from yolox_distill.text import table
from yolox_distill.training.folder import RunFolder
from yolox_distill.workflows.compare import run_trial
from yolox_distill.workflows.comparison import mean_and_spread
from yolox_distill.workflows.evaluate import prepare_evaluation
from yolox_distill.workflows.train import TrainResult

_SETTING = "input_size 256 width 0.125 max_epoch 20 data_num_workers 0 teacher_check_images 0"
_COCO_WEIGHTS, _BCCD_WEIGHTS = "yolox_nano_coco.pth", "bccd_nano_best_ckpt.pth"


@dataclass(frozen=True)
class Case:
    recipe: str | None = None  # None trains the student alone
    overrides: str = ""
    seeds: int = 1
    teachers: tuple[str, ...] = (_BCCD_WEIGHTS,)  # weights among the assets, hub names, or cases at seed 0
    start: str | None = None
    fp16: bool = False
    labelled: int | None = None  # how many training images keep their labels
    unlabeled: bool = False  # the others serve without them


_DEFAULT = Case("default", seeds=3)
_TRAINED = Case(overrides="width 0.25 max_epoch 15", start=_COCO_WEIGHTS)
# Three steps an epoch, so about as many steps as on the whole split.
_FEW = replace(_DEFAULT, overrides="max_epoch 170 warmup_epochs 9 no_aug_epochs 6 eval_interval 40", labelled=20)
_FEW_TEACHER = "width 0.25 max_epoch 100 warmup_epochs 9 no_aug_epochs 6 eval_interval 40"
CASES = {
    "alone": Case(seeds=3),
    "default": _DEFAULT,
    "float32": Case("objectness,cwd", seeds=3),
    "float16": Case("objectness,cwd", seeds=3, fp16=True),
    "alone_sgd": Case(overrides="optimizer_name sgd weight_decay 0.0005 basic_lr_per_img 0.00625"),
    **{f"alone_rate_{rate}": Case(overrides=f"basic_lr_per_img {rate / 8}") for rate in (0.01, 0.02, 0.08)},
    "alone_less_decay": Case(overrides="weight_decay 0.01 warmup_epochs 2"),
    "alone_always_mosaic": Case(overrides="basic_lr_per_img 0.0025 mosaic_prob 1"),
    "sgd": Case("objectness,cwd", "optimizer_name sgd weight_decay 0.0005 basic_lr_per_img 0.00625"),
    **{method: Case(method) for method in (*METHODS, "lad")},
    **{recipe: Case(recipe) for recipe in ("objectness,pkd", "objectness,cwd,lad", "objectness=4,cwd=8")},
    "objectness,backbone,lad": Case("objectness,backbone,lad", seeds=3),
    "cosine": Case("objectness,cwd", "distill_schedule cosine"),
    "held_share": Case("objectness,cwd", "distill_share 0.6 distill_share_interval 20"),
    "trained_alone": _TRAINED,
    "trained_default": replace(_TRAINED, recipe=_DEFAULT.recipe),
    "trained_all": replace(_TRAINED, recipe=",".join(Exp.distill)),
    "long_alone": Case(overrides="max_epoch 60"),
    "long_default": Case(_DEFAULT.recipe, "max_epoch 60"),
    "coco_teacher": replace(_DEFAULT, seeds=1, teachers=(_COCO_WEIGHTS,)),
    "coco_teacher_cwd": Case("cwd", seeds=2, teachers=(_COCO_WEIGHTS,)),
    "same_time_alone": Case(overrides="max_epoch 38"),
    "dinov2": replace(_DEFAULT, seeds=1, teachers=("hf:facebook/dinov2-small",)),
    "better_teacher": replace(_DEFAULT, seeds=1, teachers=("trained_alone",)),
    "two_teachers": replace(_DEFAULT, seeds=1, teachers=("trained_alone", _BCCD_WEIGHTS)),
    "few": _FEW,
    "few_unlabeled": replace(_FEW, unlabeled=True),
    "few_teacher": Case(overrides=_FEW_TEACHER, start=_COCO_WEIGHTS, labelled=20),
    "few_own": replace(_FEW, seeds=1, teachers=("few_teacher",)),
    "few_own_unlabeled": replace(_FEW, seeds=1, teachers=("few_teacher",), unlabeled=True),
}


def partly_labelled(count: int, folder: Path) -> tuple[Path, Path]:
    """BCCD with the labels of its first `count` training images, and a folder of the other training images."""
    bccd, root = assets() / "data/bccd", (folder / f"bccd_{count}").absolute()
    data, raw = root / "labelled", root / "raw"
    with FileLock(f"{root}.lock"):
        if not root.exists():
            names = (bccd / "ImageSets/Main/train.txt").read_text().split()
            (data / "ImageSets/Main").mkdir(parents=True)
            (data / "ImageSets/Main/train.txt").write_text("\n".join(names[:count]))
            for part in ("Annotations", "JPEGImages", "ImageSets/Main/val.txt", "ImageSets/Main/test.txt"):
                (data / part).symlink_to(bccd / part)
            raw.mkdir()
            for name in names[count:]:
                (raw / f"{name}.jpg").symlink_to(bccd / "JPEGImages" / f"{name}.jpg")
    return data, raw


def teacher(name: str, folder: Path) -> str | Path:
    if name in CASES:
        return trained(CASES[name], 0, folder)[1].best_checkpoint
    return name if is_hub_name(name) else assets() / "weights" / name


def trained(case: Case, seed: int, folder: Path) -> tuple[Exp, TrainResult]:
    exp, weights = get_exp(REPOSITORY / "exps/student.py"), assets() / "weights"
    data, raw = partly_labelled(case.labelled, folder) if case.labelled else (assets() / "data/bccd", None)
    exp.merge([*_SETTING.split(), "data_dir", str(data), *case.overrides.split()])
    exp.unlabeled_dir = str(raw) if case.unlabeled else None
    options = TrainOptions(
        teacher=[teacher(name, folder) for name in case.teachers] if case.recipe else None,
        checkpoint=weights / case.start if case.start else None,
        fp16=case.fp16,
        cache="ram",
    )
    return exp, run_trial(exp, options, folder, None if case.recipe == "default" else case.recipe, seed)


def run(case: Case, seed: int, folder: Path) -> dict[str, float]:
    """The best checkpoint is chosen on val, and scored on test."""
    exp, result = trained(case, seed, folder)
    test = prepare_evaluation(result.best_checkpoint, exp, Precision(DEVICE), "test").scores()
    state = torch.load(RunFolder(result.folder).latest)["training"]
    return {"val": result.best_ap, "test": test.ap, "skipped": state["meter"]["skipped"] / state["progress"]["step"]}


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
