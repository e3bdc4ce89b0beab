"""A run's decisions and parts, without training it.

This is the only test file that imports what lies between a command and the training loop, so that code can move.
"""

from types import SimpleNamespace
from unittest import mock

from yolox_distill.assembly import int8_training
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.parts import training_sizes
from yolox_distill.assembly.resolve import resolve
from yolox_distill.assembly.run import assemble, build_trainer, load_weights
from yolox_distill.cli import launcher
from yolox_distill.cli.ranks import joined
from yolox_distill.cli.reporting import explain
from yolox_distill.commands.check_data import check_dataset
from yolox_distill.commands.comparison import ModelScores
from yolox_distill.commands.frontier import Frontier, Point
from yolox_distill.commands.profile import largest_within
from yolox_distill.distributed import ALONE
from yolox_distill.exp.base import checked_copy
from yolox_distill.exp.settings import setting_types

# Parts that are tested by themselves, on figures or faults that no command could be made to produce.
__all__ = ["Frontier", "ModelScores", "Point", "check_dataset", "explain", "joined", "largest_within", "launcher"]

SETTING_NAMES = tuple(setting_types())


def requested(function, *arguments, **keywords):
    """What a call of `yolox_distill.train`, or of the command `train`, asks for. No file but the Exp's is read.

    `settings` are the Exp's, with its own; `overridden` names those that it gave; `options` are its other keywords.
    """
    with mock.patch("yolox_distill.commands.train.train") as train:
        function(*arguments, **keywords)
    exp, options = checked_copy(train.call_args.args[0]), train.call_args.args[1]
    settings = _settings(exp)
    return SimpleNamespace(
        settings=settings,
        overridden=set(filter(exp.was_overridden, vars(settings))),
        options=SimpleNamespace(**vars(options) | {"teacher": options.teachers, "teacher_exp": options.teacher_exps}),
    )


def planned(exp, *overrides, world=ALONE, **options):
    """What `yolox_distill.train(exp, **options)` would decide. The `overrides` stay in `exp`."""
    return _decisions(_resolve(exp, overrides, world, options))


def built(exp, *overrides, **options):
    """The same, with the run's objects. The student has the weights that it starts or resumes from."""
    plan = _resolve(exp, overrides, ALONE, options)
    load_weights(plan)
    return SimpleNamespace(
        **vars(_decisions(plan)),
        model=plan.model,
        student=plan.model.student,
        losses=plan.model.losses,
        teacher=plan.teacher,
        info=plan.info,  # as its checkpoints would hold it
        dataset=plan.data.dataset,
        loader=plan.loader,
        schedule=plan.schedule,
        evaluator=plan.evaluator,
        make_trainer=lambda: build_trainer(plan, 1.0),
        preflight=lambda: assemble(plan)[1],
    )


def _resolve(exp, overrides, world, options):
    exp.merge([str(word) for word in overrides])
    return resolve(*int8_training.prepared(exp, TrainOptions(device="cpu", **options)), world)


def _settings(exp):
    return SimpleNamespace(**{key: getattr(exp, key) for key in (*SETTING_NAMES, *exp.own_settings())})


def _decisions(plan):
    start, weights = plan.start, {name: loss.loss_weight for name, loss in plan.model.losses.items()}
    return SimpleNamespace(
        settings=_settings(plan.exp),
        classes=plan.data.classes,
        # `classes` and `architecture` are those of the weights that it starts from.
        start=SimpleNamespace(
            kind=start.kind,
            name=start.name,
            classes=start.weights and start.weights.info.classes,
            architecture=start.architecture,
        ),
        methods=weights | ({"lad": 1.0} if plan.model.teacher_assigns else {}),
        stops_when_overtaken=plan.stops_when_overtaken,
        training_sizes=training_sizes(plan.exp),
        teacher_ap=plan.teacher_ap,
        # For each teacher, the student's class of each of its outputs, or -1.
        teacher_labels=[member.labels for member in plan.teacher.members] if plan.teacher else [],
        val=plan.data.val,  # the table of the images that validate it
    )
