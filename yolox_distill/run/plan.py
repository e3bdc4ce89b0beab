"""The plan of a run: all that was decided about it, in plain values. It is printed, stored and compared."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from yolox_distill.checkpoint.contents import Checkpoint
from yolox_distill.config.settings import SETTINGS
from yolox_distill.data.loading.source import Size
from yolox_distill.distill.methods import LAD

# The methods for a teacher that knows the student's classes, and those for any other.
DefaultRecipe = tuple[tuple[str, ...], tuple[str, ...]]

NEED_A_TEACHER = ("distill", "teacher", "lad", "unlabeled")
_MEANT_TO_CHANGE = ("max_epoch", "patience", "eval_interval")


@dataclass(frozen=True)
class Start:
    """The weights that a network begins its run with."""

    kind: Literal["scratch", "trained", "pruned"] = "scratch"
    name: str | None = None
    sha256: str | None = None
    classes: tuple[str, ...] | None = None  # of nameless weights, where the data shows another order than its own
    activation_change: tuple[str, str] | None = None  # from that of the weights to the network's

    def __str__(self) -> str:
        if self.kind == "scratch":
            return "from scratch"
        change = " ({} changed to {})".format(*self.activation_change) if self.activation_change else ""
        return f"{'pruned ' * (self.kind == 'pruned')}from {self.name}{change}"


@dataclass(frozen=True)
class Methods:
    """The distillation methods that run."""

    weights: dict[str, float] = field(default_factory=dict)  # of the losses, by name
    teachers: dict[str, tuple[int, ...]] = field(default_factory=dict)  # those that serve each loss, by index
    adjusted: tuple[str, ...] = ()  # the losses whose weight follows their share of the gradient
    teacher_assigns: bool = False  # label assignment distillation
    uses_pseudo_labels: bool = False  # on unlabelled images
    left_out: tuple[str, ...] = ()  # the methods that do not run, each with the reason

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.weights, *[LAD] * self.teacher_assigns)

    def __str__(self) -> str:
        weights = {name: "adjusted" if name in self.adjusted else f"{one:g}" for name, one in self.weights.items()}
        chosen = ", ".join(f"{name} (weight {weights[name]})" if name in weights else name for name in self.names)
        return chosen + (f". Left out: {'; '.join(self.left_out)}" if self.left_out else "")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A run with nothing left to decide. Checkpoints hold it under "run", as docs/train.md describes."""

    settings: dict[str, Any]  # final: the seed, the classes' number, the sizes and the learning rate are filled in
    own_settings: dict[str, str] = field(default_factory=dict)  # as text, without the addresses of objects
    kept_settings: tuple[str, ...] = ()  # those that a resumed run takes from here, whatever its Exp says now
    training_sizes: tuple[Size, ...] = ()
    accumulate: int
    precision: str
    ranks: int
    int8: bool = False

    start: Start
    started_from: str | None = None  # the path of -c
    normalises_filters: bool  # whether trained weights are brought to one scale first

    teacher: dict[str, str] | None  # its path and SHA-256
    legacy_teacher: bool
    teacher_ap: float | None = None
    teacher_orders: dict[int, list[int]] = field(default_factory=dict)  # where the data shows another than assumed
    boxless_classes: tuple[str, ...] = ()  # which no teacher has to know
    default_recipe: DefaultRecipe | None = None  # None where the user names the methods
    methods: Methods
    standardised: bool = False  # whether the losses that can standardise their feature maps do
    learns_labels: bool = True  # False where the teacher is the student's own float start
    stops_when_overtaken: bool  # whether distillation ends once the student is the better network

    train_data: str  # fingerprints of the labels
    val_data: str
    has_uncorrected_labels: bool = False  # whether those were taken before repeated rows and the like were dropped
    train_files: str | None = None  # digests of the images
    val_files: str | None = None
    images: dict[str, str] | None = None  # an ImageHistory's record
    held_out: str | None = None
    released_split: bool  # whether its images were parted without regard to copies

    @classmethod
    def of(cls, checkpoint: Checkpoint | None) -> "Plan | None":
        """Returns the plan that a checkpoint of ours holds."""
        if not (checkpoint and checkpoint.is_ours and "run" in checkpoint.contents):
            return None
        record = _upgraded(checkpoint.contents["run"])
        record |= {"start": Start(**record["start"]), "methods": Methods(**record["methods"])}
        return cls(**{one.name: record[one.name] for one in fields(cls) if one.name in record})

    def as_record(self) -> dict[str, Any]:
        return asdict(self) | {"losses": self.methods.weights, "fine_tuning": self.start.kind != "scratch"}

    @property
    def learning_rate(self) -> float:
        """The peak of the schedule."""
        return float(self.settings["basic_lr_per_img"] * self.settings["batch_size"])

    def summary(self) -> list[str]:
        """Returns the lines that tell the user what was decided."""
        sizes = self.settings["input_size"], self.training_sizes[0], self.training_sizes[-1], self.settings["test_size"]
        own, least, most, test = ("{}x{}".format(*size or sizes[0]) for size in sizes)
        training, role = least if least == most else f"{least} to {most}", "student" if self.teacher else "network"
        on_crops = " on crops" * bool(self.settings["crop_size"])
        return [
            f"Sizes in px: input_size {own}, training{on_crops} at {training}, validating and exporting at {test}",
            f"The {role} starts {self.start}, with a peak learning rate of {self.learning_rate:g}",
            *[f"Distilling with {self.methods}"] * bool(self.methods.names),
        ]

    def identity(self) -> dict[str, Any]:
        """Returns the entries that make this run the one that it is."""
        settings = {
            key: value
            for key, value in self.settings.items()
            if SETTINGS[key].identifies
            and (self.teacher or key == "teacher_size" or not key.startswith(NEED_A_TEACHER))
            and (self.int8 or not key.startswith("int8_"))
        }
        plain = ("accumulate", "precision", "ranks", "legacy_teacher", "stops_when_overtaken", "train_data", "val_data")
        made = {key: getattr(self, key) for key in plain} | {"start": self.start.sha256, "losses": self.methods.weights}
        # Only where they apply, so that a comparison still finds the runs that it made without them.
        rare: dict[str, Any] = {"teacher_orders": self.teacher_orders, "standardised": self.standardised}
        rare |= {"start_order": self.start.classes, "activation_change": self.start.activation_change}
        rare = {key: value for key, value in rare.items() if value}
        return {"teacher": self.teacher and self.teacher["sha256"]} | settings | self.own_settings | made | rare

    def changes_since(self, saved: "Plan") -> dict[str, str]:
        """Returns a sentence for each entry in which this run is not the saved one."""
        before, now = saved.identity(), self.identity()
        changed = (key for key in now if before.get(key, now[key]) != now[key] and key not in _MEANT_TO_CHANGE)
        changes = {key: f"{key} was {before[key]!r}, is {now[key]!r}" for key in changed}
        if "precision" in changes:
            changes["precision"] = f"precision was {saved.precision}, is {self.precision}"
        if "teacher" in changes:
            changes["teacher"] = f"the teacher was {saved._teacher_title()}, is {self._teacher_title()}"
        for key, which in (("train_files", "training or unlabelled"), ("val_files", "validation")):
            if getattr(saved, key) not in (None, getattr(self, key)):
                changes[key] = f"the files of the {which} images, or their crowd or difficult marks, have changed"
        return changes

    def _teacher_title(self) -> str:
        return "{path} (sha256 {sha256:.12})".format(**self.teacher) if self.teacher else "none"


