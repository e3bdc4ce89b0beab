"""Knowledge distillation for YOLOX detectors, with correct mixed precision."""

__version__ = "0.1.0"
