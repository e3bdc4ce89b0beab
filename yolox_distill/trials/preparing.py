"""What a search settles before it trains: the input's size from the data and the budget, and what else could pay."""

import hashlib
import math
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from loguru import logger

from yolox_distill.checkpoint.files import file_hash
from yolox_distill.checkpoint.releases import ARCHITECTURES, local_weights
from yolox_distill.config.options import AutoOptions
from yolox_distill.config.settings import SETTINGS
from yolox_distill.data.box_sizes import aspect, needed_size
from yolox_distill.data.loading.crops import suitable_crop
from yolox_distill.data.loading.source import Size, fingerprint
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.exp.base import architecture_in, shape_settings
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting.costs import latency_ms
from yolox_distill.exporting.sizing import largest_size
from yolox_distill.inputs.networks import CPU
from yolox_distill.progress import quiet
from yolox_distill.run.data import RunData
from yolox_distill.run.planning import Run, plan_run
from yolox_distill.trials.candidates import LARGER_TEACHER, RELEASE_COSTS, Prospects
from yolox_distill.trials.pacing import Pace, measured_pace
from yolox_distill.trials.runs import teacher_as_start
from yolox_distill.trials.search import GivenTeacher, has_spare_time, has_time_for_relu

_PLAIN_ACTIVATION = "silu"  # that of every release
# With fewer, pixels beyond those that the boxes need are worth less than more steps.
_STEPS_BEFORE_MORE_PIXELS = 1000
# Exporting, scoring and timing take fixed seconds, and so many passes of the network on this CPU.
_DELIVERY = {"float": (6.0, 50), "int8": (20.0, 800)}
_PASSES_A_SCORED_IMAGE = 2


@dataclass(frozen=True)
class Preparation:
    """The facts that a search is planned on."""

    prospects: Prospects
    crop_size: Size | None
    reason: str  # for the input's size
    pace: Pace  # of plain fine-tuning
    delivery_seconds: float
    teacher_ap: float | None

    def as_record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def of_record(cls, record: dict[str, Any]) -> "Preparation":
        parts: dict[str, Any] = {"prospects": Prospects(**record["prospects"]), "pace": Pace(**record["pace"])}
        return cls(**record | parts)

    def plain(self, config: RunConfig) -> RunConfig:
        """Returns the configuration of plain fine-tuning."""
        return _plain(config, self.prospects.size, self.crop_size)

    def given(self, options: AutoOptions) -> GivenTeacher | None:
        fits = self.prospects.teacher_fits
        return GivenTeacher(options.teacher, self.teacher_ap or 0.0, fits) if options.teacher else None


def request_digest(config: RunConfig, options: AutoOptions, data: RunData) -> str:
    """Returns a text that changes with anything that would make it another search."""
    # The limit on int8 may be raised after a refusal, without training again.
    settings = {key: one for key, one in config.values.items() if SETTINGS[key].identifies and key != "int8_max_loss"}
    # A release is known by its name, so that this downloads nothing.
    named = (options.teacher, config.pretrained)
    weights = [file_hash(file) if (file := Path(name or "").expanduser()).is_file() else str(name) for name in named]
    labels = data.fingerprint(), fingerprint(data.val), config.unlabeled_dir
    images = labels, data.record["train_files"], data.record["val_files"]
    asked = options.limit, options.target, options.time, options.threads, weights
    return hashlib.sha256(repr([settings, asked, images]).encode()).hexdigest()[:16]


def prepare(config: RunConfig, options: AutoOptions, data: RunData, deadline: float) -> Preparation:
    """Measures and decides. `deadline` is the end of the whole search, by `time.monotonic`."""
    table, most = data.tables[0], config.override_or("max_epoch")
    target, asked = options.delivery, config.override_or("act", _PLAIN_ACTIVATION)
    is_asked_for = asked != _PLAIN_ACTIVATION
    activation = asked if is_asked_for else target.activation if target.quantises_by_converter else None
    # SiLU survives int8 where we can prepare it for the converter, but it takes about twice the time there.
    is_timed = bool(options.limit and options.limit.ms)
    needs_activation = bool(activation) and (is_asked_for or is_timed or not target.weight_rounding)
    deployed = config.replaced(act=activation if needs_activation else config.act, num_classes=len(data.classes))
    size, reason = _input_size(deployed, options, table)

    plain, run, pace = _probed(config, options, table, size)
    seconds = deadline - time.monotonic() - _delivery_seconds(run, options)
    if options.limit and (smaller := _size_for_time(table, plain, pace, seconds)) != size:
        size, reason = smaller, f"less than {options.limit} allow, since more epochs are worth more in this time"
        plain, run, pace = _probed(config, options, table, size)
    delivery_seconds = _delivery_seconds(run, options)
    seconds = deadline - time.monotonic() - delivery_seconds
    # What an NPU's own toolchain takes of a SiLU network's AP shows only after training, too late to learn ReLU.
    needs_activation |= target.int8 == "toolchain" and has_time_for_relu(pace, seconds, most)
    prospects, teacher_ap = Prospects(size, activation, needs_activation), None
    if options.teacher:
        teacher_ap, fits = _teachers_worth(plain, options)
        prospects = replace(prospects, has_teacher=True, teacher_fits=fits)
    if has_spare_time(pace, deadline - time.monotonic() - delivery_seconds, most):
        prospects = _with_other_networks(prospects, deployed, options, table)
    return Preparation(prospects, plain.crop_size, reason, pace, delivery_seconds, teacher_ap)


