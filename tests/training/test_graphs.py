"""The step as a graph, without a GPU: its operator calls are recorded with their very tensors, and replayed."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import yolox_distill as yd
from tests.support.builders import differences, leaves, light_parts, random_batch, tiny_parts, trainer_for
from yolox_distill.distill import DistillLoss
from yolox_distill.distill.downscaling import Downscaling
from yolox_distill.distill.methods import METHODS
from yolox_distill.structures import Batch
from yolox_distill.training.graphs import GraphedStep
from yolox_distill.training.schedule import StepPlan


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*args, **kwargs or {})
        if operator.namespace != "profiler":
            self.calls.append((operator, args, kwargs or {}, tree_leaves(result)))
        return result


def recorded(step):
    with Recording() as recording:
        result = step()

    @torch.no_grad()
    def replay():
        for operator, args, kwargs, outputs in recording.calls:
            if not operator.is_view:
                for old, new in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)
        return result

    return replay


def eager(step):
    """Stands for no graph at all, with the same buffers and tensors."""
    return step


def steps(count=6, bad=4):
    for number in range(count):
        batch = random_batch(boxes=2 + number, seed=number)
        if number == bad:
            batch.targets.boxes[0, 0] = float("nan")
        yield batch, StepPlan(0.01 / (1 + number), use_l1=True, distill_scale=1 - number / 10)


def outcome(trainer, capture, given):
    graphed, results = GraphedStep(trainer, capture), []
    for number, (batch, plan) in enumerate(given):
        torch.manual_seed(number)
        results.append(leaves(vars(graphed.step(batch, plan))))
    return graphed, leaves([results, trainer.state_dict(), trainer.deployable().state_dict()])


def same_but_for_nan(first, second):
    def known(values):
        return {
            path: value.nan_to_num() if isinstance(value, torch.Tensor) else value for path, value in values.items()
        }

    return not differences(known(first), known(second))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "optimizer"), [(torch.float16, "adamw"), (torch.float32, "sgd")])
def test_replays_of_every_method_equal_eager_steps_bit_for_bit(dtype, optimizer):
    def trainer():
        return trainer_for(*tiny_parts(list(METHODS), teacher_assigns=True, distill_share=0.5), dtype, optimizer)

    graphed, replayed = outcome(trainer(), recorded, steps())
    assert graphed.replays == 4
    assert [bool(replayed[f"/0/{number}//good"]) for number in range(6)] == [True] * 4 + [False, True]
    assert same_but_for_nan(replayed, outcome(trainer(), eager, steps())[1])


@pytest.mark.parametrize("field", ["rate", "distill_scale"])
def test_the_replay_does_go_wrong_with_a_python_number(field):
    def trainer():
        made = trainer_for(*light_parts(["objectness"]))
        step, numbers = made.step, {}
        made.step = lambda batch, plan: step(batch, replace(plan, **{field: numbers["now"]}))

        def given():
            for batch, plan in steps(3):
                numbers["now"] = getattr(plan, field)
                yield batch, plan

        return made, given()

    (first, given), (second, again) = trainer(), trainer()
    graphed, replayed = outcome(first, recorded, given)
    assert graphed.replays == 1 and differences(replayed, outcome(second, eager, again)[1])


def test_padding_and_tensors_hardly_move_the_plain_step_and_each_phase_has_its_graph():
    plans = [StepPlan(1e-5)] * 3 + [StepPlan(1e-5, measure_shares=True)] + [StepPlan(1e-5, True, 0.0)] * 3
    plain, other = (trainer_for(*light_parts(["objectness"])) for _ in range(2))
    for trainer in (plain, other):
        trainer.model.downscaling = Downscaling({(96, 96): (64, 64)}, 1.5)
    graphed, batch = GraphedStep(other, recorded), random_batch(size=96)
    batch = Batch(batch.images, replace(batch.targets, labelled=torch.tensor([True, False])))
    for plan in plans:
        torch.testing.assert_close(graphed.step(batch, plan).terms, plain.step(batch, plan).terms, rtol=1e-3, atol=1e-5)
    assert graphed.replays == 2 and other.optimizer.param_groups[0]["lr"] == 1e-5


class ReadsOnTheHost(DistillLoss):
    def forward(self, context):
        return {"own": context.student.objectness.mean() / context.targets.valid.sum().item()}


def without_update(step):
    result = step()
    return lambda: result


def failing_late(trainer):
    def capture(step):
        trainer.scaler.unscale_(trainer.optimizer)
        raise RuntimeError("out of luck\nsecond line")

    return capture


@pytest.mark.parametrize(
    ("capture", "message"),
    [
        (lambda _: recorded, "capturing it failed: operation not permitted"),
        (lambda _: without_update, "its replay differs from an eager step"),
        (failing_late, "capturing it failed: out of luck."),
    ],
    ids=["host read", "wrong replay", "failure after unscaling"],
)
def test_a_graph_that_fails_leaves_the_run_as_the_eager_step_left_it(capture, message, logged):
    first, second = (trainer_for(*light_parts({"own": ReadsOnTheHost}), torch.float16) for _ in range(2))
    graphed, failed = outcome(first, capture(first), steps(2))
    assert not differences(failed, outcome(second, eager, steps(2))[1])
    assert graphed.step(*next(steps())).good and not graphed.replays
    assert sum(line.startswith("WARNING") and message in line for line in logged) == 1


def test_an_optimizer_that_is_not_fused_runs_eagerly(logged):
    model, teacher = tiny_parts()
    GraphedStep(trainer_for(model, teacher, optimizer=torch.optim.SGD(model.parameters(), 0.1)), recorded)
    assert "fused=True" in logged[-1]


def test_the_flag_warns_on_a_cpu_and_trains(light_exp, logged):
    light_exp.merge(["max_epoch", "1"])
    assert yd.train(light_exp, cuda_graph=True).best_checkpoint.is_file()
    assert any("not as a CUDA graph, because the run is not on a GPU" in line for line in logged)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_real_graph_follows_the_eager_steps(optimizer, logged):
    gpu = torch.device("cuda")
    first, second = (trainer_for(*tiny_parts(list(METHODS), device=gpu), torch.float16, optimizer) for _ in range(2))
    graphed = GraphedStep(first)
    for number, (batch, plan) in enumerate(steps()):
        results = []
        for stepper in (graphed, second):
            torch.manual_seed(number)
            results.append(stepper.step(batch.to(gpu), replace(plan, rate=plan.rate / 100)))
        assert bool(results[0].good) == bool(results[1].good) == (number != 4)
        torch.testing.assert_close(*(one.terms["total"] for one in results), rtol=0.05, atol=0, equal_nan=True)
    assert graphed.replays == 4, logged


@pytest.mark.gpu
def test_a_real_capture_that_fails_leaves_the_gpu_usable(logged):
    gpu = torch.device("cuda")
    parts = tiny_parts({"own": ReadsOnTheHost, "mgd": METHODS["mgd"]}, device=gpu)
    graphed = GraphedStep(trainer_for(*parts, torch.float16))
    assert all(graphed.step(batch.to(gpu), plan).good for batch, plan in steps(4))
    assert any("capturing it failed" in line for line in logged)
