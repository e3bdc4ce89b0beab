"""Real training processes, and an Exp file with faults to order."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.forking import ForkedProgram

REPOSITORY = Path(__file__).parents[2]
EXP_FILE = REPOSITORY / "tests/cli/faulty_exp.py"
# The faults are settings of that Exp, and the resumed run has none.
RESUME = ["--resume", "--allow-changes"]
TIMEOUT = 240
_MARK = "YOLOX_DISTILL_TEST_RUN"
_started = []


class Run:
    """`tools/train.py`, or `program` before it, in a session of its own as a terminal would start it.

    It is forked with its imports done. A test of how the interpreter starts or ends asks for a `fresh` one.
    """

    def __init__(self, scratch, arguments, program=(), *, fresh=False, **variables):
        self.output_file = scratch / f"output_{len(_started)}.txt"
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", _MARK: str(self.output_file)}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
        environment |= {name: str(value) for name, value in variables.items()}
        words = [*program, REPOSITORY / "tools/train.py", "-f", EXP_FILE, "--device", "cpu", *arguments]
        self.words = list(map(str, words))
        with self.output_file.open("w") as output:
            if fresh:
                self.process = subprocess.Popen(
                    [sys.executable, *self.words], stdout=output, stderr=output, env=environment, start_new_session=True
                )
            else:
                self.process = ForkedProgram(self.words, environment, self.output_file)
        _started.append(self)

    @property
    def output(self):
        return self.output_file.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output

    def family(self):
        """Every live process that this run started, orphans included."""
        members = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                # A rank has a session of its own, and a fork shows the environment that its interpreter began with.
                in_session = os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE
                if in_session or process.environ().get(_MARK) == str(self.output_file):
                    members.append(process)
        return members

    def finish(self):
        """The exit status, once no process of the run is left."""
        wait_until(lambda: self.process.poll() is not None)
        wait_until(lambda: not self.family(), seconds=20)
        return self.process.poll()

    def succeed(self):
        assert self.finish() == 0, self.output
        return self

    def failure(self):
        """The run's one error message."""
        assert self.finish() == 1, self.output
        assert "Traceback" not in self.output, self.output
        assert "Training is done" not in self.output
        (message,) = [line for line in self.output.splitlines() if " error: " in line]
        return message


def run_two_ranks(scratch, arguments):
    """Runs both to a good end under torchrun's variables. A launcher would start two fresh interpreters."""
    shared = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [Run(scratch, arguments, RANK=rank, LOCAL_RANK=rank, **shared) for rank in range(2)]
    return [rank.succeed() for rank in ranks]


def end_all():
    for run in _started:
        for process in run.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
    _started.clear()


def wait_until(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def last_scores(folder):
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
