"""The built-in methods, and reading a choice of them as `--distill` and `Exp.distill` name it."""

import math
from collections.abc import Mapping, Sequence

from yolox_distill.distill import feature_losses, prediction_losses
from yolox_distill.distill.base import DistillLoss
from yolox_distill.errors import UserError, suggestion

METHODS: dict[str, type[DistillLoss]] = {
    "objectness": prediction_losses.ObjectnessLoss,
    "bckd": prediction_losses.BinaryClassificationLoss,
    "backbone": feature_losses.BackboneLoss,
    "cwd": feature_losses.ChannelWiseLoss,
    "pkd": feature_losses.PearsonLoss,
    "hint": feature_losses.HintLoss,
    "weighted_hint": feature_losses.WeightedHintLoss,
    "mgd": feature_losses.MaskedGenerativeLoss,
    "fgd": feature_losses.FocalGlobalLoss,
    "crosskd": prediction_losses.CrossHeadLoss,
}
# Label assignment distillation (Nguyen et al. 2022) has no term: SimOTA runs on the teacher's predictions.
LAD = "lad"


def method_weights(recipe: Mapping[str, float] | Sequence[str]) -> dict[str, float]:
    """Returns each method's weight, from a mapping or from entries such as "cwd" and "cwd=4"."""
    defaults = {name: method.loss_weight for name, method in METHODS.items()} | {LAD: 1.0}
    return {name: defaults[name] if weight is None else weight for name, weight in given_weights(recipe).items()}


def given_weights(recipe: Mapping[str, float] | Sequence[str]) -> dict[str, float | None]:
    """Returns the weight that each method is named with, or None where it has none."""
    entries = [f"{name}={weight}" for name, weight in recipe.items()] if isinstance(recipe, Mapping) else recipe
    weights = dict[str, float | None]()
    for entry in (part for text in entries for part in text.split(",")):
        name, has_weight, weight = (part.strip() for part in entry.partition("="))
        if name not in METHODS and name != LAD:
            raise UserError(f"There is no distillation method {name!r}. {suggestion(name, [*METHODS, LAD])}")
        if name in weights:
            raise UserError(f"distill names {name!r} twice. Name it once, with a weight: {name}=2.")
        weights[name] = _weight(name, weight) if has_weight else None
    return weights


def _weight(name: str, text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise UserError(f"The weight of {name} must be a number from 0, as in {name}=2, not {text!r}.")
