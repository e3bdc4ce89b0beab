"""Settling a command's configuration, so that no override is accepted and then ignored."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.config.settings import SETTINGS, TRAINING_COMMANDS
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.run_config import RunConfig

_THRESHOLDS = ("test_conf", "nmsthre")
_EXPORT_FLAGS = {"test_conf": "--with-nms --conf", "nmsthre": "--with-nms --nms", "batch_size": "--batch-size"}


def settle(
    command: str, exp: Exp, typed: Collection[str], files: Sequence[Path] = (), *, int8: bool = False
) -> RunConfig:
    """Returns the Exp's configuration, unless the command would not read one of the overrides that were `typed`.

    An override may repeat one that the models in `files` were trained with: by default the best of the Exp's run.
    """
    config = RunConfig.of(exp)
    if command in TRAINING_COMMANDS:
        return config
    forms = {command, f"{command} --int8"} if int8 else {command}
    read = {key for key, setting in SETTINGS.items() if forms.intersection(setting.read_by)}
    if config.has_own(*(hook for hook in dir(Exp) if hook.startswith("get_"))):
        read.update(config.own_values)  # The user's hooks may read any of them.
    displaced = {"max_dets": f" with metric {config.metric}"} if config.metric != "coco" else {}
    if config.override_or("test_size") not in (None, config.input_size):
        displaced["input_size"] = " beside --tsize"
    models = files or ([] if command == "profile" else [config.run_folder.best])
    for key in (key for key in typed if key not in read or key in displaced):
        if key in _THRESHOLDS or not (models and all(_was_trained_with(file, config, key) for file in models)):
            flag = _EXPORT_FLAGS.get(key) if command == "export" else None
            raise UserError(
                f"The setting {key} has no effect on {command}{displaced[key] if key in read else ''}. "
                + (f"Use {flag} instead." if flag else "Leave it out.")
            )
    return config


def _was_trained_with(file: Path, config: RunConfig, key: str) -> bool:
    with suppress(UserError):
        if file.is_file() and (checkpoint := load_checkpoint(file)).is_ours:
            return key in SETTINGS and bool(checkpoint.setting(key) == getattr(config, key))
    return False
