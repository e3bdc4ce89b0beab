"""Every setting of an Exp, with its type and default. docs/settings.md explains them."""

from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal, get_type_hints

from yolox_distill.errors import UserError, suggestion
from yolox_distill.exp.values import Mismatch, Rule, checked, conform, in_one_word, parse, type_of

Count = Annotated[int, Rule("a whole number from 1", lambda n: n >= 1)]
Whole = Annotated[int, Rule("a whole number from 0", lambda n: n >= 0)]
Positive = Annotated[float, Rule("a number above 0", lambda x: x > 0)]
Amount = Annotated[float, Rule("a number from 0", lambda x: x >= 0)]
Share = Annotated[float, Rule("a number from 0 to 1", lambda x: 0 <= x <= 1)]
Fraction = Annotated[float, Rule("a number between 0 and 1", lambda x: 0 < x < 1)]
Size = Annotated[
    tuple[int, int],
    Rule(
        "a height and width that are multiples of 32 (as in 320, or 320,640)",
        lambda size: all(n > 0 and n % 32 == 0 for n in size),
    ),
]
Scales = Annotated[tuple[float, float], Rule("a range (low, high) above 0", lambda pair: 0 < pair[0] <= pair[1])]
Spread = Amount | Annotated[tuple[float, float], Rule("a range (low, high)", lambda pair: pair[0] <= pair[1])]
Names = tuple[str, ...]

# Exp files from before these were settings may have attributes of their own by these names.
_NEWER = ("pretrained", "class_map", "teacher_size")
_MISSPELT = 0.75  # how like a setting's name a word must be


