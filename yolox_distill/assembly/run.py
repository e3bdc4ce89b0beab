"""Building and checking all the parts of a run, without writing anything."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from loguru import logger
from torch import nn
from torch.optim import Optimizer

from yolox_distill.assembly import parts
from yolox_distill.assembly.data import RunData, build_loader, open_run_data
from yolox_distill.assembly.datasets import image_reader
from yolox_distill.assembly.losses import check_that_the_teacher_suffices, with_distillation
from yolox_distill.assembly.networks import build_network, standard_architecture
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.start import load_for_fine_tuning
from yolox_distill.assembly.teacher_check import check_teacher
from yolox_distill.assembly.teachers import LoadedTeacher, open_teachers, prepare_teachers
from yolox_distill.checkpoint.contents import Checkpoint, ModelInfo
from yolox_distill.checkpoint.weights import can_be_legacy, for_plain_input
from yolox_distill.data.loading.loader import BatchLoader
from yolox_distill.distill.teachers.frozen import Teacher
from yolox_distill.distributed import World
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator, against_teacher
from yolox_distill.exp import Exp
from yolox_distill.inference.latency import parameter_count
from yolox_distill.models.network import describe, to_channels_last
from yolox_distill.precision import Precision
from yolox_distill.training.compiling import compile_network
from yolox_distill.training.ema import Ema
from yolox_distill.training.folder import RunFolder
from yolox_distill.training.model import TrainingModel
from yolox_distill.training.optimizer import parameter_groups
from yolox_distill.training.preflight import Preflight, preflight
from yolox_distill.training.schedule import Schedule
from yolox_distill.training.trainer import Trainer
from yolox_distill.user_code import naming_the_users_line


@dataclass(frozen=True)
class Assembly:
    exp: Exp
    seed: int
    options: TrainOptions
    precision: Precision
    world: World
    data: RunData
    model: TrainingModel
    loaded_teacher: LoadedTeacher | None
    loader: BatchLoader
    schedule: Schedule
    evaluator: Evaluator
    info: ModelInfo

    @property
    def teacher(self) -> Teacher | None:
        return self.loaded_teacher.teacher if self.loaded_teacher else None

    @naming_the_users_line()
    def check(self) -> Preflight:
        """Runs the check before the first step, and logs its report."""
        batch = self.loader.trial_batch().split(self.options.accumulate)[0]
        result = preflight(self.model, self.teacher, batch, self.precision)
        logger.info(f"The check before the first step passed\n{result.report()}")
        return result

    def score_teacher(self) -> float | None:
        if not (self.loaded_teacher and self.data.dataset and self.world.is_main):
            return None
        return check_teacher(self.loaded_teacher, self.evaluator, self.precision, self.exp.teacher_check_images)

    @naming_the_users_line()
    def trainer(self, loss_scale: float) -> Trainer:
        """Call it after `check`, so that the EMA's copy has the same islands."""
        exp, model = self.exp, self.model
        optimizer = exp.get_optimizer(exp.batch_size)
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"get_optimizer() returned a {type(optimizer).__name__}. Return the optimizer.")
        rate = max(group["lr"] for group in optimizer.param_groups)
        for group in parameter_groups(model.distill, exp.weight_decay):
            optimizer.add_param_group(group | {"lr": rate})
        return Trainer(
            model,
            self.teacher,
            optimizer,
            self.precision,
            ema=Ema(model.student, exp.ema_decay, exp.ema_ramp_steps) if exp.ema else None,
            max_grad_norm=exp.max_grad_norm,
            loss_scale=min(self.world.gather(loss_scale)),
            accumulate=self.options.accumulate,
            world=self.world,
        )


