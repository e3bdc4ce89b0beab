"""Timing in turns, on clocks that the calls advance themselves."""

from types import SimpleNamespace

import pytest

from yolox_distill.exporting import clock

pytestmark = pytest.mark.full_size


@pytest.fixture
def machine(monkeypatch):
    """Two CPUs. A call `waits` so many times its own work, and others use `load` CPUs."""
    now = SimpleNamespace(wall=0.0, cpu=0.0, waits=0.0, load=0.0, drift=0.0)

    def call_of(ms):
        def call():
            work = ms / 1000 * (1 + now.drift * now.cpu)
            now.wall, now.cpu = now.wall + work * (1 + now.waits), now.cpu + work

        return call

    now.call_of = call_of
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now.wall, process_time=lambda: now.cpu))
    monkeypatch.setattr(clock, "_has_fine_cpu_clock", lambda: True)
    monkeypatch.setattr(clock.psutil, "cpu_count", lambda: 2)
    monkeypatch.setattr(
        clock.psutil, "cpu_times", lambda: SimpleNamespace(user=now.cpu + now.load * now.wall, system=0)
    )
    return now


@pytest.mark.parametrize(
    ("waits", "load", "single_threaded", "ms", "busy"),
    [
        (0, 0.1, True, [2, 5], False),
        (2, 0, True, [2, 5], True),  # as under a container's quota
        (0, 1, True, [2, 5], True),
        (1, 1, False, [4, 10], True),
    ],
)
def test_load_is_noticed_and_leaves_one_threads_time_alone(waits, load, single_threaded, ms, busy, machine):
    machine.waits, machine.load = waits, load
    times = clock.in_turns([machine.call_of(2), machine.call_of(5)], single_threaded=single_threaded)
    assert (times.ms, times.busy) == (pytest.approx(ms), busy)


def test_equal_calls_come_out_equal_on_a_machine_that_slows_down(machine):
    machine.drift = 0.3
    first, second = clock.in_turns([machine.call_of(5)] * 2, single_threaded=True).ms
    assert second == pytest.approx(first, rel=0.02)


def test_a_coarse_cpu_clock_is_not_used(machine, monkeypatch):
    monkeypatch.setattr(clock, "_has_fine_cpu_clock", lambda: False)
    monkeypatch.setattr(clock.time, "process_time", lambda: machine.cpu // 0.0156 * 0.0156)
    assert clock.in_turns([machine.call_of(2)], single_threaded=True).ms == pytest.approx([2])
