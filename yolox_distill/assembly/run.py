"""From a run's plan to a trainer that has passed the check before the first step."""

from loguru import logger
from torch.optim import Optimizer

from yolox_distill.assembly.fine_tuning import load_start
from yolox_distill.assembly.int8_training import start_rounding
from yolox_distill.assembly.parts import training_sizes
from yolox_distill.assembly.resolve import Plan
from yolox_distill.assembly.resume import load_saved_student
from yolox_distill.distill.teachers.frozen import BaseTeacher
from yolox_distill.errors import UserError
from yolox_distill.models.network import to_channels_last
from yolox_distill.training.ema import Ema
from yolox_distill.training.optimizer import parameter_groups
from yolox_distill.training.preflight import Preflight, preflight
from yolox_distill.training.trainer import Trainer
from yolox_distill.user_code import naming_the_users_line


@naming_the_users_line()
def assemble(plan: Plan) -> tuple[Trainer, Preflight]:
    """Returns the run's trainer, and the result of its check. It writes no file."""
    load_weights(plan)
    if plan.options.int8:
        start_rounding(plan)
    batch = plan.loader.trial_batch().split(plan.options.accumulate)[0]
    checked = preflight(
        plan.model,
        _teaching(plan),
        batch,
        plan.precision,
        steps_per_size=plan.schedule.steps / len(training_sizes(plan.exp)),
        # Only a GPU's memory is tight enough to be worth those backward passes.
        measures_shares=plan.precision.device.type == "cuda"
        and bool(plan.model.distils and plan.exp.distill_share_interval),
    )
    logger.info(f"The check before the first step passed\n{checked.report()}")
    # After the check, so that the EMA's copy has the same islands.
    return build_trainer(plan, checked.loss_scale), checked


def load_weights(plan: Plan) -> None:
    """Gives the student the weights that it resumes or starts from, the same on every rank."""
    if plan.resumed:
        load_saved_student(plan.model, plan.resumed, legacy=plan.options.legacy)
    elif plan.start.weights and plan.world.is_main:
        load_start(plan)
    plan.world.gather(None)  # The others wait here, where a failure of rank 0 reaches them.
    for tensor in plan.model.to(plan.precision.device).state_dict().values():
        plan.world.copy_from_main_(tensor)
    to_channels_last(plan.model)


@naming_the_users_line()
def build_trainer(plan: Plan, loss_scale: float) -> Trainer:
    exp, model = plan.exp, plan.model
    optimizer = exp.get_optimizer(exp.batch_size)
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"get_optimizer() returned a {type(optimizer).__name__}. Return the optimizer.")
    learning_rate = max(group["lr"] for group in optimizer.param_groups)
    for group in parameter_groups(model.distill, exp.weight_decay):
        optimizer.add_param_group(group | {"lr": learning_rate})
    return Trainer(
        model,
        _teaching(plan),
        optimizer,
        plan.precision,
        ema=Ema(model.student, exp.ema_decay, exp.ema_ramp_steps) if exp.ema else None,
        max_grad_norm=exp.max_grad_norm,
        loss_scale=min(plan.world.gather(loss_scale)),
        accumulate=plan.options.accumulate,
        world=plan.world,
    )


def _teaching(plan: Plan) -> BaseTeacher | None:
    return plan.teacher if plan.model.distils else None
