"""What a network may cost on its device. It imports no torch, since flags are parsed into it."""

import re
from dataclasses import dataclass
from typing import Literal

from yolox_distill.errors import UserError

Unit = Literal["ms", "px", "GFLOPs"]
_UNITS: dict[str, Unit] = {"": "ms", "ms": "ms", "px": "px", "gflop": "GFLOPs", "gflops": "GFLOPs"}


@dataclass(frozen=True)
class Budget:
    """A limit on one image: its latency, the longer side of the network's input, or the network's operations."""

    amount: float
    unit: Unit = "ms"

    @classmethod
    def parse(cls, given: str | float) -> "Budget":
        """Returns the budget that 15, "15ms", "320px" or "0.5gflops" stands for."""
        parts = re.fullmatch(r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+) *([a-z]*)", str(given).strip().lower())
        if not (parts and parts[2] in _UNITS and float(parts[1]) > 0):
            raise UserError(
                f"--budget is a number above 0 with its unit, not {given!r}. Give a latency as 15ms, the input's "
                "longer side as 320px, or operations as 0.5gflops."
            )
        return cls(float(parts[1]), _UNITS[parts[2]])

    @property
    def ms(self) -> float | None:
        """The milliseconds, or None if the budget is no time."""
        return self.amount if self.unit == "ms" else None

    def __str__(self) -> str:
        return f"{self.amount:g} {self.unit}"
