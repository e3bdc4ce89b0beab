"""Building what a plan says: the model, the loader, the trainer and the loop. Nothing is decided here."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from loguru import logger
from torch import nn
from torch.optim import Optimizer

from yolox_distill.compat.loaders import OwnLoader
from yolox_distill.data.loading.augment import Augmenter
from yolox_distill.data.loading.batches import TrainBatches, UnlabeledMix, steps_per_epoch
from yolox_distill.data.loading.loader import BatchLoader, TrainLoader
from yolox_distill.errors import UserError, naming_the_users_line
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inputs.calibration import SCHEME_KEY
from yolox_distill.inputs.datasets import augmentation, worker_count
from yolox_distill.precision import Precision
from yolox_distill.progress import details
from yolox_distill.run import resume, sizes, weights
from yolox_distill.run.methods import planned_losses
from yolox_distill.run.planning import Run
from yolox_distill.training.ema import Ema
from yolox_distill.training.fading import ActivationFade
from yolox_distill.training.loop import LoopSettings, TeacherScore, TrainingLoop
from yolox_distill.training.model import TrainingModel
from yolox_distill.training.optimizer import parameter_groups
from yolox_distill.training.preflight import Preflight, preflight
from yolox_distill.training.schedule import DistillSchedule, Schedule, fit_eval_interval, fit_phases
from yolox_distill.training.trainer import Trainer

_GPU_SECONDS_BETWEEN_SAVES = 30.0  # An epoch there may take no longer than a save.


@naming_the_users_line()
def build_loop(run: Run) -> tuple[TrainingLoop, Preflight]:
    """Returns the run's loop at its first step or the saved one, and the result of its check. It writes no file."""
    plan, config, on_gpu = run.plan, run.config, run.precision.device.type == "cuda"
    loader, schedule = build_loader(run)
    model = build_model(run, loader)
    scheme = {SCHEME_KEY: weights.start_fake_quantisation(run)} if plan.int8 else {}
    change = plan.start.activation_change if plan.start.kind == "pruned" else None
    fade = ActivationFade(run.student, change[0]) if change else None
    checked = preflight(
        model,
        run.teacher if model.distils else None,
        loader.trial_batch().split(plan.accumulate)[0],
        run.precision,
        steps_per_size=schedule.steps / len(plan.training_sizes),
        # Only a GPU's memory is tight enough to be worth those backward passes.
        measures_shares=on_gpu and bool(model.distils and config.distill_share_interval),
    )
    details.info(f"The check before the first step passed\n{checked.report()}")
    # After the check, so that the EMA's copy has the same islands.
    trainer = build_trainer(run, model, checked.loss_scale)
    settings = LoopSettings(
        seed=plan.settings["seed"],
        print_interval=config.print_interval,
        eval_interval=_eval_interval(run, schedule),
        save_minutes=config.save_minutes,
        least_seconds_between_saves=_GPU_SECONDS_BETWEEN_SAVES * on_gpu,
        cuda_graph=run.options.cuda_graph,
        history=config.max_history_ckpts if config.save_history_ckpt else 0,
        patience=config.patience,
        max_bad_steps=config.max_bad_steps,
        figure_name=run.data.figure_name,
        teacher_score=_teacher_score(run),
        loader_after_overtaking=_labelled_only(loader, run) if plan.stops_when_overtaken else None,
        has_large_filters=plan.normalises_filters,
        fade=fade,
        validates_start=plan.int8,
        info=run.info,
        provenance=plan.as_record() | scheme | {"islands": resume.float32_islands(model)},
    )
    loop = TrainingLoop(trainer, loader, schedule, _scoring(run, run.evaluator), config.run_folder, settings)
    if run.resumed:
        resume.resume(loop, run.resumed, plan)
    return loop, checked


def build_model(run: Run, loader: BatchLoader) -> TrainingModel:
    """Returns the student with its losses, and with the weights that it starts or resumes from."""
    methods = run.plan.methods
    model = TrainingModel(
        run.student,
        planned_losses(run.offered_losses, methods.teachers),
        teacher_assigns=methods.teacher_assigns,
        uses_pseudo_labels=methods.uses_pseudo_labels,
        distill_share=run.config.distill_share,
    )
    model.learns_labels, model.downscaling = run.plan.learns_labels, sizes.downscaling(run.config)
    weights.load_weights(run, model, loader)
    return model


def build_trainer(run: Run, model: TrainingModel, loss_scale: float) -> Trainer:
    config = run.config
    optimizer = config.exp().get_optimizer(config.batch_size)
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"get_optimizer() returned a {type(optimizer).__name__}. Return the optimizer.")
    learning_rate = max(group["lr"] for group in optimizer.param_groups)
    for group in parameter_groups(model.distill, config.weight_decay):
        optimizer.add_param_group(group | {"lr": learning_rate})
    return Trainer(
        model,
        run.teacher if model.distils else None,
        optimizer,
        run.precision,
        ema=Ema(model.student, config.ema_decay, config.ema_ramp_steps) if config.ema else None,
        max_grad_norm=config.max_grad_norm,
        loss_scale=min(run.world.gather(loss_scale)),
        accumulate=run.plan.accumulate,
        world=run.world,
    )


