"""torch.compile for student and teacher. The losses stay eager: their shapes change with every batch."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

_RECOMPILES = 64


@contextmanager
def compiled(networks: Iterable[nn.Module], multi_scale: bool, backend: str = "inductor") -> Iterator[None]:
    """Compiles in place, and holds the flags of torch that the compiled code needs until the block ends.

    State-dict keys stay as they are, and copies of a network are eager again.
    """
    for network in networks:
        # Part by part, since the teacher's head is often skipped.
        for part in network.children():
            part.compile(backend=backend, dynamic=multi_scale)
    with (
        # By default the compiled backward pass assumes the forward's autocast, and halves what islands keep whole.
        torch._functorch.config.patch(backward_pass_autocast="off"),
        # Student and teacher share their code, and so its limit of 8.
        torch._dynamo.config.patch(recompile_limit=max(torch._dynamo.config.recompile_limit, _RECOMPILES)),
    ):
        yield


def eagerly(wanted: bool = True) -> AbstractContextManager[Any]:
    """Returns a context in which compiled networks run eagerly, for passes that look inside them."""
    return torch.compiler.set_stance("force_eager") if wanted else nullcontext()
