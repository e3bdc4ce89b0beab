"""Every setting of an Exp, declared once. Its flag, its API keyword and its row in docs/settings.md follow from that.

The names and nearly all defaults are YOLOX's. But YOLOX does not clip gradients, and short runs then collapse at
random; and it keeps a checkpoint of every evaluated epoch.
"""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, get_type_hints

from yolox_distill.config.values import Rule
from yolox_distill.inference import CONFIDENCE, NMS_IOU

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
Width = Annotated[float, Rule("a number from 0.016 (1/64)", lambda x: x >= 1 / 64)]
Heights = Annotated[tuple[int, int], Rule("a range (low, high) from 1", lambda pair: 1 <= pair[0] <= pair[1])]
Momentum = Annotated[float, Rule("a number from 0 to below 1", lambda x: 0 <= x < 1)]
DetectionCount = Annotated[int, Rule("a whole number above 10", lambda n: n > 10)]

TRAINING_COMMANDS = ("train", "doctor", "compare")
_SCORING = ("eval", "side-by-side")
_MEASURING_AP = (*_SCORING, "export --int8")
_WITH_DATA = (*_SCORING, "export", "profile")
_DETECTING = (*_SCORING, "predict", "label")
_FINDING_RUNS = ("eval", "predict", "export")
_OPENING = (*_DETECTING, "export")
_ON_NETWORKS = (*_OPENING, "profile")

LABEL_CONFIDENCE = 0.5
_CONFIDENCES = f"the score threshold (default: 0.01 to score, {CONFIDENCE} to predict, {LABEL_CONFIDENCE} to label)"


@dataclass(frozen=True)
class Flag:
    """A flag that is short for a setting. Each command that reads the setting has it."""

    names: str
    placeholder: str  # PATH and DIR must exist
    help: str
    keyword: str | None = None  # of a path: its short form in the Python API
    in_training: bool = True


@dataclass(frozen=True)
class Setting:
    """The declaration of a setting. In a class's body, it registers itself and leaves its default there."""

    default: Any
    meaning: str  # in Markdown
    read_by: tuple[str, ...]
    flag: Flag | None
    identifies: bool

    def __set_name__(self, group: type, key: str) -> None:
        SETTINGS[key] = self
        setattr(group, key, self.default)


SETTINGS: dict[str, Setting] = {}


def setting(
    default: Any, meaning: str, also_read_by: tuple[str, ...] = (), *, flag: Flag | None = None, identifies: bool = True
) -> Any:
    """Declares a setting. The training commands read all; any other refuses an override that it would not read.

    A setting that `identifies` a run must stay the same when that run resumes. The others leave the weights as they
    are, or name files, which count by their contents and so may move.
    """
    return Setting(default, meaning, (*TRAINING_COMMANDS, *also_read_by), flag, identifies)


class NetworkSettings:
    """The network and its start."""

    depth: Positive = setting(1.0, "Scales the number of bottlenecks", _ON_NETWORKS)
    width: Width = setting(1.0, "Scales the channels", _ON_NETWORKS)
    depthwise: bool = setting(False, "Depthwise convolutions, as in YOLOX-Nano", _ON_NETWORKS)
    act: Literal["silu", "relu", "lrelu"] = setting("silu", "The activation: `silu`, `relu` or `lrelu`", _ON_NETWORKS)
    num_classes: Count | None = setting(
        None,
        "The number of classes. It is taken from the data, and must agree with the data if you set it.",
        _ON_NETWORKS,
    )
    class_names: Names | None = setting(None, "The classes and their order, in place of the data's", _ON_NETWORKS)
    pretrained: str | None = setting(
        None,
        "A release such as `yolox-nano`, or a file, [to start from](train.md#choose-the-starting-weights)",
        ("profile",),
        identifies=False,
    )


class DataSettings:
    """The images and their sizes."""

    data_dir: str | None = setting(
        None,
        "The [dataset](datasets.md). Without one, a run looks for `COCO` under `$YOLOX_DATADIR` or `datasets/`.",
        _WITH_DATA,
        flag=Flag("--data", "PATH", "a COCO, Pascal VOC or YOLO dataset", keyword="data"),
        identifies=False,
    )
    train_ann: str | None = setting(
        None, "The COCO file of the train split, where it cannot be found by its name", _WITH_DATA, identifies=False
    )
    val_ann: str | None = setting(None, "The same for the val split", _WITH_DATA, identifies=False)
    test_ann: str | None = setting(None, "The same for the test split", _WITH_DATA, identifies=False)
    class_map: dict[str, str | None] | None = setting(
        None, "[New names for classes](datasets.md#drop-merge-and-rename-classes), or `None` to drop one", _WITH_DATA
    )
    use_crowds: bool = setting(False, "Read boxes that are marked as crowds as ordinary ones", _WITH_DATA)
    split_val: bool = setting(
        False, "Where there is no test split, validate on every second val image, and keep the others for the verdict"
    )
    use_sample_data: bool = setting(
        False, "With no dataset named, run on the generated sample", _WITH_DATA, identifies=False
    )
    unlabeled_dir: str | None = setting(
        None,
        "A folder of [raw images](distillation.md#add-unlabelled-images) that the teacher supervises",
        flag=Flag("--unlabeled", "DIR", "raw images for the teacher to teach on", keyword="unlabeled"),
        identifies=False,
    )
    unlabeled_share: Fraction = setting(0.5, "The share of each batch that is unlabelled")
    data_num_workers: Whole = setting(
        4,
        "Loader processes for each device. Unless you set it, training chooses from the number of cores.",
        _MEASURING_AP,
        identifies=False,
    )
    input_size: Size = setting((640, 640), "The size to which a whole image is fitted", _ON_NETWORKS)
    crop_size: Size | None = setting(None, "Train on [crops](sizes.md#find-small-objects-in-large-images) of this size")
    multiscale_range: Whole = setting(5, "Training takes a new size every 10 steps, within this many times 32 px")
    random_size: Heights | None = setting(
        None, "The lowest and highest height in units of 32 px, in place of `multiscale_range`"
    )


