"""Trains, times and tests on this machine's GPU, in under nine minutes, and writes one report as it goes.

It runs from the checkout with the machine's own torch, and downloads and installs nothing.
"""

# Only the standard library: each part is a process of its own, so that none can take the report down with it.

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpu_kit import REPOSITORY, find_assets, find_peer, unpack_missing

_SECONDS_IN_ALL = 520
_LINES_AT_EACH_END = 90
_PROBE = """
import sys
import yolox_distill.commands.train
from yolox_distill.precision import Precision
from measuring import hardware
print(hardware())
print(Precision.choose(sys.argv[1], fp16=True))
"""
_RUNS = {"float16": ["--fp16"], "float32": [], "float16_graph": ["--fp16", "--cuda-graph"]}
_SHORT_RUN = ["max_epoch", "1", "input_size", "64", "batch_size", "16", "print_interval", "4"]
_SHORT_RUN += ["teacher_check_images", "0"]  # At this size a teacher may find nothing.


@dataclass
class Part:
    title: str
    arguments: list[str | Path]  # of Python
    state: str = "not run, for want of time"
    output: str = ""

    @property
    def passed(self) -> bool:
        return self.state.startswith("passed")

    def section(self) -> str:
        lines, ends = self.output.splitlines(), _LINES_AT_EACH_END
        if len(lines) > 2 * ends:
            lines[ends:-ends] = [f"[{len(lines) - 2 * ends} lines left out]"]
        command = [] if self.arguments[0] == "-c" else [f"$ python {shlex.join(map(str, self.arguments))}"]
        return "\n".join([f"## {self.title}", "", "```", *command, *lines, "```"])