def _upgraded(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's record in today's form. Nothing else knows how the records of earlier releases differ."""
    record = dict(record)
    known = {key: value for key, value in record["settings"].items() if key in SETTINGS}  # 0.2 had more for int8.
    settings = record["settings"] = {"teacher_size": None, "crop_size": None} | known
    if "start" not in record:
        # Release 0.1 knew neither pruning nor filter norms, never stopped distilling by itself, left the other sizes
        # alone when input_size changed, and had another fine_tune_lr_per_img in its starter files.
        is_trained, methods = bool(record.get("fine_tuning")), ("objectness", "cwd", "backbone", LAD)
        recipe = (methods[:2] if is_trained else methods, ("backbone",))
        record |= {
            "start": {"kind": "trained", "name": record.get("started_from")} if is_trained else {"kind": "scratch"},
            "normalises_filters": False,
            "stops_when_overtaken": False,
            "default_recipe": recipe if settings["distill"] == methods else None,
            "kept_settings": ("test_size", "random_size", "fine_tune_lr_per_img"),
            "has_uncorrected_labels": True,
        }
    # What release 0.2 did not record, or called otherwise.
    start = record["start"] = record["start"] | {"kind": record["start"]["kind"].replace("carved", "pruned")}
    record.setdefault("normalises_filters", start["kind"] != "scratch" and settings["optimizer_name"] == "adamw")
    record.setdefault("methods", {"weights": record["losses"]})
    record.setdefault("released_split", True)
    return record
