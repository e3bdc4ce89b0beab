"""Class orders from hand-written votes: a row for each class of the data, a column for each output."""

import numpy as np
import pytest

from yolox_distill.evaluators.class_evidence import contradicts, read_order


@pytest.mark.parametrize(
    ("votes", "is_contradicted", "order"),
    [
        ([[40, 1, 0], [2, 30, 0], [0, 0, 9]], False, None),
        ([[0, 0, 0], [0, 0, 0], [0, 0, 0]], False, None),
        ([[90, 0, 0], [20, 0, 0], [12, 0, 0]], False, None),  # it calls everything by the commonest class
        ([[0, 0, 90], [0, 0, 20], [0, 0, 1]], False, None),  # or by another
        ([[1, 5, 4], [4, 1, 5], [5, 4, 1]], False, None),  # it guesses
        ([[90, 0, 0], [0, 4, 16], [0, 0, 0]], False, None),  # it confuses a class with one that the split lacks
        ([[90, 0, 0], [0, 1, 3], [0, 3, 1]], False, None),  # swapping would score higher, by chance
        ([[1, 40, 0], [0, 2, 30], [9, 0, 0]], True, [2, 0, 1]),
        ([[0, 40, 0], [30, 0, 0], [0, 0, 0]], True, [1, 0, 2]),  # the last is all that is left
        ([[90, 0, 0], [0, 9, 30], [0, 30, 9]], True, [0, 2, 1]),  # two similar classes
        ([[90, 0, 0], [0, 0, 20], [0, 0, 0]], True, None),  # swapped, or always mistaken
        ([[0, 2, 0], [0, 0, 2], [2, 0, 0]], True, None),  # too few boxes to say which order
    ],
)
def test_another_order_takes_a_clear_majority_for_each_class(votes, is_contradicted, order):
    labels, is_whole = read_order(np.array(votes, dtype=float), [[0, 1, 2]], [True] * 3)
    assert (labels if is_whole else None) == (order if is_contradicted else [0, 1, 2])


def test_a_class_that_the_network_lacks_says_nothing_of_its_order():
    assert not contradicts(np.array([[20.0, 0, 0], [0, 0, 20]]), [0, -1, -1])


@pytest.mark.parametrize(
    ("votes", "orders", "needed", "reading"),
    [
        ([[0, 20], [20, 0]], [[0, 1], [1, 0]], [True, True], ([1, 0], True)),
        ([[0, 0], [20, 0]], [[0, 1]], [False, True], ([1, -1], True)),  # no network knows a class without boxes
        ([[0, 0, 20], [20, 0, 0]], [], [True, True], ([1, -1, 0], True)),  # more outputs than classes
        ([[0, 0, 20], [0, 0, 0]], [], [True, True], ([-1, -1, 0], False)),
        ([[30, 0, 0], [0, 0, 20]], [[0, 0, 1]], [True, True], ([0, 0, 1], True)),  # either merged output will do
        ([[0, 30, 0], [0, 0, 20]], [[0, 0, 1]], [True, True], ([0, 0, 1], True)),
        ([[0, 0, 30], [20, 0, 0]], [[0, 0, 1]], [True, True], ([1, -1, 0], False)),
    ],
)
def test_outputs_and_classes_need_not_pair_off(votes, orders, needed, reading):
    assert read_order(np.array(votes, dtype=float), orders, needed) == reading
