"""Sets `auto` against plain fine-tuning: at the size that `auto` chose, and at the largest square within the budget.

Both baselines train on whole images, and have the same `--time` for training, export and scoring. Each result is
saved as it comes, so the command can be stopped and repeated, and several can share one folder.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from measuring import assets, hardware

from yolox_distill.data.box_sizes import Aspect, aspect
from yolox_distill.data.dataset import open_dataset
from yolox_distill.exporting.budget import Budget
from yolox_distill.exporting.sizing import largest_size
from yolox_distill.exporting.targets import TARGETS
from yolox_distill.models.network import Architecture
from yolox_distill.text import table


def searched(args: argparse.Namespace, name: str, seed: int, *words: object) -> dict[str, Any]:
    """Returns the JSON of one `auto`, with the seconds that its process took."""
    name = f"{args.data.name}_{args.target}_{args.budget}_{args.time:g}_{name}_{seed}"
    file = args.output / f"{name}.json"
    if not file.exists():
        args.output.mkdir(parents=True, exist_ok=True)
        words += ("pretrained", assets() / "weights/yolox_nano_coco.pth", "seed", seed, "data_num_workers", 0)
        words += ("output_dir", args.output, "exp_name", name, "--time", args.time, "--json", file)
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "yolox_distill", "auto", args.data, *map(str, words)], check=True)
        file.write_text(json.dumps(json.loads(file.read_text()) | {"process_seconds": time.monotonic() - began}))
    result: dict[str, Any] = json.loads(file.read_text())
    return result


def largest_square(args: argparse.Namespace) -> int:
    """Returns its side. It is found once, so that every seed has the same."""
    file = args.output / f"{args.data.name}_{args.budget}_square.txt"
    if not file.exists():
        train = open_dataset(args.data).split("train")
        shapes, nano = aspect(train), Architecture(0.33, 0.25, True, len(train.classes)).build()
        squares = Aspect(np.full((1, 2), round(np.prod(shapes.typical) ** 0.5)), shapes.objects)
        size = largest_size(nano, squares, Budget.parse(args.budget), TARGETS["cpu"])
        file.write_text(str(size[0] if size else 64))
    return int(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="PATH")
    parser.add_argument("--budget", required=True)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--time", type=float, default=10, help="in minutes, for each of three runs a seed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("YOLOX_outputs/auto"), metavar="FOLDER")
    args = parser.parse_args()
    results: dict[str, list[dict[str, Any]]] = {}
    for seed in args.seeds:
        found = searched(args, "auto", seed, "--budget", args.budget, "--target", args.target)
        results.setdefault("auto", []).append(found)
        sizes = {"same_size": "{},{}".format(*found["input_size"])}
        sizes |= {"square": str(largest_square(args))} if args.target == "cpu" else {}
        for name, size in sizes.items():
            is_repeat = name == "square" and sizes["same_size"] == f"{size},{size}"
            run = "same_size" if is_repeat else name
            plain = searched(args, run, seed, "input_size", size, "crop_size", "None")
            results.setdefault(name, []).append(plain)
    print(f"{hardware()}\n{args.data}, {args.target}, within {args.budget}, in {args.time:g} min")
    rows = [
        [
            name,
            " ".join(dict.fromkeys("{}x{}".format(*run["input_size"]) for run in runs)),
            f"{100 * mean(run['ap'] for run in runs):.1f}",
            " ".join(f"{100 * run['ap']:.1f}" for run in runs),
            " ".join(f"{run['latency_ms'] or 0:.1f}" for run in runs),
            " ".join(f"{run['process_seconds'] / 60:.1f}" for run in runs),
            "; ".join(dict.fromkeys(run["winner"] for run in runs)),
        ]
        for name, runs in results.items()
    ]
    print(table(["run", "input", "AP", "by seed", "ms", "minutes", "winner"], rows))


if __name__ == "__main__":
    main()
