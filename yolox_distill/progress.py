"""What the user sees while a job runs: log lines, and the progress of its long loops.

On a terminal, the running tasks share one live display below the log lines, which is erased when they end.
Elsewhere they give a plain line now and then. Outside `display`, they show nothing.
"""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from loguru import logger
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from yolox_distill.text import duration, one_line, printable

if TYPE_CHECKING:
    from loguru import Logger

Item = TypeVar("Item")

# The logger for lines that belong in train_log.txt and in `doctor`, but not on the console.
details = logger.bind(detail=True)

_STYLES = {"WARNING": "yellow", "ERROR": "bold red", "SUCCESS": "green"}
_LABELS = {"WARNING": "warning: ", "ERROR": "error: "}
_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_BETWEEN_LINES = (30.0, 300.0)  # at the start of a job, and once it has run for long
_BAR_WIDTH = 24
_drawing = threading.RLock()


class Task:
    """A piece of work whose progress is shown. `total` may be set once it is known."""

    def __init__(self, description: str, total: float | None = None, done: float = 0) -> None:
        self.description, self.total, self.done, self.text = description, total, done, ""
        self._done_before, self._began = done, time.monotonic()

    def advance(self, n: float = 1) -> None:
        self.done += n
        if _display:
            _display.note_progress()

    def show(self, text: str) -> None:
        """Puts `text` beside the bar, in place of the last one."""
        self.text = text
        self.advance(0)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def status(self) -> str:
        """Returns the share that is done and the time left, or without a total the count and the time so far."""
        if not self.total:
            return f"{self.done:,.0f} in {duration(self.seconds)}" if self.done else duration(self.seconds)
        share, new = f"{int(100 * min(self.done / self.total, 1))}%", self.done - self._done_before
        left = self.total - self.done
        return f"{share}, {duration(self.seconds * left / new)} left" if new > 0 and left > 0 else share


@contextmanager
def task(description: str, total: float | None = None, *, done: float = 0) -> Iterator[Task]:
    """Shows a task while it is entered. `done` is the part of `total` that an earlier run finished."""
    running, shown_in = Task(description, total, done), _display
    if shown_in:
        shown_in.add(running)
    try:
        yield running
    finally:
        if shown_in:
            shown_in.remove(running)


def track(iterable: Iterable[Item], description: str, total: float | None = None) -> Iterator[Item]:
    """Yields the items as a task, whose total is by default their number."""
    with task(description, len(iterable) if total is None and isinstance(iterable, Sized) else total) as running:
        for item in iterable:
            yield item
            running.advance()


def briefly(text: str) -> "Logger":
    """Returns a logger whose line goes to train_log.txt and `doctor`, while the console shows `text` in its place."""
    return logger.bind(brief=text)


def quiet() -> AbstractContextManager[Any]:
    """Returns a context in which info lines go to log files only. Tasks still show, and each warning does once."""
    return logger.contextualize(quiet=True)


def detailed() -> AbstractContextManager[Any]:
    """Returns a context in which the console also shows the lines of `details`, and those of `briefly` in full."""
    return logger.contextualize(detailed=True)


def announce(line: str) -> None:
    """Shows a line from a signal handler, which cannot log: the interrupted code may hold the logger's lock."""
    if _display and _display.live:
        _display.announced.append(line)
    else:
        os.write(2, f"\n{line}\n".encode())


@contextmanager
def room_for_a_bar() -> Iterator[bool]:
    """Erases the live display while a library draws a bar of its own. Gives whether the console can show one."""
    shown_in = _display
    if shown_in:
        shown_in.erase()
    try:
        yield not shown_in or shown_in.is_terminal
    finally:
        if shown_in:
            shown_in.draw()


@contextmanager
def display(rank: int | None = None) -> Iterator[None]:
    """Shows log lines and tasks on standard error. Of several ranks, only the first shows more than its faults."""
    global _display
    outer, _display = _display, _Display(rank)
    sink = logger.add(_display.log, level="INFO", filter=_display.shows)
    try:
        yield
    finally:
        ended, _display = _display, outer
        ended.erase()
        with suppress(ValueError):  # An Exp file may have removed every sink.
            logger.remove(sink)


@contextmanager
def display_unless_configured() -> Iterator[None]:
    """Lets `display` stand in for loguru's default sink. A program that has removed that sink keeps the console."""
    # Through loguru's public calls, the default sink could be removed, but not put back under its number.
    default = logger._core.handlers.get(0)  # type: ignore[attr-defined]
    if _display or not default:
        yield
        return
    own_filter, default._filter = default._filter, lambda _: False
    try:
        with display():
            yield
    finally:
        default._filter = own_filter


