"""Running an Exp's YOLOX loader hooks, and taking over the settings that they chose."""

import warnings
from pathlib import Path

from yolox_distill.compat.datasets import OPENING, Opening
from yolox_distill.compat.helpers import get_world_size
from yolox_distill.compat.translation import HookedDataset, Side, evaluation_side, training_side
from yolox_distill.errors import UserError
from yolox_distill.exp.base import Exp
from yolox_distill.exp.yolox_hooks import call_hook

_TRAINING_HOOKS = ("get_dataset", "get_data_loader")
_EVALUATION_HOOKS = ("get_eval_dataset", "get_eval_loader", "get_evaluator")


def overrides_loader_hooks(exp: Exp, *, training: bool) -> bool:
    hooks = _EVALUATION_HOOKS + (_TRAINING_HOOKS if training else ())
    return any(getattr(type(exp), name) is not getattr(Exp, name) for name in hooks)


def open_through_hooks(exp: Exp, *, training: bool) -> HookedDataset:
    """What was typed on the command line wins over what a hook has written into it."""
    typed_folder = Path(exp.data_dir).resolve() if exp.data_dir and exp.was_overridden("data_dir") else None
    opening, ranks = Opening(exp.class_names, typed_folder), get_world_size()
    exp.test_size = exp.test_size or exp.input_size
    token = OPENING.set(opening)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            train = Side()
            if training:
                loader = call_hook(exp.get_data_loader, exp.batch_size, ranks > 1, no_aug=False, cache_img=None)
                train = training_side(loader, exp.batch_size // ranks)
            val = evaluation_side(call_hook(exp.get_evaluator, exp.batch_size, ranks > 1, testdev=False, legacy=False))
    finally:
        OPENING.reset(token)
    if train.wants_cache and getattr(train.dataset, "cache_type", "ram") != "ram":
        raise UserError("A dataset's cache_type other than 'ram' is not supported. Pass --cache disk instead.")
    for key, value in (train.settings | val.settings).items():
        if not exp.was_overridden(key):
            setattr(exp, key, value)
    exp.check()
    return HookedDataset(train, val, opening, exp.num_classes)
