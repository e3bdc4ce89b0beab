"""Knowledge distillation for YOLOX detectors, with correct mixed precision. docs/python-api.md shows the calls."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from yolox_distill.errors import UserError

# Optional libraries report to their makers unless told otherwise. Some read the switch once, when they are imported,
# which a user's program or Exp file may do before any call of ours.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

__version__ = "0.2.0"
__all__ = [
    "Comparison",
    "Delivery",
    "Detections",
    "Detector",
    "Exp",
    "ExportResult",
    "Frame",
    "Scores",
    "TrainResult",
    "UserError",
    "auto",
    "compare",
    "evaluate",
    "export",
    "train",
]

if TYPE_CHECKING:
    from yolox_distill.api import auto, compare, evaluate, export, train
    from yolox_distill.commands.export import ExportResult
    from yolox_distill.commands.train import TrainResult
    from yolox_distill.evaluators.scores import Scores
    from yolox_distill.exp import Exp
    from yolox_distill.inference.detector import Detections, Detector
    from yolox_distill.inference.frames import Frame
    from yolox_distill.trials.comparison import Comparison
    from yolox_distill.trials.delivery import Delivery
else:
    _HOMES = {"Detections": "inference.detector", "Detector": "inference.detector", "Frame": "inference.frames"}

    def __getattr__(name: str) -> Any:
        """Imports torch at the first use of a name, so that `--help` answers at once."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
