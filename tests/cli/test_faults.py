"""Real processes, real signals."""

import os
import random
import shlex
import signal
import time

import pytest

from tests.support.builders import differences, run_outcome
from tests.support.processes import RESUME, Run
from yolox_distill.checkpoint.contents import load_checkpoint

pytestmark = pytest.mark.slow


def saved_step(tmp_path):
    return load_checkpoint(tmp_path / "runs/run/latest_ckpt.pth").contents["training"]["progress"]["step"]


def test_neither_kills_nor_workers_forked_or_spawned_change_a_run(tmp_path, tiny_overrides, tiny_teacher):
    # In a whole YOLOX, whose saving takes long enough for a kill to land in it.
    arguments = ["--teacher", tiny_teacher, *tiny_overrides]
    arguments += ["--fp16", "max_epoch", "5", "random_size", "2,3", "save_minutes", "1e-6"]
    Run(tmp_path, [*arguments, "exp_name", "unbroken"]).succeed()
    moments = random.Random(0)
    for attempt, (start_method, workers) in enumerate([("fork", 2), ("spawn", 1)]):
        extra = ["--cache", "data_num_workers", workers, "start_method", start_method] + RESUME * attempt
        run = Run(tmp_path, [*arguments, *extra])
        run.wait_for("img/s")
        time.sleep(moments.uniform(0.2, 0.6))
        run.process.send_signal(signal.SIGKILL)
        run.finish()
        assert saved_step(tmp_path) > attempt
    Run(tmp_path, [*arguments, *RESUME]).succeed()
    assert not differences(*(run_outcome(tmp_path / "runs" / name) for name in ("unbroken", "run")))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_job_saves_and_gives_the_command_to_resume(tmp_path, arguments, number):
    settings = ["max_epoch", "999", "eval_interval", "999", "data_num_workers", "2"]
    run = Run(tmp_path, [*arguments, *settings], fresh=number == signal.SIGINT)
    run.wait_for("img/s")
    os.killpg(run.process.pid, number)
    assert run.finish() == 128 + number
    *_, stopped, command = run.output.splitlines()
    assert f"Stopped by {number.name} after step {saved_step(tmp_path)}." in stopped
    assert shlex.split(command) == ["python", *run.words, "--resume"]
    assert "Traceback" not in run.output


def test_a_live_run_keeps_its_folder_and_a_second_interrupt_stops_it_at_once(tmp_path, arguments):
    run = Run(tmp_path, [*arguments, "fault", "hang", "fault_step", "5", "data_num_workers", "2"])
    run.wait_for("hanging")
    assert "Another run is writing to" in Run(tmp_path, arguments).failure()
    run.process.send_signal(signal.SIGINT)
    run.wait_for("Another Ctrl-C")
    run.process.send_signal(signal.SIGINT)
    assert run.finish() == 130
    assert saved_step(tmp_path) == 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("disk", "latest_ckpt.pth could not be written"),
        ("memory", "--accumulate"),
        ("loader", "Memory ran out"),
        ("worker", "A loader worker"),
    ],
)
def test_a_fault_gives_one_message_no_orphans_and_a_whole_checkpoint(tmp_path, arguments, fault, message):
    settings = ["max_epoch", "20", "eval_interval", "99", "fault", fault, "fault_step", "4", "data_num_workers", "2"]
    assert message in Run(tmp_path, [*arguments, *settings], fresh=fault == "worker").failure()
    assert saved_step(tmp_path) >= 3
    assert not list(tmp_path.glob("runs/run/.*partial"))
