"""What a run is told besides its Exp."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    teacher: Path | None = None
    teacher_exp: Path | None = None
    checkpoint: Path | None = None  # to fine-tune from, or with `resume` to continue from
    legacy: bool = False  # the teacher and `checkpoint` expect normalised RGB input
    resume: bool = False
    allow_changes: bool = False
    device: str | None = None
    fp16: bool = False
    bf16: bool = False
    cache: Literal["ram", "disk"] | None = None
    accumulate: int = 1
    compile: bool = False
    tracker: Literal["tensorboard", "mlflow", "wandb"] = "tensorboard"
