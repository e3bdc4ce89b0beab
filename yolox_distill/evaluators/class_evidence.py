"""Reading a network's class order from what it calls the labelled boxes that it finds.

No order is chosen for its AP, which would flatter a weak network: each class needs a clear majority of its own.
`votes` counts boxes by the data's class and the network's output, and an order gives each class its output, or -1.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_MAJORITY = 0.6
_DOUBT = 3  # votes that are counted against every output, so that a majority takes five boxes or more
_FEWEST_VOTES = 5
_HARDLY_EVER, _SELDOM = 0.1, 0.2


def shown_outputs(votes: NDArray[np.float64]) -> dict[int, int]:
    """Returns the output of each class that has a clear majority. Where two name one output, the clearer has it."""
    shares, outputs = votes / (votes.sum(axis=1, keepdims=True) + _DOUBT), dict[int, int]()
    for label in np.argsort(-shares.max(axis=1), kind="stable").tolist():
        output = int(shares[label].argmax())
        if shares[label, output] > _MAJORITY and output not in outputs.values():
            outputs[label] = output
    return outputs


def contradicts(votes: NDArray[np.float64], order: Sequence[int]) -> bool:
    """Returns whether the votes speak against this order. Confusing a class with a similar one does not."""
    known = [label for label, output in enumerate(order) if output >= 0 and votes[label].any()]
    answers = set(votes[known].argmax(axis=1).tolist())
    if len(known) > 1 and len(answers) == 1:
        return False  # A network that has one answer for everything shows no order.
    moved = {label: output for label, output in shown_outputs(votes).items() if order[label] not in (-1, output)}
    vacated = {order[label] for label in moved}
    for label, output in moved.items():
        if output in vacated or votes[label, order[label]] < _HARDLY_EVER * votes[label].sum():
            return True
    # Classes with too few boxes for a majority each may still speak together, if each has an answer of its own.
    total, agreeing = votes[known].sum(), sum(votes[label, order[label]] for label in known)
    is_consistent = len(answers) == len(known) and votes[known].max(axis=1).sum() > (1 - _SELDOM) * total
    return bool(is_consistent and total >= _FEWEST_VOTES and agreeing < _SELDOM * total)


def whole_order(votes: NDArray[np.float64], assumed: Sequence[int]) -> list[int] | None:
    """Returns the other order than `assumed` that the votes show, if they place all classes or all but one."""
    outputs, left = dict[int, int](), votes.copy()
    while shown := shown_outputs(left):
        outputs |= shown
        left[list(shown)] = left[:, list(shown.values())] = 0
    free = sorted(set(range(votes.shape[1])) - set(outputs.values()))
    # One class that has moved may only be mistaken for another, which the network never finds.
    moved = sum(assumed[label] != output for label, output in outputs.items())
    if votes.shape[0] != votes.shape[1] or len(free) > 1 or moved < 2:
        return None
    return [outputs[label] if label in outputs else free[0] for label in range(len(votes))]
