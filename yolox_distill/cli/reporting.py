"""What reaches the console: log lines, and one message when a command fails."""

import errno
import io
import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from loguru import logger

from yolox_distill.cli.launcher import is_rank
from yolox_distill.errors import Interrupted, ReportedElsewhere, UserError, batch_norm_failure, exhausted_memory
from yolox_distill.progress import display

# The advice names only flags that the command has.
_FOR_LESS_MEMORY = {
    **dict.fromkeys(("train", "doctor", "compare"), "Split the batch with --accumulate N, or lower -b or input_size."),
    **dict.fromkeys(("eval", "predict", "label", "side-by-side"), "Lower -b or --tsize."),
    "auto": "Add batch_size 4, or lower --budget.",
    "export": "Lower --tsize.",
}
_TO_CONTINUE = {
    "train": " Any checkpoint already saved is intact, and --resume continues from it.",
    **dict.fromkeys(("compare", "auto"), " Any checkpoint is intact, and the same command continues from it."),
}


def console() -> AbstractContextManager[None]:
    """Returns the context in which a command has the console. Characters that its encoding lacks are spelt out."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger.remove()
    return display(int(os.environ["RANK"]) if is_rank() else None)


def suggest(*words: object) -> None:
    """Ends a job by showing the command that most often follows it."""
    sys.stdout.flush()  # Where both streams go to one file, the job's results come first.
    logger.info(f"Next: yolox-distill {shlex.join(map(str, words))}")


def run_reporting_errors(job: Callable[[], object], command: str = "train") -> int:
    """Runs `job` for `command`, and returns the exit status. An unexplained exception keeps its traceback."""
    try:
        job()
    except Interrupted as stop:
        logger.warning(f"{stop} To continue:\n    {_resume_command(command)}")
        return 128 + stop.signal_number
    except ReportedElsewhere as failure:
        return failure.exit_status
    except BrokenPipeError:
        # The reader, such as `head`, has left; Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    except Exception as error:
        message = explain(error, command)
        if message is None:
            raise
        logger.error(message)
        return 1
    return 0


def explain(error: BaseException, command: str = "train") -> str | None:
    """Returns the cause and the remedy, for a mistake of the user's or a fault of the machine."""
    from yolox_distill.data.images import UnreadableImage  # Not at the top: --help needs no OpenCV.

    text, to_continue = str(error), _TO_CONTINUE.get(command, "")
    if isinstance(error, UnreadableImage):
        return f"{text}{to_continue}"
    if isinstance(error, UserError):
        # A user's line may be where memory ran out, but it is not the cause.
        cause = error.__cause__
        return (isinstance(cause, RuntimeError | MemoryError | ValueError) and explain(cause, command)) or text
    if memory := exhausted_memory(error):
        remedy = _FOR_LESS_MEMORY.get(command, "Close other programs.")
        return f"Memory ran out on the {memory}. {remedy}{to_continue}"
    if message := batch_norm_failure(error):
        return message
    if worker := re.search(r"DataLoader worker \(pid.*?(is killed by signal: [^.]*|exited unexpectedly)", text):
        return (
            f"A loader worker {worker[1]}. Most often memory or /dev/shm ran out: lower data_num_workers, or in "
            f"Docker pass --shm-size=8g.{to_continue}"
        )
    if re.search(r"Connection (closed|reset) by peer|NCCL.*(remote process|aborted)", text):
        return f"Another rank died; its own output says why.{to_continue}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error.strerror}). Make room.{to_continue}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    return None


def _resume_command(command: str) -> str:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "the same torchrun command, with --resume at its end"
    program, *arguments = sys.argv
    script = Path(program)
    start = ["python", "-m", "yolox_distill"] if script.name == "__main__.py" else ["python", program]
    words = [*(start if script.suffix == ".py" else [script.name]), *arguments]
    return shlex.join(words if command == "auto" or "--resume" in arguments else [*words, "--resume"])
