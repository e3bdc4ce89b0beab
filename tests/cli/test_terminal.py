"""What a user sees: on a pseudo-terminal, whose escape codes an emulator follows, and through a pipe."""

import fcntl
import json
import os
import select
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import contextmanager
from pathlib import Path

import pyte
import pytest
from loguru import logger

from tests.support import light
from tests.support.commands import command
from tests.support.forking import ForkedProgram
from tests.support.processes import REPOSITORY, wait_until
from yolox_distill import progress

MARKUP = "[/bold][red]:smile:"


class Terminal:
    """A pseudo-terminal of 100 columns, with what its screen shows."""

    def __init__(self):
        self.keyboard, self.device = os.openpty()
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", 60, 100, 0, 0))
        self.screen = pyte.Screen(100, 60)
        self._stream, self._program = pyte.ByteStream(self.screen), None

    def text(self):
        while select.select([self.keyboard], [], [], 0.05)[0]:
            self._stream.feed(os.read(self.keyboard, 2**16))
        if self.screen.dirty:
            self._text = "\n".join(row.rstrip() for row in self.screen.display).rstrip()
            self.screen.dirty.clear()
        return self._text

    def wait_for(self, *words):
        def has_ended():
            return self._program and self._program.poll() is not None

        wait_until(lambda: all(map(self.text().__contains__, words)) or has_ended(), seconds=60)
        assert not has_ended(), self.text()

    def start(self, *words):
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        words = [str(word) for word in (REPOSITORY / "tools/train.py", *words)]
        self._program = ForkedProgram(words, environment, Path(os.ttyname(self.device)))

    def press_ctrl_c(self):
        os.write(self.keyboard, b"\x03")  # This only echoes, since the terminal controls no session.
        self._program.send_signal(signal.SIGINT)

    def finish(self):
        """The exit status, once the program has left the terminal fit for the next one."""
        wait_until(lambda: self.text() is not None and self._program.poll() is not None, seconds=120)
        text, cursor = self.text(), self.screen.cursor
        assert "━" not in text and "Traceback" not in text, text
        assert (cursor.hidden, cursor.x, cursor.y) == (False, 0, len(text.splitlines())), text
        return self._program.poll()

    @contextmanager
    def as_stderr(self):
        with open(self.device, "w", encoding="utf-8", closefd=False) as stream, pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            yield

    def close(self):
        if self._program and self._program.poll() is None:
            self._program.send_signal(signal.SIGKILL)
        os.close(self.keyboard)
        os.close(self.device)


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")  # rich would take the size of the terminal that pytest reads from.
    monkeypatch.delenv("JPY_PARENT_PID", raising=False)
    opened = Terminal()
    yield opened
    opened.close()


@pytest.fixture
def light_run(tiny_overrides):
    return ["-f", light.__file__, "--device", "cpu", *tiny_overrides]


@pytest.mark.slow
def test_the_starter_with_a_teacher_leaves_at_most_25_lines_and_its_log_has_the_rest(
    terminal, assets, few_cells, tmp_path
):
    flags = ["--data", few_cells, "--teacher", assets / "weights/bccd_nano_best_ckpt.pth"]
    settings = ["pretrained", assets / "weights/yolox_nano_coco.pth", "output_dir", tmp_path]
    terminal.start("-f", REPOSITORY / "exps/student.py", *flags, *settings, "input_size", 96, "max_epoch", 1)
    assert terminal.finish() == 0
    shown, log = terminal.text(), (tmp_path / "student/train_log.txt").read_text()
    assert len(shown.splitlines()) <= 25, shown
    for wanted in ("distilled", "report.html", f"{tmp_path}/student/best_ckpt.pth"):
        assert wanted in shown.replace("\n", "")
    for detail in ("float16's limit", "step 4/4", "AP_small", "Caching", "cwd"):
        assert detail in log and detail not in shown


@pytest.mark.slow
def test_a_run_of_many_epochs_without_a_teacher_leaves_at_most_25_lines(terminal, light_run):
    terminal.start(*light_run, "max_epoch", 16)
    assert terminal.finish() == 0
    shown = terminal.text()
    assert len(shown.splitlines()) <= 25 and "Training is done" in shown and "validation" not in shown, shown


