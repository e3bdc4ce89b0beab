"""Optimizers, and stepping them under a flag that stays on the device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer


def parameter_groups(module: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Returns YOLOX's three groups, in its order: normalisation scales, decayed weights and biases."""
    scales, weights, biases = list[Tensor](), list[Tensor](), list[Tensor]()
    for name, parameter in module.named_parameters():
        (weights if parameter.dim() > 1 else biases if name.endswith("bias") else scales).append(parameter)
    groups = ((scales, 0.0), (weights, weight_decay), (biases, 0.0))
    return [{"params": parameters, "weight_decay": decay} for parameters, decay in groups if parameters]


def build_optimizer(name: str, module: nn.Module, rate: float, momentum: float, weight_decay: float) -> Optimizer:
    """Returns SGD or AdamW, fused, because only a fused optimizer can skip a step without the host waiting."""
    groups = parameter_groups(module, weight_decay)
    if name == "adamw":
        return AdamW(groups, rate, betas=(momentum, 0.999), fused=True)
    return SGD(groups, rate, momentum, nesterov=momentum > 0, fused=True)


def optimized_parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def lay_out_state(optimizer: Optimizer) -> None:
    """Creates and lays out the optimizer's state as its fused kernels need. Call it again after loading a state.

    Fused SGD leaves its momentum uninitialised when the first step is skipped, and raises when a parameter
    gets its first gradient late. On a CPU, a buffer laid out unlike its weight gives wrong updates in silence.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            needs_momentum = isinstance(optimizer, SGD) and group["fused"] and group["momentum"]
            if needs_momentum and state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            for name, value in state.items():
                if (
                    isinstance(value, Tensor)
                    and value.shape == parameter.shape
                    and value.stride() != parameter.stride()
                ):
                    state[name] = torch.empty_like(parameter).copy_(value)


def load_fitting_state(optimizer: Optimizer, saved: dict[str, Any]) -> bool:
    """Loads momentum and the like for each group that is as it was saved, and tells whether all were.

    torch pairs state with weights by position alone, and the fused CPU kernels write past a buffer that is too
    short. The groups keep this run's own settings.
    """
    own, state, fitting = optimizer.state_dict(), dict[int, Any](), 0
    for group, own_group, old in zip(optimizer.param_groups, own["param_groups"], saved["param_groups"], strict=False):
        entries = [saved["state"].get(index, {}) for index in old["params"]]
        same_kind = all((key in old) == (key in group) for key in ("momentum", "betas", "alpha"))
        if same_kind and len(entries) == len(group["params"]) and all(map(_fits, entries, group["params"])):
            state |= {index: entry for index, entry in zip(own_group["params"], entries, strict=True) if entry}
            fitting += 1
    optimizer.load_state_dict({**own, "state": state})
    lay_out_state(optimizer)
    return fitting == len(optimizer.param_groups)


def _fits(entry: dict[str, Any], parameter: Tensor) -> bool:
    buffers = (entry.get(name) for name in ("momentum_buffer", "exp_avg", "exp_avg_sq", "square_avg"))
    return all(buffer is None or buffer.shape == parameter.shape for buffer in buffers)


def forget_gradients(optimizer: Optimizer) -> None:
    """Zeroes Adam's averages, in which a loss that has stopped would shrink the updates for a thousand steps."""
    for state in optimizer.state.values():
        if "exp_avg_sq" in state and isinstance(state.get("step"), Tensor):
            torch._foreach_zero_([value for value in state.values() if isinstance(value, Tensor)])


def step_if(optimizer: Optimizer, good: Tensor) -> None:
    """Steps on unscaled gradients where `good`; otherwise weights and state stay as they are."""
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        # The protocol by which torch's own GradScaler tells a fused optimizer to skip.
        vars(optimizer).update(grad_scale=None, found_inf=(~good).float())
        optimizer.step()
    elif good:
        optimizer.step()
