"""The frozen configuration that every command works from, in which each value knows where it came from."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import FrozenInstanceError
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn

from yolox_distill.config.settings import SETTINGS, Settings, setting_types
from yolox_distill.config.values import checked, conform
from yolox_distill.exp.base import Exp
from yolox_distill.exp.presets import PRESETS
from yolox_distill.exp.review import review_attributes
from yolox_distill.structures import LARGEST_STRIDE
from yolox_distill.training.folder import RunFolder


class Layer(IntEnum):
    """Where a setting's value comes from. A higher layer wins."""

    DEFAULT = 0
    PRESET = 1
    EXP = 2  # the user's class, even where it repeats the default
    COMMAND = 3  # what the command works out, as the defaults of --int8 or the size of the generated sample
    SAVED = 4  # the run that is resumed
    OVERRIDE = 5  # a flag, a `key value` pair or a keyword of the Python API


class RunConfig(Settings):
    """All settings, checked and frozen, with the Exp that they were read from. Make one with `RunConfig.of`."""

    _exp: Exp
    _layers: dict[str, Layer]
    _shares_exp: bool

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __setattr__(self, key: str, value: Any) -> NoReturn:
        raise FrozenInstanceError(f"cannot assign to {key}: use with_values()")

    @classmethod
    def of(cls, exp: Exp) -> "RunConfig":
        """Returns the configuration that an Exp describes. The Exp is left as it was."""
        values, layers = exp.checked_settings(), {key: _layer_in(exp, key) for key in SETTINGS}
        review_attributes(exp)
        if layers["input_size"] >= Layer.EXP:  # The sizes that the user did not set follow the one that they did.
            if layers["test_size"] < Layer.EXP:
                values["test_size"] = values["input_size"]
            if layers["random_size"] == Layer.PRESET and values["random_size"]:
                values["random_size"] = _rescaled_heights(_owner(exp, "random_size"), values["input_size"][0])
        return cls(**values, _exp=deepcopy(exp), _layers=layers, _shares_exp=False)

    def is_set(self, key: str) -> bool:
        """Returns whether anything but a default or a preset gave this setting."""
        return self._layers[key] >= Layer.EXP

    def is_overridden(self, key: str) -> bool:
        return self._layers[key] == Layer.OVERRIDE

    def override_or(self, key: str, fallback: Any = None) -> Any:
        """Returns the setting if an override gave it, and else `fallback`."""
        return getattr(self, key) if self.is_overridden(key) else fallback

    def with_values(self, layer: Layer = Layer.COMMAND, /, **values: Any) -> "RunConfig":
        """Returns a configuration with those of these values that no higher layer has given."""
        taken = {key: value for key, value in values.items() if self._layers[key] <= layer}
        return self._changed(self._layers | dict.fromkeys(taken, layer), taken)

    def replaced(self, **values: Any) -> "RunConfig":
        """Returns a configuration with these values, whichever layer gave the old ones."""
        return self._changed(self._layers | {key: max(self._layers[key], Layer.COMMAND) for key in values}, values)

    def with_overrides(self, overrides: Mapping[str, Any]) -> "RunConfig":
        """Returns what the same Exp gives under further overrides. It is scored at the `input_size` among them."""
        exp = deepcopy(self._exp)
        follows = {"test_size": overrides["input_size"]} if "input_size" in overrides else {}
        for key, value in {**follows, **overrides}.items():
            exp.override(key, value)
        return RunConfig.of(exp)

    def _changed(self, layers: Mapping[str, Layer], values: Mapping[str, Any]) -> "RunConfig":
        typed = {key: checked(f"The Exp's {key}", values[key], setting_types()[key], conform) for key in values}
        return RunConfig(**vars(self) | typed | {"_layers": layers})

    def exp(self) -> Exp:
        """Returns an Exp that holds these values, for calling its hooks: a new copy, unless `sharing_one_exp`."""
        exp = self._exp if self._shares_exp else deepcopy(self._exp)
        for key, value in self.values.items():
            if not isinstance(getattr(type(exp), key), property):
                setattr(exp, key, value)
        return exp

    def sharing_one_exp(self) -> "RunConfig":
        """Returns a configuration whose hooks are all called on one copy, since they may leave each other state."""
        return self if self._shares_exp else RunConfig(**vars(self) | {"_exp": self.exp(), "_shares_exp": True})

    def after_hooks(self) -> "RunConfig":
        """Returns the configuration with the settings that hooks have changed on the shared Exp since `exp()`."""
        now = self._exp.checked_settings()
        return self.replaced(**{key: value for key, value in now.items() if value != getattr(self, key)})

    def has_own(self, *hooks: str) -> bool:
        """Returns whether the Exp's class overrides any of these hooks."""
        return any(getattr(self.exp_class, hook) is not getattr(Exp, hook) for hook in hooks)

    @property
    def exp_class(self) -> type[Exp]:
        return type(self._exp)

    @property
    def values(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in SETTINGS}

    @property
    def own_values(self) -> dict[str, Any]:
        """The plain attributes that the user's Exp adds."""
        return self._exp.own_settings()

    @property
    def eval_size(self) -> tuple[int, int]:
        """The size at which the network is validated, scored and exported."""
        return self.test_size or self.input_size

    @property
    def run_folder(self) -> RunFolder:
        return RunFolder(Path(self.output_dir).expanduser() / (self.exp_name or self.exp_class.__name__.lower()))


def _owner(exp: Exp, key: str) -> Any:
    """Returns the instance or the class that holds this attribute."""
    return next(owner for owner in (exp, *type(exp).__mro__) if key in vars(owner))


def _layer_in(exp: Exp, key: str) -> Layer:
    if exp.was_overridden(key):
        return Layer.OVERRIDE
    owner = _owner(exp, key)
    return Layer.DEFAULT if owner in Settings.__mro__ else Layer.PRESET if owner in PRESETS.values() else Layer.EXP


def _rescaled_heights(preset: type[Exp], height: int) -> tuple[int, int]:
    """Returns the preset's `random_size` for inputs of another height."""
    low, high = (max(round(bound * (height / preset.input_size[0])), 2) for bound in preset.random_size or ())
    return min(low, height // LARGEST_STRIDE), high
