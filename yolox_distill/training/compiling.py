"""torch.compile for student and teacher. The losses stay eager: their shapes change with every batch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

_RECOMPILES = 64


def compile_network(network: nn.Module, multi_scale: bool, backend: str = "inductor") -> None:
    """Compiles in place, so that state-dict keys stay as they are; copies of the network are eager again."""
    # By default the compiled backward pass assumes the forward's autocast, and halves what islands keep whole.
    torch._functorch.config.backward_pass_autocast = "off"
    # Student and teacher share their code, and so its limit of 8.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _RECOMPILES)
    # Part by part, since the teacher's head is often skipped.
    for part in network.children():
        part.compile(backend=backend, dynamic=multi_scale)


def eagerly(wanted: bool = True) -> AbstractContextManager[Any]:
    """For passes that look inside a network, which compiled code does not allow."""
    return torch.compiler.set_stance("force_eager") if wanted else nullcontext()
