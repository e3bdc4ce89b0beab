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

REPOSITORY = Path(__file__).parents[2]
EXP_FILE = REPOSITORY / "tests/cli/faulty_exp.py"
# The faults are settings of that Exp, and the resumed run has none.
RESUME = ["--resume", "--allow-changes"]
TIMEOUT = 240
_MARK = "YOLOX_DISTILL_TEST_RUN"
_started = []


class Run:
    """`tools/train.py`, or `program` before it, in a session of its own as a terminal would start it."""

    def __init__(self, scratch, arguments, program=(), **popen_options):
        self.output_file = scratch / f"output_{len(_started)}.txt"
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", _MARK: str(self.output_file)}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
        command = [
            sys.executable,
            *program,
            REPOSITORY / "tools/train.py",
            "-f",
            EXP_FILE,
            "--device",
            "cpu",
            *arguments,
        ]
        with self.output_file.open("w") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
                **popen_options,
            )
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
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == str(self.output_file):
                    members.append(process)
        return members

    def finish(self):
        """The exit status, once no process of the run is left."""
        status = self.process.wait(TIMEOUT)
        wait_until(lambda: not self.family(), seconds=20)
        return status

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
