"""One command from a dataset and a device to the best model that the time allows, exported and scored."""

import math
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loguru import logger

from yolox_distill.atomic import check_writable, write_whole
from yolox_distill.commands.export import ExportResult, export
from yolox_distill.commands.train import train
from yolox_distill.config.options import AutoOptions, ExportOptions
from yolox_distill.config.settings import SETTINGS
from yolox_distill.data.box_sizes import aspect
from yolox_distill.data.images import read_image
from yolox_distill.data.loading.source import Size
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting import rknn
from yolox_distill.exporting.formats import FORMATS
from yolox_distill.exporting.latency import Latency, can_be_timed, check_timing, file_latencies
from yolox_distill.inference.opening import open_model
from yolox_distill.inputs.datasets import DATA_SETTINGS, evaluator_for
from yolox_distill.inputs.networks import CPU
from yolox_distill.progress import quiet, task
from yolox_distill.report import ModelRow, Report, SplitDetections, write_report
from yolox_distill.run.data import RunData, open_run_data
from yolox_distill.run.plan import NEED_A_TEACHER
from yolox_distill.text import duration
from yolox_distill.training.folder import RunFolder
from yolox_distill.trials.candidates import Candidate, candidates
from yolox_distill.trials.delivery import Delivery, SearchedRun
from yolox_distill.trials.exp_file import exp_text, starter_exp, training_command
from yolox_distill.trials.journal import Journal, folder_for
from yolox_distill.trials.preparing import Preparation, prepare, request_digest
from yolox_distill.trials.runs import verdict_images
from yolox_distill.trials.search import Outcome, Search, baseline, seconds_for_relu, winner

_TIMED_IMAGE = 0.9  # Its number of objects is this quantile, since NMS takes longer on a crowded one.
_FAR_OVER_TIME = 1.15
# In place of the default `int8_max_loss`. SiLU is shipped only where a ReLU student would be expected to lose more.
_MOST_LOSS_WITH_SILU = 0.25


def auto(data: Path, exp: Exp, options: AutoOptions, began: float) -> Delivery:
    """Searches, exports and scores. The same request goes on where it stopped.

    `exp` is the starter with the user's overrides, and the time counts from `began`, by `time.monotonic`.
    """
    config = _settled(data, exp, options)
    with task("Reading the data"), quiet():
        images, _ = open_run_data(config.replaced(unlabeled_dir=None), options.for_training(), (), None, None)
    request = request_digest(config, options, images)
    folder = folder_for(request, config.run_folder.path)
    with RunFolder(folder).locked():
        journal, seconds = Journal(folder, request, began), 60 * options.time
        with task("Measuring what fits"):
            end = time.monotonic() + seconds - journal.seconds
            record = journal.once("preparation", lambda: prepare(config, options, images, end).as_record())
        prepared = Preparation.of_record(record)
        search = Search(
            prepared.plain(config),
            options.for_training(),
            prepared.pace,
            journal,
            seconds - prepared.delivery_seconds,
            lambda config, options, goes_on: train(config, options, goes_on=goes_on),
            prepared.given(options),
        )
        left = journal.once("seconds to train", lambda: search.deadline - journal.seconds)
        first_round = search.first_round(candidates(prepared.prospects), left)
        _announce(images, prepared, search, first_round, options)
        outcomes = search.run(first_round)
        with task("Exporting and scoring"), quiet():
            return _deliver(outcomes, images, options, journal)


def _settled(data: Path, exp: Exp, options: AutoOptions) -> RunConfig:
    """Returns the starter's configuration for this data, after the checks that need no work."""
    overrides, target = list(filter(exp.was_overridden, SETTINGS)), options.delivery
    own = {"seed": 0, "exp_name": f"{data.resolve().stem or 'data'}_auto", "data_dir": data, "split_val": True}
    config = RunConfig.of(exp).with_overrides({key: value for key, value in own.items() if key not in overrides})
    for key in overrides:
        if key in ("data_dir", "test_size", "eval_interval", "split_val", "tile"):
            raise UserError(f"auto decides {key} by itself. Leave it out.")
        if key.startswith(NEED_A_TEACHER) and not options.teacher:
            raise UserError(f"{key} is for a teacher of your own. Pass --teacher FILE, or leave it out.")
    if options.limit and "input_size" in overrides:
        raise UserError("--budget chooses the input's size. Leave it out, or input_size.")
    if "act" in overrides and config.act != "relu":
        raise UserError("auto chooses between SiLU and ReLU. Leave act out, or insist on ReLU with: act relu")
    if "int8_max_loss" in overrides and not target.quantises_by_converter:
        raise UserError(f"The target {target.name} gets a float file. Leave int8_max_loss out.")
    if can_be_timed(target) or (options.limit and options.limit.ms):
        check_timing(target, CPU.device, options.threads)
    FORMATS[target.suffix].require()
    check_writable(config.run_folder.path.parent)
    return config


