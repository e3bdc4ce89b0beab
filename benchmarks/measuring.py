"""Clocks, counters and paths that the benchmarks share."""

import multiprocessing
import os
import platform
import time
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

import torch
from gpu_kit import find_assets
from torch.utils._python_dispatch import TorchDispatchMode

REPOSITORY = Path(__file__).resolve().parents[1]
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
_SYNCHRONISING = ("_local_scalar_dense", "nonzero", "masked_select", "equal")

Job = Callable[[], object]


def assets() -> Path:
    if folder := find_assets():
        return folder
    raise SystemExit("Set YOLOX_DISTILL_ASSETS to the folder with data/ and weights/ (see docs/contributing.md).")


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    gpu = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "no GPU"
    return f"{cpu}, {os.cpu_count()} cores, {gpu}; torch {torch.__version__}, Python {platform.python_version()}"


def fresh_process() -> ProcessPoolExecutor:
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, spawn, initializer=_prepare_process, initargs=(multiprocessing.get_start_method(),))


def _prepare_process(start_method: str) -> None:
    # Or its loader's workers would be spawned too, which is far slower than they start in a user's run.
    multiprocessing.set_start_method(start_method, force=True)
    warnings.simplefilter("ignore")


@dataclass(frozen=True)
class Stream:
    """Steps that are timed in full flow: after a loader has started, and has made what it makes ahead."""

    steps: Callable[[], Generator[object]]  # starts a loader, and takes one step for each item
    lead_in: int
    timed: int

    def seconds(self) -> float:
        with closing(self.steps()) as steps:
            seconds(repeated(steps.__next__, self.lead_in))
            return seconds(repeated(steps.__next__, self.timed))


def repeated(job: Job, times: int) -> Job:
    def run() -> None:
        for _ in range(times):
            job()

    return run


def seconds(job: Job | Stream) -> float:
    if isinstance(job, Stream):
        return job.seconds()
    start = time.perf_counter()
    job()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turns(jobs: Mapping[str, Job | Stream], rounds: int, warm_up: int = 1) -> dict[str, float]:
    """Each job's median seconds. Taking turns spreads a drifting machine's noise over all of them."""
    times = [{name: seconds(job) for name, job in jobs.items()} for _ in range(warm_up + rounds)]
    return {name: median(turn[name] for turn in times[warm_up:]) for name in jobs}


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.calls[name] += 1
        # Indexing by a mask must learn its length on the host.
        if name.startswith("index") and isinstance(args[1], list | tuple):
            self.calls["mask"] += any(index is not None and index.dtype == torch.bool for index in args[1])
        return func(*args, **(kwargs or {}))


def operator_calls(job: Job) -> dict[str, int]:
    with _Counting() as counting:
        job()
    by_mask = counting.calls.pop("mask", 0)
    synchronisations = by_mask + sum(counting.calls[name] for name in _SYNCHRONISING)
    return {"calls": counting.calls.total(), "host_synchronisations": synchronisations}


def extra_megabytes(job: Job) -> float:
    """The most tensor memory that `job` holds at once, beyond what was there before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        job()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")) / 1e6
