"""Long-run promises, on real processes: SIGKILL at random moments, and flat memory."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from measuring import REPOSITORY

from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.data.synthetic import write_sample
from yolox_distill.models.network import Architecture

sys.path.insert(0, str(REPOSITORY))
from tests.support.builders import differences, run_outcome

_SETTINGS = "depth 0.33 width 0.0625 input_size 64 test_size 64 random_size 2,3 teacher_check_images 0 print_interval 2"


def start(scratch: Path, name: str, *more: str) -> subprocess.Popen[bytes]:
    command = [
        sys.executable,
        REPOSITORY / "tools/train.py",
        "-n",
        "yolox-s",
        "--device",
        "cpu",
        "-b",
        "4",
        "--seed",
        "0",
    ]
    places = ["--data", scratch / "data", "--teacher", scratch / "teacher.pth", "-expn", name, "output_dir", scratch]
    with (scratch / "output.txt").open("w") as output:
        return subprocess.Popen([*command, *places, *_SETTINGS.split(), *more], stdout=output, stderr=output)


def finish(process: subprocess.Popen[bytes], scratch: Path) -> None:
    if process.wait():
        sys.exit((scratch / "output.txt").read_text())


def kills(scratch: Path, count: int, precision: str) -> bool:
    """It saves after every step, so that many kills land in a write."""
    flags = ["max_epoch", str(count + 4), "eval_interval", "1", "save_minutes", "1e-6", "data_num_workers", "0"]
    flags += ["--fp16"] * (precision == "float16")
    finish(start(scratch, f"unbroken_{precision}", *flags, "save_minutes", "30"), scratch)
    folder, moments, steps, in_a_write = scratch / precision, random.Random(0), [], 0
    latest = folder / "latest_ckpt.pth"

    def last_save() -> int:
        return latest.stat().st_mtime_ns if latest.exists() else 0

    for _ in range(count):
        before, process = last_save(), start(scratch, precision, *flags, *["--resume"] * latest.exists())
        while last_save() == before and process.poll() is None:
            time.sleep(0.01)
        time.sleep(moments.uniform(0, 0.6))
        if process.poll() is not None:
            sys.exit(f"The run ended before it could be killed:\n{(scratch / 'output.txt').read_text()}")
        process.kill()
        process.wait()
        in_a_write += any(folder.glob(".*.partial"))
        checkpoints = {path: load_checkpoint(path) for path in folder.glob("*.pth")}
        steps.append(checkpoints[latest].contents["training"]["progress"]["step"])
    finish(start(scratch, precision, *flags, "--resume"), scratch)
    different = differences(run_outcome(scratch / f"unbroken_{precision}"), run_outcome(folder))
    print(
        f"{precision}: {count} kills, {in_a_write} with a write unfinished; every checkpoint read; resumed at {steps}"
    )
    print(f"{precision}: {len(different)} values differ from the unbroken run's {different[:3]}")
    return not different


def own_megabytes(process: psutil.Process) -> float:
    """Without mapped libraries, whose share changes as other programs come and go. Linux only."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem"))) / 1000


def memory(scratch: Path, steps: int) -> bool:
    """The proportional set size of the trainer and its two workers, by the tenth of the run."""
    process = start(scratch, "memory", "max_epoch", str(steps // 100), "data_num_workers", "2", "no_aug_epochs", "1")
    metrics, by_tenth = scratch / "memory/metrics.jsonl", {}
    while process.poll() is None:
        time.sleep(0.5)
        try:
            trainer = psutil.Process(process.pid)
            family = [trainer, *trainer.children(recursive=True)]
            tenth = metrics.read_text().count("loss/total") * 2 * 10 // steps
            if len(family) > 2 and tenth < 10:
                by_tenth.setdefault(tenth, []).append(sum(map(own_megabytes, family)))
        except (psutil.Error, OSError):
            continue
    finish(process, scratch)
    medians = [round(sorted(samples)[len(samples) // 2]) for samples in by_tenth.values()]
    print(f"MB by the tenth of {steps} steps: {medians}")
    return medians[-1] <= 1.05 * medians[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("float32", "float16", "memory"))
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_sample(scratch / "data", train_images=400 if args.check == "memory" else 16, val_images=5, side=64)
        torch.manual_seed(0)
        torch.save(Architecture(0.33, 0.125, False, 4).build().state_dict(), scratch / "teacher.pth")
        passed = memory(scratch, args.steps) if args.check == "memory" else kills(scratch, args.kills, args.check)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
