"""What an Exp says that would otherwise be ignored: near misses, and the parts of YOLOX that cannot be honoured."""

from difflib import get_close_matches
from functools import cache

from loguru import logger
from torch import nn

from yolox_distill.compat.loaders import NO_NORMALISING, NO_PERSPECTIVE
from yolox_distill.config.settings import SETTINGS
from yolox_distill.errors import UserError
from yolox_distill.exp.base import Exp

_NEAR = 0.84
_OTHER_NAMES = {
    "scale": "mosaic_scale",
    "mscale": "mixup_scale",
    "epochs": "max_epoch",
    "optimizer": "optimizer_name",
    "lr": "basic_lr_per_img",
    "num_workers": "data_num_workers",
    "img_size": "input_size",
}
_REFUSED_ATTRIBUTES = {
    "int8_symmetric": "For symmetric int8, pass --target tensorrt.",
    "int8_float_layers": "Every layer is quantised.",
    "int8_equalise": "Channels are always equalised.",
}
_REFUSED_HOOKS = {
    "preprocess": "Batches reach the network as the loader made them; change them there, or in a first layer.",
    "random_resize": "Choose the sizes with random_size or multiscale_range.",
    "eval": "Choose the scoring with metric, test_conf, nmsthre and max_dets.",
    "get_trainer": "The training loop cannot be replaced; add loss terms with get_distill_losses().",
}
_LOSS_PARTS = (
    *("get_losses", "get_assignments", "get_geometry_constraint", "get_in_boxes_info", "get_l1_target"),
    *("simota_matching", "dynamic_k_matching", "decode_outputs", "iou_loss", "bcewithlog_loss", "l1_loss", "use_l1"),
)


def review_attributes(exp: Exp) -> None:
    if getattr(exp, "perspective", 0):
        raise UserError(f"The Exp's {NO_PERSPECTIVE}")
    for name in ("rgb_means", "std"):
        if isinstance(getattr(exp, name, None), tuple | list):
            raise UserError(f"The Exp's {name} {NO_NORMALISING}")
    for name in _REFUSED_ATTRIBUTES.keys() & exp.own_settings().keys():
        raise UserError(f"The Exp's {name} would be ignored, so remove it. {_REFUSED_ATTRIBUTES[name]}")
    hooks = [name for name in dir(Exp) if name.startswith("get_")]
    own_methods = [name for name in dir(type(exp)) if name not in dir(Exp) and callable(getattr(type(exp), name))]
    for names, known in ((exp.own_settings(), SETTINGS), (own_methods, hooks)):
        for name in names:
            close = get_close_matches(_OTHER_NAMES.get(name, name.lower()), known, n=1, cutoff=_NEAR)
            if close:
                _warn_once(
                    type(exp).__module__, f"The Exp has {name}, which the run does not use. Did you mean {close[0]}?"
                )


def refuse_unsupported_hooks(exp: Exp) -> None:
    for name, remedy in _REFUSED_HOOKS.items():
        if callable(getattr(exp, name, None)):
            raise UserError(f"The Exp's {name}() is not supported. {remedy}")


def refuse_own_loss(network: nn.Module) -> None:
    """Refuses changes to the loss code in YOLOX's head. Ours computes no loss, so they would have no effect."""
    for module in (network, getattr(network, "head", None)):
        for name in _LOSS_PARTS:
            if getattr(module, name, False) is not False:
                raise UserError(
                    f"{type(module).__name__}.{name} is not supported: networks only predict here, and the detection "
                    "loss is YOLOX's standard one. Remove it; get_distill_losses() can add terms."
                )


@cache
def _warn_once(module: str, message: str) -> None:
    logger.warning(message)