@pytest.mark.slow
def test_ctrl_c_during_the_live_display_leaves_only_how_to_go_on(terminal, light_run):
    terminal.start(*light_run, "max_epoch", 999)
    terminal.wait_for("Training, epoch", " left", "AP ", "best ", "box ")
    terminal.press_ctrl_c()
    assert terminal.finish() == 128 + signal.SIGINT
    shown = terminal.text()
    assert "Another Ctrl-C" in shown and "into " in shown and shown.replace("\n", "").endswith("--resume")
    assert "img/s" not in shown and "validation" not in shown


def test_tasks_share_one_display_below_the_log_and_an_error_erases_it(terminal):
    streams = sys.stdout, sys.stderr
    with terminal.as_stderr(), pytest.raises(KeyError), progress.display(), progress.task(MARKUP, 4) as outer:
        outer.advance()
        outer.show(f"\x1b[2J{MARKUP}\n" * 20)
        for _ in progress.track(range(2), "Inner"):
            logger.warning(MARKUP)
            terminal.wait_for("Inner")
            warning, first, beside, second = terminal.text().splitlines()
            assert first.startswith(MARKUP) and " 25%, " in first and second.startswith("Inner")
            assert beside.startswith(rf"  \x1b[2J{MARKUP}\n") and beside.endswith("…")
            assert not terminal.screen.cursor.hidden  # or a kill would leave it so
            raise KeyError
    assert terminal.text() == warning == f"warning: {MARKUP}"
    assert (sys.stdout, sys.stderr) == streams


@pytest.mark.parametrize(
    ("variable", "rank"), [({"JPY_PARENT_PID": "1"}, None), ({"TERM": "dumb"}, None), ({}, 0)], ids=str
)
def test_notebooks_dumb_terminals_and_ranks_get_plain_lines(variable, rank, terminal, monkeypatch):
    for name, value in variable.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", (0, 0))
    with terminal.as_stderr(), progress.display(rank):
        list(progress.track("ab", "Scoring"))
        logger.warning("plain")
    time.sleep(0.05)
    written = os.read(terminal.keyboard, 2**16)
    assert b"\x1b" not in written and b"Scoring: 50%" in written and b"warning: plain" in written


def test_quiet_shows_each_warning_once_and_no_other_line(capsys, logged):
    with progress.display(), progress.quiet():
        for _ in range(2):
            logger.info("started")
            logger.success("finished")
            logger.warning("too small")
    assert [line.split(" ", 1)[1] for line in capsys.readouterr().err.splitlines() if "|" not in line] == [
        "warning: too small"
    ]
    assert len(logged) == 6


@pytest.mark.slow
def test_piped_a_run_stays_short_and_plain_and_each_next_command_works(
    light_run, tiny_data, tmp_path, monkeypatch, capsys
):
    data = shutil.copytree(tiny_data, tmp_path / "[red]my data")
    for file in data.glob("annotations/*.json"):
        coco = json.loads(file.read_text())
        coco["categories"][0]["name"] = MARKUP
        file.write_text(json.dumps(coco))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FORCE_COLOR", "1")  # as a notebook's kernel sets it
    words, printed = ["doctor", *light_run, "data_dir", data, "max_epoch", 6], {}
    for name in ("doctor", "train", "export", "predict"):
        assert words[0] == name and command(*words) == 0
        printed[name] = capsys.readouterr().err
        words = shlex.split(printed[name].splitlines()[-1].partition(" Next: yolox-distill ")[2])
        words = [data / "val2017" if word == "IMAGES_OR_VIDEO" else word for word in words]
    assert words == ["profile", "yolox.onnx"]
    assert "float16's limit" in printed["doctor"] and "float16" not in printed["train"]
    lines = [line for line in printed["train"].splitlines() if " left" not in line]
    assert len(lines) < 12 and MARKUP in printed["train"] and str(data) in printed["train"]
    assert not set("\x1b\r") & set("".join(printed.values()))


def test_a_program_gets_the_short_lines_in_place_of_loguru_s_default_and_keeps_its_own_sinks():
    script = """
import sys
from loguru import logger
from yolox_distill import progress

def call(name):
    with progress.display_unless_configured():
        progress.details.info(f"{name} detail")
        logger.info(f"{name} line")

call("first")
logger.info("its own")
logger.remove(0)
logger.add(sys.stdout, format="{message}")
call("second")
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True, check=True)
    ours, default = result.stderr.splitlines()
    assert ours[9:] == "first line" and default.endswith(" - its own")
    assert result.stdout == "second detail\nsecond line\n"