@naming_the_users_line()
def assemble(
    exp: Exp,
    options: TrainOptions,
    precision: Precision,
    world: World,
    start: Checkpoint | None,
    fine_tuning: bool = False,
) -> Assembly:
    """Fills in what `exp` leaves to the run, such as the seed and the class count.

    `fine_tuning` also holds for a resumed run that once started from trained weights.
    """
    if options.legacy and not (options.teacher or options.checkpoint):
        raise UserError("--legacy describes old weights. Pass them with --teacher or -c, or leave it out.")
    if options.alone:
        exp.unlabeled_dir = None
    share = _share_of_batch(exp.batch_size, world.size, options.accumulate)
    seed = exp.seed = world.gather(secrets.randbelow(2**31) if exp.seed is None else exp.seed)[0]
    precision.activate()
    logger.info(f"Training in {precision}, with seed {seed}" + (f", on {world.size} ranks" if world.size > 1 else ""))

    torch.manual_seed(seed)  # Whatever a teacher leaves to chance is then the same on every rank and restart.
    sources = open_teachers(exp, options)
    data = open_run_data(exp, sources)
    loader, schedule = build_loader(exp, data, seed, precision.device, world)
    if data.dataset:
        logger.info(data.dataset.summary())
    if start and options.legacy and can_be_legacy(start):
        start = for_plain_input(start)

    # Again, so that a teacher does not change the student's initial weights.
    torch.manual_seed(seed)
    student = _build_student(exp, start, data.classes)
    info = ModelInfo(standard_architecture(exp, student), data.classes, exp.input_size, exp.test_size or exp.input_size)
    spec = describe(student.to(precision.device), exp.input_size)
    if spec.num_classes != len(data.classes):
        raise UserError(
            f"get_model() built a network for {spec.num_classes} classes, and the data has {len(data.classes)}. "
            "Give its head self.num_classes."
        )
    teacher, model = None, TrainingModel(student)
    if sources:
        teacher = prepare_teachers(sources, exp, data.classes, precision.device, spec.strides)
        model = with_distillation(exp, student, spec, teacher, fine_tuning)
        if not data.labelled:
            check_that_the_teacher_suffices(exp, teacher)
    for tensor in model.to(precision.device).state_dict().values():
        world.copy_from_main_(tensor)
    to_channels_last(model)

    evaluator = parts.evaluator(exp, data.val, share, image_reader(data.dataset))
    if teacher and not data.dataset:
        # Now, while the teacher's weights are still in float32.
        evaluator = against_teacher(evaluator, teacher.teacher.predict, Precision(precision.device), world)
    return Assembly(exp, seed, options, precision, world, data, model, teacher, loader, schedule, evaluator, info)


def _share_of_batch(batch_size: int, ranks: int, accumulate: int) -> int:
    if accumulate < 1 or batch_size % (ranks * accumulate):
        raise UserError(
            f"The batch of {batch_size} images does not divide into {ranks} devices × {accumulate} accumulated parts. "
            "-b is the whole batch of one optimizer step; make it a multiple of both."
        )
    return batch_size // (ranks * accumulate)


def _build_student(exp: Exp, start: Checkpoint | None, classes: Sequence[str]) -> nn.Module:
    student = build_network(exp).float()
    # A part that get_model() put in eval mode stays in it for the whole run.
    if not student.training:
        student.train()
    logger.info(f"Student: {parameter_count(student) / 1e6:.2f} M parameters, {len(classes)} classes")
    if start:
        load_for_fine_tuning(student, start, classes)
    return student


def compile_networks(assembly: Assembly) -> None:
    logger.info("Compiling: the first steps take minutes")
    teachers = assembly.teacher.members if assembly.teacher else ()
    for network in (assembly.model.student, *(member.network for member in teachers)):
        compile_network(network, multi_scale=len(parts.training_sizes(assembly.exp)) > 1)


@contextmanager
def cached_images(assembly: Assembly, folder: RunFolder) -> Iterator[None]:
    file = folder.path / f".image_cache_{assembly.world.rank}" if assembly.options.cache == "disk" else None
    try:
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
        assembly.loader.cache(file)
        yield
    finally:
        for written in file.parent.glob(f"{file.name}_*") if file else ():
            with suppress(OSError):
                written.unlink()
