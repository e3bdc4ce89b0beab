"""Runs the GPU tests and the speed benchmark, and writes one report."""

import subprocess
import sys
import time
from pathlib import Path

from measuring import DEVICE, REPOSITORY, hardware

# With their time limits in seconds, which add up to under ten minutes.
_PARTS = {
    "Tests": (["-m", "pytest", "-m", "gpu", "-q"], 240),
    "Speed": (
        ["benchmarks/speed.py", "--stages", "loss", "crowded_assignment", "step", "epoch", "augment_cached"],
        330,
    ),
}


def main() -> int:
    if DEVICE.type != "cuda":
        sys.exit("torch sees no GPU. Check the driver with nvidia-smi, and that torch is a CUDA build.")
    report, failed = [f"# GPU check\n\n{hardware()}"], False
    for title, (arguments, limit) in _PARTS.items():
        start = time.monotonic()
        try:
            done = subprocess.run(
                [sys.executable, *arguments], cwd=REPOSITORY, capture_output=True, text=True, timeout=limit
            )
            output, passed = done.stdout + done.stderr, done.returncode == 0
        except subprocess.TimeoutExpired as late:
            output, passed = f"{(late.stdout or b'').decode()}\nStopped after {limit} s.", False
        failed |= not passed
        report.append(
            f"## {title}: {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s\n\n```\n{output}\n```"
        )
        Path(sys.argv[1]).write_text("\n\n".join(report) + "\n")
        print(report[-1].partition("\n")[0].removeprefix("## "))
    print(f"The report is in {sys.argv[1]}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
