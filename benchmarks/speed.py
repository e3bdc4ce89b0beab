"""Each stage of training, for us and for pixeltable-yolox, in turns, on the same real images."""

import argparse
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import peer
import speed_data
import speed_training
from loguru import logger
from measuring import fresh_process, hardware
from speed_inputs import Inputs

from yolox_distill.data.loading.augment import Augmentation
from yolox_distill.data.synthetic import write_sample
from yolox_distill.text import table

# What our command line sets, here for both sides. glibc reads them when a process starts.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
_STAGES = {
    "augment_cached": partial(speed_data.augment, cached=True),
    "augment_uncached": partial(speed_data.augment, cached=False),
    "loss": speed_training.loss,
    "loss_on_mosaics": partial(speed_training.loss, recipe=Augmentation()),
    "crowded_assignment": speed_training.crowded_assignment,
    "step": speed_training.step,
    "step_options": speed_training.step_options,
    "epoch": speed_training.epoch,
    "scoring": speed_data.scoring,
    "start_up": speed_data.start_up,
}


def _measure(stage: Callable[[Inputs], speed_data.Figures], inputs: Inputs) -> speed_data.Figures:
    if inputs.with_peer:
        peer.install()
    logger.remove()
    logger.add(sys.stderr, level="WARNING", format="warning: {message}")
    return stage(inputs)


def _rows(stage: str, times: dict[str, float]) -> Iterator[list[str]]:
    for side, time in times.items():
        if side.startswith("ours"):
            row = [stage + side.removeprefix("ours").replace("_", ", ", 1), f"{1000 * time:,.1f}"]
            for theirs in map(times.get, ("peer", "tuned_peer")):
                row += [f"{1000 * theirs:,.1f}", f"{theirs / time:.2f}×"] if theirs else ["", ""]
            yield row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    parser.add_argument("--stages", nargs="+", choices=_STAGES, default=list(_STAGES))
    parser.add_argument("--compile", action="store_true", help="step_options also times the compiled step")
    parser.add_argument("--no-peer", action="store_true", help="time our side alone")
    parser.add_argument("--generated", action="store_true", help="use generated images and random weights")
    parser.add_argument("--small", action="store_true", help="only show that the stages run")
    args = parser.parse_args()
    stages = _STAGES | {"step_options": partial(speed_training.step_options, with_compile=args.compile)}

    os.environ.update(_ALLOCATOR)
    results = {"hardware": hardware(), "speedup": {}, "stages": {}}
    print(results["hardware"], flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(not args.no_peer, args.small, Path(scratch, "sample") if args.generated else None)
        if inputs.generated:
            write_sample(inputs.generated, inputs.count(205), val_images=1, side=inputs.side(640))
        for name in args.stages:
            try:
                # The gigabytes that one stage leaves on the heap would slow the next one's forked workers.
                with fresh_process() as process:
                    figures = results["stages"][name] = process.submit(_measure, stages[name], inputs).result()
            except Exception:  # The other stages are still worth having.
                print(f"{name} FAILED:\n{traceback.format_exc()}", flush=True)
                continue
            print(f"{name}: {json.dumps(figures)}", flush=True)
            for side, key in (("peer", name), ("tuned_peer", f"{name}_against_tuned")):
                if side in figures["seconds"]:
                    results["speedup"][key] = figures["seconds"][side] / figures["seconds"]["ours"]
            if args.json:
                args.json.write_text(json.dumps(results, indent=2) + "\n")

    rows = [row for name, figures in results["stages"].items() for row in _rows(name, figures["seconds"])]
    print(f"\n{table(['median', 'ours, ms', 'peer, ms', 'speed-up', 'tuned peer, ms', 'speed-up'], rows)}")
    return int(results["stages"].keys() != set(args.stages))


if __name__ == "__main__":
    sys.exit(main())