def build_loader(run: Run) -> tuple[BatchLoader, Schedule]:
    """Returns the loader of the training batches, and the schedule, whose length follows from it."""
    config, data, world, device = run.config, run.data, run.world, run.precision.device
    seed, batch_sizes = run.plan.settings["seed"], sizes.batch_sizes(config)
    if data.has_own_loader:
        own = data.hooks.own_loader
        schedule = _schedule(config, min(world.gather(len(own))))
        return OwnLoader(own, len(data.classes), seed, batch_sizes, schedule.mosaic_steps, device), schedule
    sources = data.sources(sizes.batch_input_size(config))
    augmenters = [Augmenter(source, augmentation(config), sizes.batch_crop_size(config)) for source in sources]
    schedule = _schedule(config, steps_per_epoch(len(augmenters[0].source), config.batch_size))
    share = config.unlabeled_share if data.labelled else 1.0
    mix = _unlabeled_mix(config, augmenters[-1], share, schedule) if data.unlabeled else None
    seed = seed if data.hooks.order_seed is None else data.hooks.order_seed
    batches = TrainBatches(
        augmenters[0], config.batch_size, seed, batch_sizes, schedule.mosaic_steps, world.rank, world.size, mix
    )
    # Unless the user sets their number, the loader chooses it.
    loader = TrainLoader(batches, worker_count(config) if config.is_set("data_num_workers") else None, device, world)
    if data.hooks.wants_cache:
        loader.cache(None)
    return loader, schedule


def _schedule(config: RunConfig, steps_per_epoch: int) -> Schedule:
    warmup, closing = fit_phases(config.max_epoch, config.warmup_epochs, config.no_aug_epochs)
    if (warmup, closing) != (config.warmup_epochs, config.no_aug_epochs):
        details.info(
            f"For a run of {config.max_epoch} epochs, warm-up shrinks from {config.warmup_epochs:g} to {warmup:.2g} "
            f"epochs and the closing phase from {config.no_aug_epochs} to {closing}"
        )
    rates = config.exp().get_lr_scheduler(config.basic_lr_per_img * config.batch_size, steps_per_epoch)
    if not hasattr(rates, "update_lr"):
        raise UserError(f"get_lr_scheduler() returned a {type(rates).__name__}. Return an object with update_lr(step).")
    distillation = DistillSchedule(
        config.distill_schedule == "cosine", config.distill_ramp, config.distill_stop, config.distill_share_interval
    )
    return Schedule(steps_per_epoch, config.max_epoch, closing, rates, distillation)


def _eval_interval(run: Run, schedule: Schedule) -> int:
    config = run.config
    if config.is_set("eval_interval"):
        return config.eval_interval
    images_per_epoch = schedule.steps_per_epoch * config.batch_size
    return fit_eval_interval(config.eval_interval, schedule.epochs, images_per_epoch, len(run.data.val))


def _unlabeled_mix(config: RunConfig, augmenter: Augmenter, share: float, schedule: Schedule) -> UnlabeledMix:
    steps, images = math.ceil(config.distill_stop * schedule.steps), len(augmenter.source)
    samples = int(steps * config.batch_size * share)
    logger.info(f"{images} unlabelled images make up {share:.0%} of each batch")
    if samples < images:
        logger.warning(
            f"This run has room for only {samples} unlabelled samples, because the labelled images set an epoch's "
            "length. Raise max_epoch to use more."
        )
    return UnlabeledMix(augmenter, share, steps)


def _labelled_only(loader: BatchLoader, run: Run) -> BatchLoader:
    """Returns a loader of the same batches, with labelled images in place of the unlabelled ones."""
    if not (isinstance(loader, TrainLoader) and loader.batches.unlabeled):
        return loader
    return TrainLoader(replace(loader.batches, unlabeled=None), loader.workers, loader.device, run.world)


def _scoring(run: Run, evaluator: Evaluator) -> Callable[[nn.Module], Scores]:
    # In float32: a young network's lagging statistics can overflow half, and `eval` then repeats the figure.
    evaluator = replace(evaluator, may_overflow=True)
    return partial(evaluator.evaluate, precision=Precision(run.precision.device), world=run.world)


def _teacher_score(run: Run) -> TeacherScore | None:
    ap = run.plan.teacher_ap
    if ap is None or not (run.plan.learns_labels and run.teacher and run.teacher.knows_every_class):
        return None
    evaluator = run.evaluator.on_some_images(run.config.teacher_check_images)
    return TeacherScore(ap, _scoring(run, evaluator), len(evaluator.annotations) == len(run.data.val))
