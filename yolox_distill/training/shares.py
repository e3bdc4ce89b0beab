"""Each term's share of the gradient that reaches the neck, and holding the teacher's share at a target."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

_MOST_CHANGE = 4.0  # in one adjustment but the first
_FACTOR_RANGE = (1e-6, 1e6)


class NeckGradients(NamedTuple):
    """The norms of the gradients that reach the student's neck, times the loss scale."""

    of_terms: dict[str, Tensor]
    of_losses: Tensor  # in the order of the losses, the detection loss first

    def shares(self) -> dict[str, Tensor]:
        norms = torch.stack(list(self.of_terms.values()))
        return dict(zip(self.of_terms, (norms / norms.sum()).nan_to_num(0, 0, 0), strict=True))


def neck_gradients(losses: Mapping[str, Mapping[str, Tensor]], neck: Sequence[Tensor], scale: Tensor) -> NeckGradients:
    """Measures each term's gradient at the maps `neck`, by a short backward pass that changes no `.grad`.

    `neck` includes the backbone's maps, for the losses that enter there.
    """

    def gradient(term: Tensor) -> Tensor:
        if not term.requires_grad:
            return scale.new_zeros(())
        levels = torch.autograd.grad(term * scale, neck, retain_graph=True, materialize_grads=True)
        # torch 2.9's zeros for an unused map require a gradient.
        return torch.cat([level.detach().float().flatten() for level in levels])

    of_terms, of_losses = {}, []
    for terms in losses.values():
        whole = scale.new_zeros(())
        for name, term in terms.items():
            part = gradient(term)
            of_terms[name], whole = torch.linalg.vector_norm(part), whole + part
        of_losses.append(torch.linalg.vector_norm(whole))
    return NeckGradients(of_terms, torch.stack(of_losses))


class ShareKeeper(nn.Module):
    """A factor on each distillation loss that holds its gradient at a ratio to the detection loss's.

    A loss whose ratio is None keeps its weight.
    """

    factors: Tensor
    adjusted: Tensor

    def __init__(self, ratios: Sequence[float | None]) -> None:
        super().__init__()
        self.ratios = tuple(ratios)
        self.register_buffer("factors", torch.ones(len(ratios)))
        self.register_buffer("adjusted", torch.zeros((), dtype=torch.bool))

    def adjust(self, norms: Tensor, distill_scale: float | Tensor, good: Tensor) -> None:
        """Updates the factors from `NeckGradients.of_losses`. The schedule's `distill_scale` applies on top."""
        good = good & (norms[0] > 0)  # Unlabelled images alone give nothing to measure against.
        pairs = zip(self.ratios, norms[1:], strict=True)
        wanted = torch.stack([own if ratio is None else norms[0] * ratio * distill_scale for ratio, own in pairs])
        ratio = (wanted / norms[1:]).nan_to_num(1, 1, 1)
        # One batch is a noisy measure, so later adjustments go half the way.
        change = torch.where(self.adjusted, ratio.sqrt().clamp(1 / _MOST_CHANGE, _MOST_CHANGE), ratio)
        self.factors.copy_(torch.where(good, (self.factors * change).clamp(*_FACTOR_RANGE), self.factors))
        self.adjusted |= good
