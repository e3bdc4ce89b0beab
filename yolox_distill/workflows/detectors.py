"""A `Detector` from a file and, for a custom network, its Exp."""

from pathlib import Path
from typing import Any

from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.compat.user_code import blaming
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.inference.detector import Detector
from yolox_distill.inference.onnx_model import is_onnx
from yolox_distill.workflows.networks import builder_of, chosen_classes, chosen_size, load_network


@blaming()
def load_detector(path: str | Path, exp: Exp | None = None, **options: Any) -> Detector:
    """Takes the keywords of `Detector.load`. They win over the Exp's overrides, and those over the file's record."""
    path = Path(path).expanduser()
    if exp is None:
        return Detector.load(path, **options)
    exp = checked_copy(exp)
    given = {key: value for key, value in options.items() if value is not None}
    if is_onnx(path):
        overridden = {"size": "test_size", "classes": "class_names"}
        settings = {option: getattr(exp, key) for option, key in overridden.items() if exp.was_overridden(key)}
        return Detector.load(path, **settings | given)
    checkpoint = load_checkpoint(path)
    settings = {"size": chosen_size(exp, checkpoint.info), "classes": chosen_classes(exp, checkpoint.info)}
    if builder := builder_of(checkpoint, exp):
        settings["network"] = load_network(checkpoint, builder, "-f")
    return Detector.load(checkpoint, **settings | given)