def _announce(
    images: RunData,
    prepared: Preparation,
    search: Search,
    first_round: Sequence[tuple[Candidate, float]],
    options: AutoOptions,
) -> None:
    split, scored = verdict_images(images, None)
    kept = f", and {len(scored):,} kept back to score the file" * (split != "val")
    crops = " It trains on crops of {}x{}.".format(*prepared.crop_size) if prepared.crop_size else ""
    logger.info(
        f"{len(images.tables[0]):,} images of {len(images.classes):,} classes to learn from, "
        f"{len(images.val):,} to choose by{kept}"
    )
    logger.info(f"The input is {'{}x{}'.format(*prepared.prospects.size)} px, {prepared.reason}.{crops}")
    steps = [(candidate.title, max(seconds, search.pace.seconds(1))) for candidate, seconds in first_round]
    left = search.journal.get("seconds to train")
    before, rest = search.deadline - left, search.seconds_to_go_on(first_round, left)
    if rest > 0:
        steps.append(("the best of these goes on, while it improves", rest))
    steps.append((f"export for {options.delivery.name}, and score the file", prepared.delivery_seconds))
    total = before + sum(seconds for _, seconds in steps)
    logger.info(f"The plan, for about {duration(total)}, in {search.journal.folder}:")
    for number, (title, seconds) in enumerate(steps, 1):
        logger.info(f"  {number}. {title} ({duration(seconds)})")
    if total > _FAR_OVER_TIME * 60 * options.time:
        logger.warning(f"--time {options.time:g} is too short for an epoch of each run, so it will be exceeded")
    elif prepared.prospects.needs_activation and (short := seconds_for_relu(search.pace) - left) > 0:
        minutes = math.ceil(options.time + short / 60)
        logger.warning(f"ReLU takes time to learn, so the file may be well below a float one. Allow --time {minutes}.")


def _deliver(outcomes: Sequence[Outcome], images: RunData, options: AutoOptions, journal: Journal) -> Delivery:
    best, plain, target = winner(outcomes), baseline(outcomes), options.delivery
    exported, latency = _export_within_budget(best, images, options, journal)
    split, table = verdict_images(images, None)
    on_val, scored = (_detections(exported, best.config, one, images) for one in (images.val, table))
    scores = scored.evaluator.score(scored.detections)
    baseline_ap, in_int8 = scores.ap, target.quantises_by_converter
    if in_int8 or plain is not best:
        # A second int8 export would take minutes, and float is the higher bar.
        source = ExportResult(plain.checkpoint, None, plain.config.input_size, 0.0)
        if not in_int8:
            source = _export(plain, journal.folder / f"baseline{target.suffix}", source.size, images, options)
        found = _detections(source, plain.config, table, images)
        baseline_ap = found.evaluator.score(found.detections).ap

    exp_file = journal.folder / "winner.py"
    again = training_command(best, exp_file, ["--fp16"] * options.fp16 + ["--bf16"] * options.bf16)
    write_whole(exp_file, exp_text(best, again, exported.size).encode())
    commands = {"Try it": shlex.join(["yolox-distill", "predict", "-c", str(exported.path), "IMAGE_OR_VIDEO"])}
    if target.has_build_folder:
        commands["Build it for your chip"] = shlex.join(["python", str(rknn.script_path(exported.path)), "rk3588"])
    plain_runs = [one for one in outcomes if one.candidate.is_plain]
    delivery = Delivery(
        file=exported.path,
        target=target.name,
        precision="simulated int8" if exported.simulation else "int8" if in_int8 else "float32",
        input_size=exported.size,
        scores=scores,
        split=split,
        images=len(table),
        latency_ms=latency.ms if latency else None,
        latency_note=_latency_note(latency),
        budget=options.limit,
        winner=best.candidate.title,
        baseline_ap=baseline_ap,
        baseline_seconds=sum(one.seconds for one in plain_runs),
        baseline_has_converged=plain.has_converged,
        is_baseline=plain is best,
        challengers=sum(one.candidate.ships and not one.candidate.is_plain for one in outcomes),
        has_silu_in_int8=in_int8 and best.config.act != target.activation,
        runs=[SearchedRun(o.candidate.title, o.checkpoint.parent, o.val_ap, o.epochs, o.seconds) for o in outcomes],
        seconds=journal.once("seconds", lambda: journal.seconds),
        checkpoint=best.checkpoint,
        exp_file=exp_file,
        commands=commands | {"Train it again": again},
    )
    report = _report(delivery, on_val, None if split == "val" else scored)
    return replace(delivery, page=write_report(report, journal.folder / "report.html"))