class Check:
    """Runs parts in a scratch folder, and keeps the report up to date."""

    def __init__(self, report: Path, scratch: Path, environment: dict[str, str], notes: list[str]) -> None:
        self.report, self.scratch, self.environment, self.notes = report, scratch, environment, notes
        self.parts: list[Part] = []
        self._deadline = time.monotonic() + _SECONDS_IN_ALL

    def run(self, *parts: Part, limit: float = _SECONDS_IN_ALL) -> bool:
        """Runs the parts side by side, for at most `limit` seconds. Returns whether all passed."""
        first, start = len(self.parts), time.monotonic()
        self.parts += parts
        end = min(start + limit, self._deadline)
        running = {number: self._start(number) for number in range(first, len(self.parts)) if start < end}
        try:
            while running:
                now = time.monotonic()
                for number, process in list(running.items()):
                    part, status = self.parts[number], process.poll()
                    outcome = "passed" if status == 0 else "FAILED" if status else "STOPPED" if now > end else "running"
                    part.state = f"{outcome} after {now - start:.0f} s"
                    if outcome != "running":
                        _end(running.pop(number))
                        print(f"{part.title}: {part.state}", flush=True)
                    part.output = (self.scratch / f"{number}.log").read_text("utf-8", "replace")
                self.write()
                time.sleep(1 if running else 0)
        finally:
            for process in running.values():
                _end(process)
            self.write()
        return all(part.passed for part in parts)

    def _start(self, number: int) -> subprocess.Popen[bytes]:
        with (self.scratch / f"{number}.log").open("wb") as log:
            return subprocess.Popen(
                [sys.executable, *self.parts[number].arguments],
                cwd=self.scratch,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def write(self) -> None:
        states = ["| Part | Outcome |", "|---|---|", *(f"| {part.title} | {part.state} |" for part in self.parts)]
        scores = ["| Run | Best val AP | Last | Steps skipped |", "|---|---|---|---|", *map(self._scores, _RUNS)]
        blocks = ["# GPU check", *map("\n".join, ([f"- {note}" for note in self.notes], states, scores))]
        self.report.write_text("\n\n".join([*blocks, *(part.section() for part in self.parts)]) + "\n", "utf-8")

    def _scores(self, run: str) -> str:
        file = self.scratch / "YOLOX_outputs" / run / "metrics.jsonl"
        # The last piece is empty, or a line that is still being written.
        records = [json.loads(line) for line in (file.read_text() if file.exists() else "").split("\n")[:-1]]
        aps, skipped = ([record[key] for record in records if key in record] for key in ("val/AP", "skipped_steps"))
        if not (aps and skipped):
            return f"| {run} | | | |"
        last = f"{100 * aps[-1]:.2f} in epoch {records[-1]['epoch']}"
        return f"| {run} | {100 * max(aps):.2f} | {last} | {skipped[-1]:.0f} of {records[-1]['step']} |"


def _end(process: subprocess.Popen[bytes]) -> None:
    """Ends a part, together with its loaders' workers."""
    with suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _prepare(report: Path, scratch: Path, assets: Path | None, rehearse: bool) -> Check:
    unpacked = unpack_missing(scratch / "packages")
    paths = [REPOSITORY, REPOSITORY / "benchmarks", scratch / "packages", os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
        "TORCH_HOME": str(scratch),
        "YOLOX_DISTILL_RELEASES_URL": (scratch / "no_network").as_uri(),
        "YOLOX_DISTILL_ASSETS": str(assets or ""),
        **({"CUDA_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": "1"} if rehearse else {}),
    }
    if assets:
        # Where the starter looks for the release that it starts from.
        (scratch / "hub/checkpoints").mkdir(parents=True)
        shutil.copyfile(assets / "weights/yolox_nano_coco.pth", scratch / "hub/checkpoints/yolox_nano.pth")
    notes = [
        *["**This is a rehearsal on the CPU. Its figures mean nothing.**"] * rehearse,
        f"Real data and weights: {assets or 'not at hand, so images are generated and some tests skip'}",
        f"The peer: {find_peer() or 'not at hand, so only our side is timed'}",
        f"Packages taken from the kit: {', '.join(unpacked) or 'none'}",
        "The runs have one seed, so APs within two points are alike. Only the first has the machine to itself.",
    ]
    return Check(report, scratch, environment, notes)


def _run_all(check: Check, assets: Path | None, rehearse: bool) -> None:
    if not check.run(Part("The machine", ["-c", _PROBE, "cpu" if rehearse else "cuda"]), limit=90):
        print(check.parts[0].output.strip().rpartition("\n")[2])
        print("Nothing else can run. For a missing package, gather it with `make gpu-kit` (see docs/contributing.md).")
        return

    def training(title: str, exp: str, name: str, *words: str | Path) -> Part:
        command = [REPOSITORY / "tools/train.py", "-f", REPOSITORY / "exps" / exp, "-expn", name, "--seed", "0"]
        return Part(title, [*command, *words, *_SHORT_RUN * rehearse])

    if assets:
        # At the size that this teacher was trained at.
        teaching = ["--teacher", assets / "weights/bccd_nano_best_ckpt.pth", "--data", assets / "data/bccd"]
        teaching += ["input_size", "256"]
    else:
        teacher = training("A teacher", "teacher.py", "teacher", "--fp16", "width", "0.25", "max_epoch", "20")
        check.run(teacher, limit=70)
        teaching = ["--teacher", "YOLOX_outputs/teacher/best_ckpt.pth"]
    readme, *other_runs = (
        training(f"The README's training, {name}", "student.py", name, *flags, *teaching)
        for name, flags in _RUNS.items()
    )
    check.run(readme, limit=140)

    speed = [REPOSITORY / "benchmarks/speed.py", "--stages", "step", "epoch", "augment_cached"]
    speed += ["--no-peer"] * (not find_peer()) + ["--generated"] * (not assets) + ["--small"] * rehearse
    check.run(Part("Speed", speed), limit=190)

    # A process for each file, since a failed kernel or capture can leave CUDA unusable.
    options = ["-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider", *["--rehearse"] * rehearse]
    files = [file for file in sorted(REPOSITORY.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text("utf-8")]
    check.run(*other_runs, *(Part(f"GPU tests in {file.name}", ["-m", "pytest", file, *options]) for file in files))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the Markdown file to write")
    parser.add_argument("--rehearse", action="store_true", help="run it all on the CPU, small")
    args = parser.parse_args()
    if not args.report.parent.is_dir() or args.report.is_dir():
        parser.error(f"{args.report} cannot be written. Name a file in a folder that exists.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The parts must end with us.
    assets = find_assets()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        check = _prepare(args.report, Path(scratch), assets, args.rehearse)
        _run_all(check, assets, args.rehearse)
    print(f"The report is in {args.report}")
    return int(not all(part.passed for part in check.parts))


if __name__ == "__main__":
    sys.exit(main())