class AugmentationSettings:
    """How training images are varied."""

    mosaic_prob: Share = setting(
        1.0, "The share of samples that are a mosaic of four. Only these are warped and mixed."
    )
    mosaic_scale: Scales = setting((0.1, 2.0), "The range by which a mosaic is scaled")
    degrees: Spread = setting(10.0, "A mosaic's rotation")
    translate: Spread = setting(0.1, "A mosaic's shift, as a share of its size")
    shear: Spread = setting(2.0, "A mosaic's shear, in degrees")
    enable_mixup: bool = setting(True, "Whether mosaics are blended with one more image")
    mixup_prob: Share = setting(1.0, "The share of mosaics that are blended")
    mixup_scale: Scales = setting((0.5, 1.5), "The range by which the blended image is scaled")
    hsv_prob: Share = setting(1.0, "The share of samples whose colours are shifted")
    flip_prob: Share = setting(0.5, "The share of samples that are mirrored")


class ScheduleSettings:
    """The schedule and the optimizer."""

    batch_size: Count = setting(
        64,
        "Images in a step, over all devices",
        _DETECTING,
        flag=Flag("-b --batch-size", "N", "images a step over all devices together, or a pass"),
    )
    max_epoch: Count = setting(300, "The number of epochs")
    warmup_epochs: Amount = setting(5.0, "Epochs in which the learning rate rises")
    no_aug_epochs: Whole = setting(
        15, "Closing epochs without mosaic or mixup. They add an L1 loss, and each is validated."
    )
    scheduler: Literal["yoloxwarmcos", "warmcos", "cos", "multistep"] = setting(
        "yoloxwarmcos", "The learning rate's course: `yoloxwarmcos`, `warmcos`, `cos` or `multistep`"
    )
    milestones: tuple[Count, ...] = setting((), "For `multistep`: the epochs at which the learning rate drops")
    gamma: Positive = setting(0.1, "For `multistep`: the factor by which the learning rate drops")
    basic_lr_per_img: Positive = setting(0.01 / 64, "The peak learning rate divided by the batch size")
    fine_tune_lr_per_img: Positive | None = setting(
        None,
        "Replaces `basic_lr_per_img` when starting from trained weights, unless that is given as an override",
    )
    warmup_lr: Amount = setting(0.0, "The learning rate that warm-up starts from")
    min_lr_ratio: Share = setting(0.05, "For `yoloxwarmcos`: the final learning rate, as a share of the peak")
    optimizer_name: Literal["sgd", "adamw"] = setting("sgd", "The optimizer: `sgd` or `adamw`")
    momentum: Momentum = setting(0.9, "Nesterov momentum, or AdamW's first beta")
    weight_decay: Amount = setting(5e-4, "The decay of convolution and linear weights")
    max_grad_norm: Positive | None = setting(10.0, "The norm at which gradients are clipped, or `None`")
    ema: bool = setting(True, "Evaluate and save a moving average of the weights")
    ema_decay: Share = setting(0.9998, "The decay of the moving average")
    ema_ramp_steps: Count = setting(2000, "The steps over which the decay rises to `ema_decay`")
    seed: Whole | None = setting(
        None,
        "The random seed. If it is not set, one is drawn and recorded.",
        flag=Flag("--seed", "N", "default: drawn at random, and recorded"),
    )