class _Display:
    """The console of one job, and its running tasks."""

    def __init__(self, rank: int | None) -> None:
        self._speaks, self._process = not rank, os.getpid()
        # A notebook gives the commands of its cells a terminal that cannot move the cursor.
        is_own = rank is None and "JPY_PARENT_PID" not in os.environ
        self.is_terminal = is_own and _is_terminal(sys.stderr) and os.environ.get("TERM") not in ("dumb", "unknown")
        self._console = Console(
            file=sys.stderr,  # as it is now, since a job may redirect it to silence a library
            force_terminal=self.is_terminal,
            force_jupyter=False,
            markup=False,
            highlight=False,
            emoji=False,
        )
        self._tasks: list[Task] = []
        self._warned: set[str] = set()
        self._began = self._last_line = time.monotonic()
        self._erased = threading.Event()
        self.live: Live | None = None
        self.announced: list[str] = []

    def shows(self, record: Any) -> bool:
        extra, level = record["extra"], record["level"].name
        if extra.get("file_only") or (extra.get("detail") and not extra.get("detailed")):
            return False
        if level == "ERROR":
            return True
        if extra.get("quiet") and (level != "WARNING" or record["message"] in self._warned):
            return False
        return bool(self._speaks or extra.get("every_rank"))

    def log(self, message: Any) -> None:
        level, text, extra = message.record["level"].name, message.record["message"], message.record["extra"]
        if level == "WARNING":
            self._warned.add(text)
        text = text if extra.get("detailed") else extra.get("brief", text)
        self._print(f"{_LABELS.get(level, '')}{text}", _STYLES.get(level))

    def add(self, running: Task) -> None:
        with _drawing:
            self._tasks.append(running)
            self.draw()

    def remove(self, running: Task) -> None:
        with _drawing:
            self._tasks.remove(running)
            if not self._tasks:
                self.erase()

    def note_progress(self) -> None:
        """Prints a plain line about the running tasks, if there is no live display and the last line is old."""
        now, (shortest, longest) = time.monotonic(), _SECONDS_BETWEEN_LINES
        is_due = now - self._last_line >= min(max((now - self._began) / 5, shortest), longest)
        if is_due and self._tasks and self._speaks and not self.is_terminal:
            parts = (f"{one.description}: {one.status()}{one.text and ' | '}{one.text}" for one in self._tasks)
            self._print(one_line(" > ".join(parts)))

    def erase(self) -> None:
        with _drawing:
            if self.live and os.getpid() == self._process:
                live, self.live = self.live, None
                self._erased.set()
                live.stop()
                self._print_announced()

    def draw(self) -> None:
        """Starts the live display, if there is a terminal for it and something to show."""
        if self.live or not (self.is_terminal and self._tasks and os.getpid() == self._process):
            return
        _draw_nothing_while_forking()
        self._erased = threading.Event()
        self.live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=_is_terminal(sys.stdout)
        )
        self.live.start()
        self._console.show_cursor()  # A job that is killed could not bring it back.
        threading.Thread(target=self._keep_drawing, args=(self.live, self._erased), daemon=True).start()

    def _keep_drawing(self, live: Live, erased: threading.Event) -> None:
        while not erased.wait(_SECONDS_BETWEEN_FRAMES):
            with _drawing, suppress(OSError):  # A terminal that has closed is no reason for a traceback.
                if not erased.is_set():
                    self._print_announced()
                    live.update(self._frame(), refresh=True)

    def _frame(self) -> RenderableType:
        width = self._console.width - 3  # The terminal's echo of a Ctrl-C must not wrap a line.
        rows: list[RenderableType] = []
        for one in self._tasks:
            if one.seconds < _SECONDS_BETWEEN_FRAMES and rows:
                continue
            status, bar_width = one.status(), min(_BAR_WIDTH, width // 4)
            title = _fitted(one.description, width - bar_width - len(status) - 2)
            row = Table.grid(padding=(0, 1))
            row.add_row(title, ProgressBar(one.total or None, one.done, bar_width), Text(status, no_wrap=True))
            rows += [row, _fitted(f"  {one.text}", width)] if one.text else [row]
        return Group(*rows)

    def _print_announced(self) -> None:
        while self.announced:
            self._print(self.announced.pop(0))

    def _print(self, text: str, style: str | None = None) -> None:
        self._last_line = time.monotonic()
        line = text if self.is_terminal else f"{time.strftime('%H:%M:%S')} {text}"
        with _drawing:
            self._console.print(printable(line), style=style, soft_wrap=True)


_display: _Display | None = None


def _is_terminal(stream: Any) -> bool:
    return bool(stream and stream.isatty())


def _fitted(text: str, width: int) -> Text:
    line = Text(one_line(text), no_wrap=True)
    line.truncate(max(width, 1), overflow="ellipsis")
    return line


@cache
def _draw_nothing_while_forking() -> None:
    """Keeps a loader's worker from inheriting the console's locks from a thread that it does not have."""
    if sys.platform != "win32":
        os.register_at_fork(before=_drawing.acquire, after_in_parent=_drawing.release, after_in_child=_drawing.release)
