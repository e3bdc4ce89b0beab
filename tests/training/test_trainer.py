import copy
import math
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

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
from yolox_distill.distill.methods import METHODS
from yolox_distill.distributed import World
from yolox_distill.precision import Precision
from yolox_distill.structures import network_input
from yolox_distill.training.model import all_terms
from yolox_distill.training.monitor import StepMeter
from yolox_distill.training.optimizer import load_fitting_state
from yolox_distill.training.preflight import preflight
from yolox_distill.training.schedule import StepPlan
from yolox_distill.training.trainer import compute_losses

PLAN = StepPlan(0.01)


def state_of(trainer):
    # AdamW makes its state, all zeros, at its first step.
    optimizer = {path: value for path, value in leaves(trainer.optimizer.state_dict()["state"]).items() if value.any()}
    return optimizer | leaves([trainer.model.state_dict(), trainer.ema.network.state_dict(), trainer.ema.updates])


def test_the_original_failure_and_our_step_on_the_same_inputs():
    batch, teacher_network = random_batch(), tiny_network(seed=1).eval()
    with pytest.raises(RuntimeError, match=r"Half.*Float"):
        teacher_network(network_input(batch.images).half())

    model, teacher = tiny_parts(teacher=teacher_network)
    seen = []
    for network in (model.student, teacher.network):
        network.head.obj_preds[0].register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    result = trainer_for(model, teacher, torch.float16).step(batch, PLAN)
    assert result.good
    assert seen == [torch.float16, torch.float16]
    assert {(term.dtype, term.dim()) for term in result.terms.values()} == {(torch.float32, 0)}


def test_steps_equal_plain_torch_with_clipping_and_a_hand_written_average():
    model, teacher = tiny_parts()
    twin = copy.deepcopy(model)
    trainer = trainer_for(model, teacher)
    decayed = [parameter for parameter in twin.parameters() if parameter.dim() == 4]
    others = [parameter for parameter in twin.parameters() if parameter.dim() != 4]
    plain = torch.optim.SGD([{"params": decayed, "weight_decay": 5e-4}, {"params": others}], 0.01, 0.9, nesterov=True)
    average = {
        name: tensor.double() for name, tensor in twin.student.state_dict().items() if tensor.is_floating_point()
    }
    for update in (1, 2):
        trainer.step(random_batch(seed=update), PLAN)
        plain.zero_grad()
        all_terms(compute_losses(twin, teacher, random_batch(seed=update), PLAN, Precision(CPU)).terms)[
            "total"
        ].backward()
        assert torch.nn.utils.clip_grad_norm_(twin.parameters(), 10) > 10
        plain.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-6, rtol=1e-5)
        # A young network magnifies rounding, so each step starts from the same weights.
        twin.load_state_dict(model.state_dict())
        decay = 0.9 * (1 - math.exp(-update / 2))
        average = {name: decay * old + (1 - decay) * twin.student.state_dict()[name] for name, old in average.items()}
    for name, expected in average.items():
        torch.testing.assert_close(trainer.ema.network.state_dict()[name], expected.float())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_teacher_is_bit_for_bit_what_it_was(dtype):
    model, teacher = tiny_parts(list(METHODS))
    checked = preflight(model, teacher, random_batch(), Precision(CPU, dtype))
    before = leaves(teacher.network.state_dict())
    trainer = trainer_for(model.train(), teacher, dtype, loss_scale=checked.loss_scale / 4)
    assert all(trainer.step(random_batch(seed=seed), PLAN).good for seed in range(2))
    assert not differences(before, leaves(teacher.network.state_dict()))
    assert not any(module.training for module in teacher.network.modules())
    assert all(parameter.grad is None for parameter in teacher.network.parameters())


def nan_forward(student):
    return student.head.stems[1].register_forward_hook(lambda _, __, output: output * torch.nan)


def infinite_backward(student):
    return student.head.stems[0].conv.weight.register_hook(lambda gradient: gradient + torch.inf)


def infinite_variance_alone(student):
    def overflow(norm, _, __):
        norm.running_var.data[0] = torch.inf

    return student.head.stems[0].bn.register_forward_hook(overflow)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [nan_forward, infinite_backward, infinite_variance_alone])
@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [
        (torch.float32, "sgd"),
        (torch.float16, "sgd"),
        (torch.bfloat16, "sgd"),
        (torch.float16, "adamw"),
        (torch.float16, "own"),
    ],
)
def test_a_bad_step_changes_nothing_be_it_the_first_or_a_later_one(fault, dtype, optimizer):
    def build():
        model, teacher = light_parts()
        own = torch.optim.RMSprop(model.parameters(), 0.01)
        return trainer_for(model, teacher, dtype, own if optimizer == "own" else optimizer)

    trainer, untroubled = build(), build()
    for seed in range(2):
        before, hook = state_of(trainer), fault(trainer.model.student)
        assert not trainer.step(random_batch(seed=9), PLAN).good
        hook.remove()
        assert not differences(before, state_of(trainer))
        untroubled.scaler.load_state_dict(trainer.scaler.state_dict())
        assert all(one.step(random_batch(seed=seed), PLAN).good for one in (trainer, untroubled))
    assert not differences(state_of(untroubled), state_of(trainer))


