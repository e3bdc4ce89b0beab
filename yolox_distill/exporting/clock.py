"""Timing calls in turns, by a measure that other programs hardly move, and noticing a busy machine."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count

import numpy as np
import psutil

_LEAST_ROUNDS, _LEAST_SECONDS = 4, 1.5
_MOST_WAITING = 3  # times those seconds, in which a busy machine may make up its passes
_PASSES_A_TURN, _SECONDS_A_TURN = 3, 0.04  # The first pass of a turn finds the caches filled by another call.
_QUANTILE = 0.05  # Disturbances only ever add time.
_BUSY_SLOWDOWN = 1.2  # of the median pass, by the wall clock
_BUSY_SHARE = 0.25  # of all CPUs. Two of them often share a core, so a program on one slows the other.
_LEAST_LOAD_SECONDS = 0.1  # The system counts its load in ticks.
_COARSEST_TICK = 1e-4


@dataclass(frozen=True)
class Times:
    """What each of several calls takes on a quiet machine."""

    ms: list[float]
    busy: bool  # Other work disturbed the timing, so the times may be too long.


def in_turns(calls: Sequence[Callable[[], object]], *, single_threaded: bool) -> Times:
    """Returns the calls' times. Taking turns spreads a drifting machine's noise over all of them.

    Calls that are `single_threaded` on the CPU are timed by the CPU time that they use, which leaves out the time for
    which other programs had the core. Several threads wait for each other, so only the wall clock tells theirs.
    """
    for call in calls:
        call()
    passes: list[list[tuple[float, float]]] = [[] for _ in calls]
    start, cpu_start, others = time.perf_counter(), time.process_time(), _others_cpu_seconds()
    for rounds in count(1):
        for call, own in zip(calls, passes, strict=True):
            own += _turn(call)
        seconds = time.perf_counter() - start
        worked = max(min(time.process_time() - cpu_start, seconds), seconds / _MOST_WAITING)
        if rounds >= _LEAST_ROUNDS and worked >= _LEAST_SECONDS:
            break
    others = _others_cpu_seconds() - others
    wall, cpu = zip(*(np.array(own).T for own in passes), strict=True)
    # The process's CPU time also counts its other threads, such as a progress bar's, so the lesser is the truer.
    taken = map(np.minimum, wall, cpu) if single_threaded and _has_fine_cpu_clock() else wall
    quiet = np.array([np.quantile(own, _QUANTILE) for own in taken])
    is_slowed = np.median([np.median(own) for own in wall] / quiet) > _BUSY_SLOWDOWN
    is_shared = others > max(_BUSY_SHARE * (psutil.cpu_count() or 1) * seconds, _LEAST_LOAD_SECONDS)
    return Times((1000 * quiet).tolist(), bool(is_slowed or is_shared))


def _turn(call: Callable[[], object]) -> list[tuple[float, float]]:
    """Returns the seconds of a few passes, each by the wall clock and in CPU time."""
    passes = list[tuple[float, float]]()
    while len(passes) < _PASSES_A_TURN or sum(wall for wall, _ in passes) < _SECONDS_A_TURN:
        wall, cpu = time.perf_counter(), time.process_time()
        call()
        passes.append((time.perf_counter() - wall, time.process_time() - cpu))
    return passes


def _others_cpu_seconds() -> float:
    """Returns a count that grows with the CPU time of all other processes."""
    system = psutil.cpu_times()
    return float(system.user + system.system + getattr(system, "nice", 0) - time.process_time())


@cache
def _has_fine_cpu_clock() -> bool:
    """Returns whether CPU time can time one pass. Windows and some sandboxes count it in ticks of 10 ms or more."""

    def tick() -> float:
        start = time.process_time()
        while (now := time.process_time()) == start:
            pass
        return now - start

    return min(tick() for _ in range(3)) < _COARSEST_TICK
