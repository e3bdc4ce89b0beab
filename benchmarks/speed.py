"""Each stage of training, for us and for pixeltable-yolox, in turns, on the same real images."""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peer
import speed_data
import speed_training
from loguru import logger
from measuring import fresh_process, hardware

from yolox_distill.data.loading.augment import Augmentation
from yolox_distill.text import table

# What docs/performance.md advises. glibc reads them when a process starts.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def _measure(stage: Callable[[], speed_data.Figures]) -> speed_data.Figures:
    peer.install()
    for name in _ALLOCATOR:
        del os.environ[name]  # The peer's processes run as it ships.
    logger.remove()
    return stage()


def main() -> None:
    stages = {
        "augment_cached": partial(speed_data.augment, cached=True),
        "augment_uncached": partial(speed_data.augment, cached=False),
        "loss": speed_training.loss,
        "loss_on_mosaics": partial(speed_training.loss, Augmentation()),
        "crowded_assignment": speed_training.crowded_assignment,
        "step": speed_training.step,
        "epoch": speed_training.epoch,
        "scoring": speed_data.scoring,
        "start_up": speed_data.start_up,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    parser.add_argument("--stages", nargs="+", choices=stages, default=list(stages))
    parser.add_argument("--compile", action="store_true", help="also time the compiled step; adds minutes")
    args = parser.parse_args()
    stages["step"] = partial(speed_training.step, args.compile)

    os.environ.update(_ALLOCATOR)
    results = {"hardware": hardware(), "speedup": {}, "stages": {}}
    print(results["hardware"])
    for name in args.stages:
        # The gigabytes that one stage leaves on the heap would slow the next one's forked workers.
        with fresh_process() as process:
            figures = results["stages"][name] = process.submit(_measure, stages[name]).result()
        print(f"{name}: {json.dumps(figures)}", flush=True)
        if "peer" in figures["seconds"]:
            results["speedup"][name] = figures["seconds"]["peer"] / figures["seconds"]["ours"]
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")

    rows = []
    for name, ratio in results["speedup"].items():
        times = results["stages"][name]["seconds"]
        rows.append([name, f"{1000 * times['ours']:,.1f}", f"{1000 * times['peer']:,.1f}", f"{ratio:.2f}×"])
    print(f"\n{table(['median', 'ours, ms', 'peer, ms', 'speed-up'], rows)}")


if __name__ == "__main__":
    main()