class Settings:
    """YOLOX's names and, unless a comment says otherwise, its defaults."""

    # The network
    depth: Positive = 1.0
    width: Annotated[float, Rule("a number from 0.016 (1/64)", lambda x: x >= 1 / 64)] = 1.0
    depthwise: bool = False
    act: Literal["silu", "relu", "lrelu"] = "silu"
    num_classes: Count | None = None  # from the data
    class_names: Names | None = None
    pretrained: str | None = None  # a release or a file to start from

    # The data
    data_dir: str | None = None
    train_ann: str | None = None  # found in data_dir
    val_ann: str | None = None
    test_ann: str | None = None
    class_map: dict[str, str | None] | None = None
    use_crowds: bool = False
    use_sample_data: bool = False
    unlabeled_dir: str | None = None
    unlabeled_share: Fraction = 0.5
    data_num_workers: Whole = 4  # unless it is set, training takes its number from the cores
    input_size: Size = (640, 640)
    multiscale_range: Whole = 5
    random_size: Annotated[tuple[int, int], Rule("a range (low, high) from 1", lambda p: 1 <= p[0] <= p[1])] | None = (
        None
    )

    # Augmentation
    mosaic_prob: Share = 1.0
    mixup_prob: Share = 1.0
    enable_mixup: bool = True
    hsv_prob: Share = 1.0
    flip_prob: Share = 0.5
    degrees: Spread = 10.0
    translate: Spread = 0.1
    shear: Spread = 2.0
    mosaic_scale: Scales = (0.1, 2.0)
    mixup_scale: Scales = (0.5, 1.5)

    # The schedule and the optimizer
    batch_size: Count = 64
    max_epoch: Count = 300
    warmup_epochs: Amount = 5.0
    no_aug_epochs: Whole = 15
    scheduler: Literal["yoloxwarmcos", "warmcos", "cos", "multistep"] = "yoloxwarmcos"
    milestones: tuple[Count, ...] = ()
    gamma: Positive = 0.1
    basic_lr_per_img: Positive = 0.01 / 64
    fine_tune_lr_per_img: Positive | None = None
    warmup_lr: Amount = 0.0
    min_lr_ratio: Share = 0.05
    optimizer_name: Literal["sgd", "adamw"] = "sgd"
    momentum: Annotated[float, Rule("a number from 0 to below 1", lambda x: 0 <= x < 1)] = 0.9
    weight_decay: Amount = 5e-4
    max_grad_norm: Positive | None = 10.0  # YOLOX does not clip, and short runs then collapse at random
    ema: bool = True
    ema_decay: Share = 0.9998
    ema_ramp_steps: Count = 2000
    seed: Whole | None = None

    # Distillation
    distill: dict[str, Amount] | Names = ("objectness", "cwd", "backbone", "lad")
    distill_schedule: Literal["constant", "cosine"] = "constant"
    distill_ramp: Share = 0.0
    distill_stop: Share = 1.0
    distill_share: Fraction | None = None
    distill_share_interval: Whole = 50
    lad: bool | None = None  # as `distill` says
    teacher_size: Size | None = None  # the teacher's own if that is much larger, else input_size
    teacher_classes: Names | None = None
    teacher_check_images: Whole = 200

    # Precision
    fp32_modules: Names = ()
    teacher_fp32_modules: Names = ()
    max_bad_steps: Count = 30

    # int8
    int8_float_layers: Names | None = None  # found by measuring
    int8_equalise: bool = True
    int8_symmetric: bool = False
    int8_max_loss: Share = 0.1

    # Evaluation
    test_size: Size | None = (640, 640)
    test_conf: Share = 0.01
    nmsthre: Share = 0.65
    metric: Literal["coco", "voc07", "voc"] = "coco"
    max_dets: Annotated[int, Rule("a whole number above 10", lambda n: n > 10)] = 100
    eval_interval: Count = 10
    patience: Count | None = None

    # The run folder
    output_dir: str = "YOLOX_outputs"
    exp_name: str | None = None  # the Exp file's name
    print_interval: Count = 10
    save_minutes: Positive | None = 30.0
    save_history_ckpt: bool = False  # YOLOX keeps every one
    max_history_ckpts: Count = 5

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
        elif key not in self.own_settings():
            value = checked(key, value, hint, conform)
        setattr(self, key, value)
        self._overridden |= {key}

    def _refuse_split_value(self, key: str, text: str, following: str) -> None:
        """Stops if the word after a setting's value is no setting, even misspelt, but reads as more of that value."""
        if get_close_matches(following, [*setting_types(), *self.own_settings()], cutoff=_MISSPELT):
            return
        if joined := in_one_word(text, following, self._type_of(key)):
            raise UserError(
                f"There is no setting {following!r}. If it belongs to {key}, write one word with commas: {key} {joined}"
            )

    def _type_of(self, key: str) -> Any:
        known = [*setting_types(), *self.own_settings()]
        if key not in known:
            raise UserError(f"There is no setting {key!r}. {suggestion(key, known)}")
        return type_of(getattr(self, key)) if key in self.own_settings() else setting_types()[key]

    def check(self) -> None:
        """Gives every setting its declared type, or says which one is wrong."""
        for key, hint in setting_types().items():
            value = getattr(self, key)
            if is_own(self, key):
                continue
            typed = checked(f"The Exp's {key}", value, hint, conform)
            if repr(typed) != repr(value) and not isinstance(getattr(type(self), key), property):
                setattr(self, key, typed)

    def was_overridden(self, key: str) -> bool:
        """Returns whether the command line, or a keyword of the Python API, gave this setting."""
        return key in self._overridden

    def own_settings(self) -> list[str]:
        """The names of the plain values that a subclass adds."""
        owners = [owner for owner in reversed(type(self).__mro__) if Settings not in owner.__bases__]
        values = {key: value for owner in (*owners, self) for key, value in vars(owner).items()}
        plain = bool | int | float | str | tuple | list | dict | None
        return [
            key
            for key, value in values.items()
            if isinstance(value, plain) and key[0] != "_" and (key not in setting_types() or is_own(self, key))
        ]


@cache
def setting_types() -> dict[str, Any]:
    return {key: hint for key, hint in get_type_hints(Settings, include_extras=True).items() if key[0] != "_"}


def is_own(exp: Settings, key: str) -> bool:
    """Returns whether the Exp uses a newer setting's name for something else, as in `pretrained = True`."""
    if key in _NEWER:
        try:
            conform(getattr(exp, key), setting_types()[key])
        except Mismatch:
            return True
    return False


def setting(exp: Settings, key: str) -> Any:
    """Returns a setting's value, which is its default where the Exp uses the name for something else."""
    return getattr(Settings if is_own(exp, key) else exp, key)


def is_set_by_user(exp: Settings, key: str) -> bool:
    """Returns whether an override or the user's Exp gave this setting, even if with its default value."""
    owner = next(owner for owner in (exp, *type(exp).__mro__) if key in vars(owner))
    return owner is exp or owner.__module__ not in (__name__, "yolox_distill.exp.presets")