@pytest.mark.parametrize(("fault", "scale"), [(nan_forward, 4), (infinite_backward, 2)])
def test_the_loss_scale_backs_off_only_for_gradients(fault, scale):
    trainer = trainer_for(*light_parts(), torch.float16)
    fault(trainer.model.student)
    trainer.step(random_batch(), PLAN)
    assert trainer.scaler.get_scale() == scale


def test_momentum_loaded_in_another_layout_gives_the_same_update():
    trainer, other = (trainer_for(*light_parts()) for _ in range(2))
    for one in (trainer, other):
        one.step(random_batch(), PLAN)
    saved = other.optimizer.state_dict()
    saved["state"] = {
        key: {"momentum_buffer": one["momentum_buffer"].contiguous()} for key, one in saved["state"].items()
    }
    assert load_fitting_state(other.optimizer, saved)
    for one in (trainer, other):
        one.step(random_batch(seed=1), PLAN)
    assert not differences(state_of(trainer), state_of(other))


def test_the_teacher_rests_while_the_weights_are_zero_and_adapters_may_join_late():
    model, teacher = tiny_parts(["cwd"])
    calls = Counter()
    for part in ("backbone", "head"):
        teacher.network.get_submodule(part).register_forward_hook(lambda *_, part=part: calls.update([part]))
    trainer = trainer_for(model, teacher)
    assert "cwd" not in trainer.step(random_batch(), StepPlan(0.01, distill_scale=0)).terms
    assert not calls
    assert trainer.step(random_batch(), PLAN).good
    assert calls == {"backbone": 1}


def test_accumulating_averages_the_parts_gradients():
    batch = random_batch(images=4)
    gradients = []
    for accumulate, part in [(2, batch), *((1, half) for half in batch.split(2))]:
        trainer = trainer_for(*light_parts(), accumulate=accumulate, max_grad_norm=None)
        trainer.step(part, StepPlan(0.0))
        gradients.append(trainer.model.student.head.stems[0].conv.weight.grad)
    torch.testing.assert_close(gradients[0], (gradients[1] + gradients[2]) / 2)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_reads_nothing_on_the_host(dtype, optimizer):
    trainer = trainer_for(*tiny_parts(distill_share=0.5), dtype, optimizer)
    meter, batch = StepMeter(CPU, trainer.world), random_batch()
    with Calls() as calls:
        meter.add(trainer.step(batch, StepPlan(0.01, use_l1=True, measure_shares=True)))
    assert calls.names["convolution_backward"] > 50
    assert not {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"} & calls.names.keys()


def test_measuring_shares_changes_nothing_and_they_match_the_terms_own_gradients():
    measured, plain = (trainer_for(*tiny_parts(["hint"])) for _ in range(2))
    model, batch = copy.deepcopy(plain.model), random_batch()
    shares = measured.step(batch, StepPlan(0.01, measure_shares=True)).gradient_shares
    plain.step(batch, PLAN)
    assert not differences(state_of(measured), state_of(plain))

    cut = []
    model.student.backbone.register_forward_hook(
        lambda _, __, maps: cut.extend(m.detach().requires_grad_() for m in maps[:3]) or cut
    )
    terms = all_terms(compute_losses(model, plain.teacher, batch, PLAN, Precision(CPU)).terms)
    norms = {}
    for name in ("iou", "obj", "cls", "hint"):
        norms[name] = math.hypot(*(g.norm() for g in torch.autograd.grad(terms[name], cut, retain_graph=True)))
    expected = {name: norm / sum(norms.values()) for name, norm in norms.items()} | {"l1": 0}
    assert {name: share.item() for name, share in shares.items()} == pytest.approx(expected, rel=1e-4)


def test_a_target_share_is_reached_from_a_weight_that_is_far_off():
    trainer = trainer_for(*tiny_parts(["hint"], distill_share=0.9))
    plan = StepPlan(0.0, measure_shares=True)
    first, *_, last = (trainer.step(random_batch(), plan).gradient_shares["hint"] for _ in range(3))
    assert first < 0.1
    assert 0.8 < last < 0.92


class TwoAlike(World):
    """Two ranks with the same batch. On the other, the last `used_there` numbers before the flag have a gradient."""

    used_there = 0

    def average_(self, tensor):
        tensor[len(tensor) - 1 - self.used_there : -1] += 0.5
        return tensor


@pytest.mark.parametrize("used_there", [0, 3])
def test_on_several_ranks_a_parameter_that_none_uses_does_not_decay(used_there, monkeypatch):
    monkeypatch.setattr(TwoAlike, "used_there", used_there)
    model, _ = tiny_parts(())
    model.distill["spare"] = torch.nn.Linear(3, 1, bias=False)
    before = model.distill["spare"].weight.detach().clone()
    assert trainer_for(model, None, world=TwoAlike(size=2)).step(random_batch(), StepPlan(0.1)).good
    assert torch.equal(model.distill["spare"].weight, before) == (not used_there)
