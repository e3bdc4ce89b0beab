"""The settings that each command for trained models reads, so that no override is accepted and then ignored."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from yolox_distill.assembly.parts import run_folder
from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import has_own

DATA_SETTINGS = ("data_dir", "train_ann", "val_ann", "test_ann", "use_sample_data", "class_map", "use_crowds")
_NETWORK = ("depth", "width", "depthwise", "act", "num_classes", "class_names", "input_size", "test_size")
_OPENING = (*_NETWORK, "fp32_modules", "output_dir", "exp_name")
_THRESHOLDS = ("test_conf", "nmsthre")
_DETECTING = (*_OPENING, *_THRESHOLDS, "batch_size")
_SCORING = ("metric", "max_dets", "data_num_workers")
_INT8 = ("int8_float_layers", "int8_equalise", "int8_symmetric", "int8_max_loss")
USED_SETTINGS = {
    **dict.fromkeys(("eval", "side-by-side"), (*_DETECTING, *DATA_SETTINGS, *_SCORING)),
    **dict.fromkeys(("predict", "label"), _DETECTING),
    "export": (*_OPENING, *DATA_SETTINGS, *_INT8),
    "profile": (*_NETWORK, "pretrained"),
}
_EXPORT_FLAGS = {"test_conf": "--with-nms --conf", "nmsthre": "--with-nms --nms", "batch_size": "--batch-size"}


def refuse_unused(
    command: str, typed: Collection[str], exp: Exp, files: Sequence[str | Path], *, int8: bool = False
) -> None:
    """Stops at an override that the command would not read, unless it repeats one that the models were trained with.

    `typed` are the keys that this call gave, and `files` the models: by default the best of the Exp's run.
    """
    used = {*USED_SETTINGS[command], *(_SCORING if int8 else ())}
    if has_own(exp, *(hook for hook in dir(Exp) if hook.startswith("get_"))):
        used.update(exp.own_settings())  # The user's hooks may read any of them.
    if exp.metric != "coco":
        used.discard("max_dets")
    if exp.was_overridden("test_size") and exp.test_size not in (None, exp.input_size):
        used.discard("input_size")
    models = files or ([] if command == "profile" else [run_folder(exp).best])
    for key in (key for key in typed if key not in used):
        if key in _THRESHOLDS or not (models and all(_was_trained_with(file, exp, key) for file in models)):
            flag = _EXPORT_FLAGS.get(key) if command == "export" else None
            beside = {"input_size": " beside --tsize", "max_dets": f" with metric {exp.metric}"}.get(key, "")
            raise UserError(
                f"The setting {key} has no effect on {command}{beside * (key in USED_SETTINGS[command])}. "
                + (f"Use {flag} instead." if flag else "Leave it out.")
            )


def _was_trained_with(file: str | Path, exp: Exp, key: str) -> bool:
    with suppress(UserError):
        if Path(file).is_file() and (checkpoint := load_checkpoint(file)).is_ours:
            return bool(checkpoint.setting(key) == getattr(exp, key))
    return False
