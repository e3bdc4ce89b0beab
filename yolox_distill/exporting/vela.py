"""Estimating an int8 TFLite file's time on an Ethos-U, by Arm's compiler Vela."""

import csv
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from yolox_distill.errors import UserError, require

ACCELERATOR = "ethos-u65-256"


@dataclass(frozen=True)
class Estimate:
    """What Vela expects of one image. It does not count the operators that it leaves to the CPU."""

    cycles: int
    latency_ms: float
    cpu_operators: int
    system: str  # the NPU, its clock and its memory


def require_vela() -> ModuleType:
    return require("ethosu.vela", "ethos-u", "An estimate for Ethos-U")


def estimate(path: Path) -> Estimate:
    """Compiles the file for Vela's default system around the accelerator, and returns the estimate."""
    vela = require_vela()
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since it prints from C++ and exits on an error.
        arguments = [str(path.absolute()), "--accelerator-config", ACCELERATOR, "--output-dir", folder]
        run = subprocess.run([sys.executable, "-m", vela.__name__, *arguments], capture_output=True, text=True)
        summary, on_cpu = next(Path(folder).glob("*.csv"), None), re.search(r"CPU operators = (\d+)", run.stdout)
        if run.returncode or not (summary and on_cpu):
            reason = (run.stderr.strip() or run.stdout.strip()).rpartition("\n")[2].rstrip(".")
            raise UserError(f"Vela cannot compile this network: {reason}. Look for a custom layer that it lacks.")
        (row,) = csv.DictReader(summary.read_text().splitlines())
    system = f"{ACCELERATOR} at {float(row['core_clock']) / 1e6:.0f} MHz with {row['memory_mode']}"
    return Estimate(round(float(row["cycles_total"])), 1000 * float(row["inference_time"]), int(on_cpu[1]), system)
