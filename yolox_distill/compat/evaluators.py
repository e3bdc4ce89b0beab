"""YOLOX's evaluators, which here only carry settings."""

from dataclasses import dataclass
from typing import Any

from yolox_distill.data.source import Size
from yolox_distill.errors import UserError


@dataclass
class VOCEvaluator:
    dataloader: Any
    img_size: Size
    confthre: float
    nmsthre: float
    num_classes: int | None


@dataclass
class COCOEvaluator:
    """The table by class is always shown."""

    dataloader: Any
    img_size: Size
    confthre: float
    nmsthre: float
    num_classes: int | None
    testdev: bool = False
    per_class_AP: bool = True
    per_class_AR: bool = True

    def __post_init__(self) -> None:
        if self.testdev:
            raise UserError("COCOEvaluator's testdev is not supported. Score a labelled split with eval --split.")
