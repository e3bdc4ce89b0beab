"""Programs that are forked from one interpreter which has imported torch, since that takes most of a short run."""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import traceback
from functools import partial

import torch

_START = subprocess.Popen.__init__
_SERVER = multiprocessing.get_context("forkserver")
# torch imports its compiler with the first optimizer.
_SERVER.set_forkserver_preload(
    [__name__, "tests.support.runs", "tests.support.plans", "torch.distributed.run", "torch._dynamo"]
)


class ForkedProgram:
    """Runs the words that would follow `python` in a session of its own. It answers as a `Popen` does."""

    def __init__(self, words, environment, output_file):
        self._process = _SERVER.Process(target=_become, args=(words, environment, output_file))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


def _forking_ranks(popen, args, **options):
    """Lets a launcher in a forked program fork its ranks too. `Popen` sets each up as ever, but reaches no exec."""
    if args[0] == sys.executable and "RANK" in (options.get("env") or {}):
        options["preexec_fn"] = partial(_end_as_rank, [word for word in args[1:] if word != "-u"], options["env"])
    _START(popen, args, **options)


def _end_as_rank(words, environment):
    # What an exec would drop. The launcher waits until one of these descriptors is closed.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    status = 1
    try:
        _run(words, environment)
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(status)


def _become(words, environment, output_file):
    os.setsid()
    gc.freeze()
    with output_file.open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if os.isatty(2):  # The inherited objects take their descriptors for those of files.
        sys.stdout, sys.stderr = (os.fdopen(stream, "w", 1, "utf-8", closefd=False) for stream in (1, 2))
    subprocess.Popen.__init__ = _forking_ranks
    _run(words, environment)


def _run(words, environment):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))  # torch read that variable before the fork.
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__")
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")