def _export(outcome: Outcome, file: Path, size: Size, images: RunData, options: AutoOptions) -> ExportResult:
    target, trained = options.delivery, outcome.config
    kept = (*DATA_SETTINGS, "class_names", "int8_max_loss", "data_num_workers")
    settings = {key: getattr(trained, key) for key in kept if trained.is_overridden(key)}
    if target.quantises_by_converter and trained.act != target.activation:
        settings.setdefault("int8_max_loss", _MOST_LOSS_WITH_SILU)
    config = RunConfig.of(starter_exp()).with_overrides(settings | {"test_size": size})
    form = ExportOptions(target=target.name, int8=target.int8 == "always")
    with logger.contextualize(file_only=True):  # Its advice is for those who train by hand, and the verdict has ours.
        return export(outcome.checkpoint, file, config, form, judged_on=images.val)


def _export_within_budget(
    best: Outcome, images: RunData, options: AutoOptions, journal: Journal
) -> tuple[ExportResult, Latency | None]:
    """Returns the export and its latency. One that turns out too slow is made again at the next smaller size."""
    limit, file = options.limit and options.limit.ms, journal.folder / f"model{options.delivery.suffix}"
    settled = journal.get(key := f"size of {best.candidate.name}")
    height, width = settled or best.config.input_size
    exported = _export(best, file, (height, width), images, options)
    if not can_be_timed(options.delivery):
        return exported, None
    val = images.val
    row = sorted(range(len(val)), key=lambda row: len(val.labels[val.rows(row)]))[int(_TIMED_IMAGE * len(val))]
    image = read_image(val.paths[row], val.size(row))
    while True:
        (latency,) = file_latencies([file], image, options.delivery, options.threads)
        smaller = [size for size in aspect(images.tables[0]).sizes if math.prod(size) < math.prod(exported.size)]
        if not limit or latency.ms <= limit or settled or latency.busy or not smaller:
            if not latency.busy:
                journal.put(key, exported.size)
            return exported, latency
        logger.warning(f"The trained file takes {latency.ms:.1f} ms, so it is exported again with a smaller input")
        exported = _export(best, file, smaller[-1], images, options)


def _detections(model: ExportResult, config: RunConfig, table: Annotations, images: RunData) -> SplitDetections:
    evaluator = replace(evaluator_for(config, table, images.dataset), size=model.size)
    return SplitDetections(evaluator, evaluator.detect(model.simulation or open_model(model.path, CPU).network, CPU))


def _latency_note(latency: Latency | None) -> str:
    if latency is None:
        return "not known, since only the device can time it"
    if latency.estimated_cycles:
        return f"for the network alone, by {latency.runtime}"
    return f"from the decoded image to the boxes, in {latency.runtime}{', on a busy machine' * latency.busy}"


def _report(delivery: Delivery, val: SplitDetections, test: SplitDetections | None) -> Report:
    rows = [ModelRow(delivery.winner, [delivery.ap], delivery.latency_ms, ship=True)]
    rows += [] if delivery.is_baseline else [ModelRow("plain fine-tuning", [delivery.baseline_ap])]
    latency = "" if delivery.latency_ms is None else f"{delivery.latency_ms:.1f} ms, "
    facts = {"File": str(delivery.file), "Target": delivery.target, "Latency": latency + delivery.latency_note}
    return Report(
        title=delivery.file.parent.name,
        verdict=delivery.verdict(),
        val=val,
        test=test,
        runs={run.title: [run.folder] for run in delivery.runs},
        models=rows if len(rows) > 1 else (),
        models_note=f"AP is on the {delivery.images} images of the verdict.",
        budget_ms=delivery.budget.ms if delivery.budget else None,
        facts=facts | {"Time taken": duration(delivery.seconds)},
        commands=delivery.commands,
    )