class DistillationSettings:
    """What is learnt from a teacher."""

    distill: dict[str, Amount] | Names = setting(
        ("objectness", "cwd", "backbone", "lad"),
        "The [methods](distillation.md#choose-the-methods), as names, `name=weight` or a dict. Unless you set it, the"
        " run chooses among these.",
        flag=Flag("--distill", "NAMES", "the methods, with weights if you like: objectness,cwd=4"),
    )
    distill_schedule: Literal["constant", "cosine"] = setting(
        "constant", "The weights' course: `constant`, or `cosine` down to a tenth"
    )
    distill_ramp: Share = setting(0.0, "The share of the run over which the weights rise from zero")
    distill_stop: Share = setting(1.0, "The share of the run after which the teacher is no longer used")
    distill_share: Fraction | None = setting(
        None, "Adjust the weights so that distillation has this share of the gradient"
    )
    distill_share_interval: Whole = setting(50, "Steps between measurements of the gradient's shares, or 0 for none")
    lad: bool | None = setting(
        None, "Whether the teacher's predictions assign boxes to anchors. By default they do if `distill` names `lad`."
    )
    teacher_size: Size | None = setting(
        None,
        "A larger size than `input_size` at which [the teacher](distillation.md#choose-a-teacher) sees the images",
    )
    teacher_classes: Names | None = setting(
        None, "The teacher's class names in its order, or `coco`, where its file has none"
    )
    teacher_check_images: Whole = setting(
        200,
        "Validation images on which the teacher is scored. 0 skips that, and lets even a useless teacher pass.",
        identifies=False,
    )


class PrecisionSettings:
    """Mixed precision."""

    fp32_modules: Names = setting(
        (),
        "Paths of the student's modules that always run in float32. They may contain `*`.",
        _OPENING,
        identifies=False,
    )
    teacher_fp32_modules: Names = setting((), "The same for the teacher", identifies=False)
    max_bad_steps: Count = setting(
        30, "The run stops after this many steps in a row that are not finite", identifies=False
    )


class Int8Settings:
    """Quantisation to int8."""

    int8_max_loss: Share = setting(0.1, "The share of its AP that `export --int8` lets a file lose", ("export",))


class EvaluationSettings:
    """Scoring."""

    test_size: Size | None = setting(
        (640, 640),
        "The input size for scoring. It follows an `input_size` that you set, and always does if it is `None`.",
        _ON_NETWORKS,
        flag=Flag("--tsize", "N", "the input size, N or H,W (default: the model's)", in_training=False),
    )
    tile_size: Size | None = setting(
        None,
        "Run a trained network on [tiles](sizes.md#find-small-objects-in-large-images) of this size",
        _OPENING,
        flag=Flag("--tile", "N", "run on tiles of this size, N or H,W, cut from images at --tsize", in_training=False),
        identifies=False,
    )
    test_conf: Share = setting(
        0.01,
        "The lowest score of a detection that counts",
        _DETECTING,
        flag=Flag("--conf --threshold", "C", _CONFIDENCES, in_training=False),
    )
    nmsthre: Share = setting(
        0.65,
        "The IoU threshold of NMS",
        _DETECTING,
        flag=Flag(
            "--nms", "T", f"the IoU threshold of NMS (default: 0.65 to score, else {NMS_IOU})", in_training=False
        ),
    )
    metric: Literal["coco", "voc07", "voc"] = setting(
        "coco",
        "`coco`, `voc07` (eleven recalls) or `voc` (all points)",
        _MEASURING_AP,
        flag=Flag("--metric", "{coco,voc07,voc}", "COCO's AP (default), VOC 2007's, or VOC's over all points"),
    )
    max_dets: DetectionCount = setting(
        100,
        "For `coco`: the detections that count for each image and class. Unless you set it, it grows for images with "
        "more boxes than that.",
        _MEASURING_AP,
    )
    eval_interval: Count = setting(
        10,
        "Epochs between validations. Unless you set it, a short run is validated up to about ten times.",
    )
    patience: Count | None = setting(None, "Stop after this many epochs without a better AP")


class FolderSettings:
    """The run folder."""

    output_dir: str = setting("YOLOX_outputs", "Where run folders go", _FINDING_RUNS, identifies=False)
    exp_name: str | None = setting(
        None,
        "The run folder's name, by default the Exp file's",
        _FINDING_RUNS,
        flag=Flag("-expn --experiment-name", "NAME", "the run folder's name"),
        identifies=False,
    )
    print_interval: Count = setting(10, "Steps between lines in the log file", identifies=False)
    save_minutes: Positive | None = setting(
        30.0, "Minutes between saves within a long epoch, or `None` to save only at its end", identifies=False
    )
    save_history_ckpt: bool = setting(False, "Keep a checkpoint of each validated epoch", identifies=False)
    max_history_ckpts: Count = setting(5, "How many of those checkpoints are kept", identifies=False)


class Settings(
    NetworkSettings,
    DataSettings,
    AugmentationSettings,
    ScheduleSettings,
    DistillationSettings,
    PrecisionSettings,
    Int8Settings,
    EvaluationSettings,
    FolderSettings,
):
    """All settings, with their defaults."""


@cache
def setting_types() -> dict[str, Any]:
    hints = get_type_hints(Settings, include_extras=True)
    return {key: hints[key] for key in SETTINGS}


def flags_of(command: str) -> dict[str, Flag]:
    """Returns the flags of the settings that a command reads."""
    flags = {key: one.flag for key, one in SETTINGS.items() if one.flag and command in one.read_by}
    return {key: flag for key, flag in flags.items() if flag.in_training or command not in TRAINING_COMMANDS}
