"""Calls `profile --budget` ten times, every other time beside busy processes, and checks that the sizes agree.

Each size must be within one step of 32 px of all that came without a warning, or come with the warning that the
machine is busy. Run it on an idle machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from measuring import REPOSITORY, assets, hardware

from yolox_distill.distributed import usable_cores
from yolox_distill.structures import LARGEST_STRIDE
from yolox_distill.text import table


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def profiled(words: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "profile.json")
        command = [sys.executable, "-m", "yolox_distill", "profile", *words, "--json", str(file)]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            raise SystemExit(run.stderr)
        return json.loads(file.read_text())


def steps_apart(reports: list[dict[str, Any]]) -> int:
    """Returns the most steps by which the longer sides for one width differ."""
    sides = [{model["name"]: max(model["input_size"]) for model in report["models"]} for report in reports]
    by_width = ([one.get(name, 0) for one in sides] for name in set().union(*sides))
    return max((max(own) - min(own) for own in by_width), default=0) // LARGEST_STRIDE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="15ms")
    parser.add_argument("--data", type=Path, metavar="PATH", help="default: BCCD")
    parser.add_argument("--calls", type=int, default=10)
    parser.add_argument("--busy", type=int, default=usable_cores(), help="busy processes (default: one a core)")
    args = parser.parse_args()
    data = args.data or assets() / "data/bccd"
    words = [str(REPOSITORY / "exps/student.py"), "--budget", args.budget, "--data", str(data)]
    reports, rows = [], []
    for call in range(args.calls):
        with busy_processes(beside := args.busy * (call % 2)):
            reports.append(report := profiled(words))
        sizes = ("{}x{} in {:.1f} ms".format(*one["input_size"], one["latency_ms"]) for one in report["models"])
        rows.append([str(call + 1), str(beside), "yes" if report["busy"] else "no", ", ".join(sizes)])
    unwarned = [report for report in reports if not report["busy"]]
    print(f"{hardware()}\n{table(['call', 'busy processes', 'says busy', 'by width'], rows)}")
    print(f"Steps apart: {steps_apart(reports)} over all, {steps_apart(unwarned)} over the {len(unwarned)} unwarned")
    if steps_apart(unwarned) > 1:
        raise SystemExit("The sizes disagree without a warning.")


if __name__ == "__main__":
    main()
