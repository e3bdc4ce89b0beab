"""Adding up step results on the device, to be read once a log line."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from yolox_distill.distributed import World
from yolox_distill.training.trainer import StepResult


@dataclass(frozen=True)
class Reading:
    means: dict[str, float]  # over the good steps since the last reading, and over the ranks
    skipped: int  # in the whole run
    streak: int  # skipped steps in a row, up to now
    loss_scale: float


class StepMeter:
    def __init__(self, device: torch.device, world: World) -> None:
        self._device, self._world = device, world
        # By the names in a step's result, which vary over a run: their sums, then their count.
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._skipped = torch.zeros((), dtype=torch.int64, device=device)
        self._streak = torch.zeros_like(self._skipped)

    def add(self, result: StepResult) -> None:
        figures = {f"loss/{term}": value for term, value in result.terms.items()} | {"grad_norm": result.gradient_norm}
        figures |= {f"gradient_share/{term}": share for term, share in result.gradient_shares.items()}
        names, values = tuple(figures), torch.stack([*figures.values(), result.good.float()])
        self._sums[names] = self._sums.get(names, 0) + torch.where(result.good, values, 0)
        bad = ~result.good
        self._skipped += bad
        self._streak = (self._streak + 1) * bad

    def read(self, loss_scale: Tensor) -> Reading:
        """The one host read; it starts a new window. Every rank must call it."""
        totals: dict[str, float] = {}
        counts: dict[str, float] = {}
        sums = self._world.average_(torch.cat(list(self._sums.values())))
        counters = torch.stack([self._skipped.float(), self._streak.float(), loss_scale])
        skipped, streak, scale, *flat = torch.cat([counters, sums]).tolist()
        for names in self._sums:
            (*values, count), flat = flat[: len(names) + 1], flat[len(names) + 1 :]
            for name, value in zip(names, values, strict=True):
                totals[name], counts[name] = totals.get(name, 0) + value, counts.get(name, 0) + count
        self._sums = {}
        means = {name: total / counts[name] for name, total in totals.items() if counts[name]}
        return Reading(means, int(skipped), int(streak), scale)

    def streak(self) -> int:
        return int(self._streak)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it."""
        sums = [(list(names), values.tolist()) for names, values in self._sums.items()]
        return {"rank_sums": self._world.gather(sums), "skipped": int(self._skipped), "streak": self.streak()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        sums = state["rank_sums"][self._world.rank % len(state["rank_sums"])]
        self._sums = {tuple(names): torch.tensor(values, device=self._device) for names, values in sums}
        self._skipped.fill_(state["skipped"])
        self._streak.fill_(state["streak"])
