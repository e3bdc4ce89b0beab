"""Stopping and watching runs in this process."""

import signal
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import yolox_distill as yd
from yolox_distill.distributed import World
from yolox_distill.errors import Interrupted
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.scores import Scores
from yolox_distill.training.loop import TrainingLoop
from yolox_distill.training.trainer import Trainer


def stop_after(steps, exp, **keywords):
    """Calls `train`, and sends it SIGTERM so that it saves and stops after so many more steps."""
    step, taken = Trainer.step, []

    def signalled(trainer, batch, plan):
        taken.append(plan)
        if len(taken) == steps:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, batch, plan)

    # `train` passes the signal on to this process's handler.
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
            patch.setattr(Trainer, "step", signalled)
            yd.train(exp, **keywords)
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def watched_loops():
    """Collects the training loop of each run, with its `trainer`, `loader` and `folder`."""
    run, loops = TrainingLoop.run, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingLoop, "run", lambda loop, *rest: loops.append(loop) or run(loop, *rest))
        yield loops


@contextmanager
def watched_scoring():
    """Collects each pass of a `network` over images, with its `evaluator` and the table of the `truth`."""
    detect, passes = Evaluator.detect, []

    def watching(evaluator, network, *rest, **keywords):
        passes.append(SimpleNamespace(evaluator=evaluator, network=network, truth=evaluator.annotations))
        return detect(evaluator, network, *rest, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Evaluator, "detect", watching)
        yield passes


def evaluated(checkpoint, **keywords):
    """The pass that `evaluate` scores, as `watched_scoring` gives it."""
    with watched_scoring() as passes:
        yd.evaluate(checkpoint, **keywords)
    return passes[-1]


def pretend_ap(monkeypatch, ap):
    """Gives any detections this AP, and a perfect AP50."""

    def score(evaluator, _):
        figures = {"AP": ap, "AP50": 1.0}
        return Scores(figures, dict.fromkeys(evaluator.annotations.classes, figures))

    monkeypatch.setattr(Evaluator, "score", score)


def on_two_ranks(work):
    """What `work(world)` gives on rank 0, and then on rank 1, which hears from rank 0 what that one had sent."""
    sent = []

    class First(World):
        def gather(self, value):
            sent.append(value)
            return [value] * 2

    class Second(World):
        def gather(self, _):
            return [sent.pop(0)] * 2

    return work(First(0, 2)), work(Second(1, 2))
