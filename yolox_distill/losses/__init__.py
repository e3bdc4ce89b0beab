"""SimOTA and the YOLOX detection loss (Ge et al. 2021): batched, in float32, without host synchronisation."""

from yolox_distill.losses.assignment import simota
from yolox_distill.losses.detection import detection_loss

__all__ = ["detection_loss", "simota"]
