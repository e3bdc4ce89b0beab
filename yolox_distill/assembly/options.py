"""What a run is told besides its Exp."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

OneOrMore = str | Path | Sequence[str | Path]


def is_hub_name(text: str) -> bool:
    return text.startswith(("timm:", "hf:"))


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    teacher: OneOrMore | None = None  # files, releases such as yolox-l, or hub names such as timm:resnet50
    teacher_exp: OneOrMore | None = None  # for the teachers that are files, in their order
    alone: bool = False  # no teacher at all, not even the Exp's own, and so no unlabelled images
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

    @property
    def teachers(self) -> list[str]:
        return [str(name) for name in _listed(self.teacher)]

    @property
    def teacher_exps(self) -> list[Path]:
        return [Path(file) for file in _listed(self.teacher_exp)]


def _listed(given: OneOrMore | None) -> Sequence[str | Path]:
    return [given] if isinstance(given, str | Path) else given or []
