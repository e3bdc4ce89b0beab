"""A run's decisions and parts, without training it.

This is the only test file that imports what lies between a command and the training loop, so that code can move.
"""

from types import SimpleNamespace
from unittest import mock

from loguru import logger

from yolox_distill.cli import launcher
from yolox_distill.cli.ranks import joined
from yolox_distill.cli.reporting import explain
from yolox_distill.commands.check_data import check_dataset
from yolox_distill.config.options import TrainOptions
from yolox_distill.config.settings import SETTINGS
from yolox_distill.distributed import ALONE
from yolox_distill.errors import naming_the_users_line
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.run import int8
from yolox_distill.run.build import build_loader, build_loop, build_model, build_trainer
from yolox_distill.run.planning import plan_run
from yolox_distill.trials.comparison import ModelScores
from yolox_distill.trials.frontier import Frontier, Point

# Parts that are tested by themselves, on figures or faults that no command could be made to produce.
__all__ = ["Frontier", "ModelScores", "Point", "check_dataset", "explain", "joined", "launcher"]

SETTING_NAMES = tuple(SETTINGS)


def requested(function, *arguments, **keywords):
    """What a call of `yolox_distill.train`, or of the command `train`, asks for. No file but the Exp's is read.

    `settings` are the Exp's, with its own; `overridden` names those that it gave; `options` are its other keywords.
    """
    with mock.patch("yolox_distill.commands.train.train") as train:
        function(*arguments, **keywords)
    config, options = train.call_args.args[:2]
    settings = _settings(config)
    return SimpleNamespace(
        settings=settings,
        overridden=set(filter(config.exp().was_overridden, vars(settings))),
        options=SimpleNamespace(**vars(options) | {"teacher": options.teachers, "teacher_exp": options.teacher_exps}),
    )


def planned(exp, *overrides, world=ALONE, **options):
    """What `yolox_distill.train(exp, **options)` would decide. The `overrides` stay in `exp`."""
    return _decisions(_planned(exp, overrides, world, options))


@naming_the_users_line()
def built(exp, *overrides, **options):
    """The same, with the run's objects. The student has the weights that it starts or resumes from."""
    run = _planned(exp, overrides, ALONE, options)
    loader, schedule = build_loader(run)
    model = build_model(run, loader)
    return SimpleNamespace(
        **vars(_decisions(run)),
        model=model,
        student=run.student,
        losses=model.losses,
        teacher=run.teacher,
        info=run.info,  # as its checkpoints would hold it
        dataset=run.data.dataset,
        loader=loader,
        schedule=schedule,
        evaluator=run.evaluator,
        make_trainer=lambda: build_trainer(run, model, 1.0),
        preflight=lambda: build_loop(run)[1],
    )


def _planned(exp, overrides, world, keywords):
    exp.merge([str(word) for word in overrides])
    options = TrainOptions(device="cpu", **keywords)
    run = plan_run(int8.settle(RunConfig.of(exp), options), options, world)
    for line in run.plan.summary():
        logger.info(line)
    return run


def _settings(config):
    return SimpleNamespace(**config.values, **config.own_values)


def _decisions(run):
    plan, given = run.plan, run.start_weights
    return SimpleNamespace(
        settings=_settings(run.config),
        classes=run.data.classes,
        # `classes` and `architecture` are those of the weights that it starts from.
        start=SimpleNamespace(
            kind=plan.start.kind,
            name=plan.start.name,
            classes=given and given.weights.info.classes,
            architecture=given and given.architecture,
        ),
        methods=dict.fromkeys(plan.methods.names, 1.0) | plan.methods.weights,
        stops_when_overtaken=plan.stops_when_overtaken,
        training_sizes=plan.training_sizes,
        teacher_ap=plan.teacher_ap,
        # For each teacher, the student's class of each of its outputs, or -1.
        teacher_labels=[member.labels for member in run.teacher.members] if run.teacher else [],
        val=run.data.val,  # the table of the images that validate it
    )
