import weakref

import pytest
import torch

from tests.precision import layers
from tests.support.builders import (
    CPU,
    DTYPES,
    differences,
    leaves,
    light_parts,
    random_batch,
    tiny_network,
    tiny_parts,
    trainer_for,
)
from yolox_distill.distill import DistillLoss
from yolox_distill.errors import UserError
from yolox_distill.precision import Precision
from yolox_distill.training.model import Losses
from yolox_distill.training.preflight import preflight
from yolox_distill.training.schedule import StepPlan


def parts_returning(terms, needs_predictions=True):
    class Mine(DistillLoss):
        def forward(self, context):
            return terms(context)

    Mine.needs_predictions = needs_predictions
    return light_parts({"mine": Mine})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_check_changes_no_state(dtype):
    model, teacher = tiny_parts(["objectness", "mgd"])
    before = leaves([model.state_dict(), torch.get_rng_state()])
    report = preflight(model, teacher, random_batch(), Precision(CPU, dtype)).report()
    assert not differences(before, leaves([model.state_dict(), torch.get_rng_state()]))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert all(part in report for part in (torch.__version__, "CPU", "kd_obj", "mgd", "stem.conv.conv"))


def test_a_run_without_a_teacher_is_not_told_of_a_student(logged):
    model, _ = tiny_parts((), student=layers.insert(tiny_network(0.0625), layers.CustomForward))
    report = preflight(model, None, random_batch(), Precision(CPU, torch.float16)).report()
    (warning,) = logged
    assert "set fp32_modules = ('backbone." in warning
    assert "network.backbone." in report and "student" not in (report + warning).lower()


def test_the_starting_loss_scale_fits_and_four_times_as_much_does_not():
    scale = preflight(*tiny_parts(), random_batch(), Precision(CPU, torch.float16)).loss_scale
    plan = StepPlan(0.01, use_l1=True)
    fits = [
        bool(trainer_for(*tiny_parts(), torch.float16, loss_scale=s).step(random_batch(), plan).good)
        for s in (scale, 4 * scale)
    ]
    assert fits == [True, False]


def test_numbers_and_other_dtypes_become_float32_terms(logged):
    def terms(context):
        mean = context.student.objectness.mean()
        return {"number": 0.25, "count": torch.tensor(3), "half": mean.half(), "double": mean.double()}

    model, teacher = parts_returning(terms)
    preflight(model, teacher, random_batch(), Precision(CPU))
    assert any("train nothing: number, count" in line for line in logged)
    result = trainer_for(model, teacher).step(random_batch(), StepPlan(0.01))
    assert {term.dtype for term in result.terms.values()} == {torch.float32}
    assert (result.terms["number"], result.terms["count"]) == (0.25, 3)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (lambda context: {"each": context.student.objectness.mean(1)}, r"'each' of the loss 'mine' has shape \[2\]"),
        (lambda context: {"gone": None}, "'gone' of the loss 'mine' is a NoneType"),
        (lambda context: None, "'mine' returns no terms"),
        (lambda context: context.student.objectness.mean(), "'mine' returns a bare Tensor"),
        (
            lambda context: {"obj": context.student.objectness.mean()},
            "'mine' returns a term 'obj', as does the loss 'detection'",
        ),
        (lambda context: {"cut": context.student.objectness.detach().mean()}, r"'mine' sends no gradient.*cut"),
        (
            lambda context: {"root": context.student.objectness.mean().sqrt()},
            r"even in float32.*finite: root.*loss 'mine'",
        ),
    ],
)
def test_a_faulty_loss_is_named(terms, message):
    with pytest.raises(UserError, match=message):
        preflight(*parts_returning(terms), random_batch(), Precision(CPU))


def test_a_loss_that_reads_a_head_it_did_not_ask_for_is_told_so():
    parts = parts_returning(lambda context: {"x": context.teacher.objectness.mean()}, needs_predictions=False)
    with pytest.raises(UserError, match="needs_predictions = True"):
        preflight(*parts, random_batch(), Precision(CPU))


def test_one_image_of_one_cell_is_refused_with_the_remedy():
    with pytest.raises(UserError, match=r"BatchNorm cannot train on one image.*Raise -b"):
        preflight(*tiny_parts(), random_batch(images=1, size=32), Precision(CPU))


def test_the_check_holds_the_optimizers_memory_through_a_step_that_measures_shares(monkeypatch):
    model, teacher = tiny_parts()
    held, measured, empty = {}, [], torch.empty

    def noting(*shape, **keywords):
        tensor = empty(*shape, **keywords)
        held[tensor.numel()] = weakref.ref(tensor)
        return tensor

    def at_neck(losses, _):
        measured.append((len(losses.neck[0]), held[3 * sum(map(torch.numel, model.parameters()))]() is not None))

    monkeypatch.setattr(torch, "empty", noting)
    monkeypatch.setattr(Losses, "at_neck", at_neck)
    preflight(model, teacher, random_batch(images=6), Precision(torch.device("cpu")), measures_shares=True)
    assert measured == [(6, True)]
