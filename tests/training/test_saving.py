"""When the loop saves, and when its ranks look for a signal."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from tests.support.builders import random_batch, tiny_parts, trainer_for
from yolox_distill.training.loop import LoopSettings, TrainingLoop
from yolox_distill.training.schedule import Schedule


def loop_through_three_epochs(ranks=1, **settings):
    """Returns the steps after which it saved, and those after which the ranks exchanged their signals."""
    settings = LoopSettings(0, print_interval=99, eval_interval=2, **settings)
    loop = TrainingLoop(trainer_for(*tiny_parts(())), None, Schedule(7, 4, 0, Mock()), None, None, settings)
    saved, exchanged = [], []
    loop._validate, loop._save_latest = Mock(), lambda: saved.append(loop.progress.step)
    loop.world = Mock(size=ranks, highest=lambda *numbers: exchanged.append(loop.progress.step) or numbers)
    for step in range(1, 22):
        loop.progress = replace(loop.progress, step=step)
        loop._after_step(random_batch(), Mock(), Mock(signal_number=0))
    return saved, exchanged


@pytest.mark.parametrize(("seconds", "saved"), [(0, [7, 14, 21]), (600, [14])])
def test_short_epochs_are_saved_only_with_a_validation(seconds, saved):
    assert loop_through_three_epochs(least_seconds_between_saves=seconds)[0] == saved


def test_several_ranks_wait_for_each_other_only_every_few_steps():
    assert loop_through_three_epochs(ranks=2) == ([7, 14, 21], [5, 7, 10, 14, 15, 20, 21])
