"""Changing an Exp's settings as the command line does, and checking their types."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from yolox_distill.config.settings import SETTINGS, Settings, setting_types
from yolox_distill.config.values import checked, conform, in_one_word, parse, type_of
from yolox_distill.errors import UserError, suggestion

_MISSPELT = 0.75  # how like a setting's name a word must be


class OverridableSettings(Settings):
    """The settings of an Exp, which remember the overrides that they were given."""

    _overridden: frozenset[str] = frozenset()

    def merge(self, overrides: Sequence[str]) -> None:
        """Applies `key value` pairs of text, as typed after a command's flags."""
        keys, texts = overrides[::2], overrides[1::2]
        for at in range(0, len(overrides), 2):
            if at:
                self._refuse_split_value(*overrides[at - 2 : at + 1])
            self._type_of(overrides[at])  # A stray word is the likelier cause of an odd count.
        if len(keys) != len(texts):
            raise UserError(f"The setting {keys[-1]!r} has no value. Overrides come in pairs: {keys[-1]} VALUE.")
        for key, text in zip(keys, texts, strict=True):
            self.override(key, text)

    def override(self, key: str, value: Any) -> None:
        """Changes one setting as the command line does. Text is parsed; a path stays a path, whatever its name."""
        hint = self._type_of(key)
        if isinstance(value, str):
            value = checked(key, value, hint, parse)
        elif key in SETTINGS:
            value = checked(key, value, hint, conform)
        setattr(self, key, value)
        self._overridden |= {key}

    def was_overridden(self, key: str) -> bool:
        """Returns whether the command line, or a keyword of the Python API, gave this setting."""
        return key in self._overridden

    def checked_settings(self) -> dict[str, Any]:
        """Returns every setting in its declared type, or says which one is wrong."""
        hints = setting_types().items()
        try:
            return {key: checked(f"The Exp's {key}", getattr(self, key), hint, conform) for key, hint in hints}
        except UserError as error:
            raise UserError(f"{error} If that attribute is your own, rename it.") from None

    def own_settings(self) -> dict[str, Any]:
        """Returns the plain values that the user's subclass adds."""
        # But for the class of YOLOX's hooks, which has attributes for them to read.
        owners = [owner for owner in reversed(type(self).__mro__) if OverridableSettings not in owner.__bases__]
        values = {key: value for owner in (*owners, self) for key, value in vars(owner).items()}
        plain = bool | int | float | str | tuple | list | dict | None
        own = (key for key in values if key[0] != "_" and key not in SETTINGS)
        return {key: values[key] for key in own if isinstance(values[key], plain)}

    def _refuse_split_value(self, key: str, text: str, following: str) -> None:
        """Stops if the word after a setting's value is no setting, even misspelt, but reads as more of that value."""
        if get_close_matches(following, [*SETTINGS, *self.own_settings()], cutoff=_MISSPELT):
            return
        if joined := in_one_word(text, following, self._type_of(key)):
            raise UserError(
                f"There is no setting {following!r}. If it belongs to {key}, write one word with commas: {key} {joined}"
            )

    def _type_of(self, key: str) -> Any:
        known = [*SETTINGS, *self.own_settings()]
        if key not in known:
            raise UserError(f"There is no setting {key!r}. {suggestion(key, known)}")
        return setting_types()[key] if key in SETTINGS else type_of(getattr(self, key))