def _input_size(config: RunConfig, options: AutoOptions, table: Annotations) -> tuple[Size, str]:
    if config.is_overridden("input_size"):
        return config.input_size, "as given"
    if not options.limit:
        return needed_size(table), "which the boxes need"
    if size := _largest(config, options, table):
        is_whole = size == aspect(table).sizes[-1]
        return size, "which has all of the images' pixels" if is_whole else f"the largest within {options.limit}"
    raise UserError(
        f"Even at {'{}x{}'.format(*aspect(table).sizes[0])} px, the network is not within {options.limit}. "
        "Raise --budget, or add a narrower network, as in: width 0.125"
    )


def _largest(config: RunConfig, options: AutoOptions, table: Annotations) -> Size | None:
    assert options.limit
    network = architecture_in(config).build()
    return largest_size(network, aspect(table), options.limit, options.delivery, options.threads)


def _plain(config: RunConfig, size: Size, crop: Size | None) -> RunConfig:
    return config.with_overrides({"input_size": size, "crop_size": crop, "act": _PLAIN_ACTIVATION})


def _probed(config: RunConfig, options: AutoOptions, table: Annotations, size: Size) -> tuple[RunConfig, Run, Pace]:
    """Returns plain fine-tuning at this size: its configuration, its planned run and its pace."""
    crop = config.crop_size if config.is_overridden("crop_size") else suitable_crop(table, size)
    plain, began = _plain(config, size, crop), time.monotonic()
    with quiet():
        run = plan_run(plain, options.for_training())
        return plain, run, measured_pace(run, time.monotonic() - began)


def _size_for_time(table: Annotations, plain: RunConfig, pace: Pace, seconds: float) -> Size:
    """Returns the input's size, or a smaller one that the boxes allow if there is time for too few steps at that."""
    size = plain.input_size
    if plain.crop_size:  # A step then takes as long at any size.
        return size
    affordable = math.prod(size) * seconds / (pace.step * _STEPS_BEFORE_MORE_PIXELS)
    pixels = min(max(affordable, math.prod(needed_size(table))), math.prod(size))
    return max((one for one in aspect(table).sizes if math.prod(one) <= pixels), key=math.prod, default=size)


def _delivery_seconds(run: Run, options: AutoOptions) -> float:
    """Returns the time to keep for the export and the verdict. It takes the run's student to the CPU."""
    fixed, passes = _DELIVERY["int8" if options.delivery.quantises_by_converter else "float"]
    scored = len(run.data.val) + len(run.data.test or ())
    one_pass = latency_ms(run.student.cpu().eval(), run.config.input_size, CPU) / 1000
    return fixed + one_pass * (passes + _PASSES_A_SCORED_IMAGE * scored)


def _teachers_worth(plain: RunConfig, options: AutoOptions) -> tuple[float, bool]:
    """Returns the AP of the user's teacher at the student's size, and whether its weights can be the start."""
    # Any teacher can serve this method, so that one without the classes gets the remedy below.
    taught = replace(options.for_training(), teacher=options.teacher, withheld_teachers=None)
    with quiet():
        run = plan_run(plain.with_overrides({"distill": "backbone"}), taught)
        if not (run.teacher and run.teacher.knows_every_class):
            raise UserError(
                f"{options.teacher} lacks the data's classes, so it would teach little. Pass a detector that was "
                "trained on them, name its classes in teacher_classes, or leave --teacher out."
            )
        return run.plan.teacher_ap or 0.0, teacher_as_start(plain, taught) is not None


def _with_other_networks(
    prospects: Prospects, config: RunConfig, options: AutoOptions, table: Annotations
) -> Prospects:
    """Returns the prospects with a narrower and a larger network within the budget, and a larger teacher."""

    def settings(size: Size, **shape: Any) -> dict[str, Any]:
        return shape | {"input_size": size, "crop_size": config.override_or("crop_size", suitable_crop(table, size))}

    def release(name: str, size: Size) -> dict[str, Any]:
        shape = {key: value for key, value in shape_settings(ARCHITECTURES[name]).items() if key != "act"}
        return settings(size, **shape, pretrained=name)

    pruned = larger = teacher = None
    if options.limit:
        size = _largest(config.replaced(width=config.width / 2), options, table)
        has_more = size and math.prod(size) > math.prod(prospects.size)
        pruned = settings(size, width=config.width / 2) if size and has_more else None
    if not any(map(config.is_overridden, ("pretrained", "width", "depth", "depthwise"))):
        least = min(math.prod(prospects.size), math.prod(needed_size(table)))
        for name in reversed(RELEASE_COSTS) if options.limit else ():
            shape = shape_settings(ARCHITECTURES[name]) | {"act": config.act}
            size = _largest(config.replaced(**shape), options, table)
            if size and math.prod(size) >= least and _can_be_had(name):
                larger = release(name, size)
                break
        if not (options.teacher or larger) and _can_be_had(LARGER_TEACHER):
            teacher = release(LARGER_TEACHER, prospects.size)
    return replace(prospects, has_spare_time=True, pruned=pruned, larger=larger, larger_teacher=teacher)


def _can_be_had(release: str) -> bool:
    try:
        return local_weights(Path(release)).is_file()
    except UserError as error:
        logger.warning(f"The search goes on without {release}. {error}")
        return False
