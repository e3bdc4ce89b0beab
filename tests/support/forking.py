"""Programs that are forked from one interpreter which has imported torch, since that takes most of a short run."""

import gc
import multiprocessing
import os
import runpy
import sys

import torch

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


def _become(words, environment, output_file):
    os.setsid()
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))  # torch read that variable before the fork.
    with output_file.open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if os.isatty(2):  # The inherited objects take their descriptors for those of files.
        sys.stdout, sys.stderr = (os.fdopen(stream, "w", 1, "utf-8", closefd=False) for stream in (1, 2))
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__")
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")
