"""Replaying the training step as one CUDA graph, in place of its two thousand kernel launches."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from loguru import logger
from torch import Tensor

from yolox_distill.errors import first_line
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.structures import Batch, Targets
from yolox_distill.training.model import TOTAL
from yolox_distill.training.optimizer import optimized_parameters
from yolox_distill.training.schedule import StepPlan
from yolox_distill.training.trainer import StepResult, Trainer

Step = Callable[[], StepResult]
# Returns a call that repeats the step's kernels on the same memory.
Capture = Callable[[Step], Step]

_FEWEST_ROWS = 32
# cuDNN adds in no fixed order, and Adam turns the noise on a gradient near zero into a full step.
_LOSS_TOLERANCE, _UPDATE_TOLERANCE = 0.01, 0.25


class CudaCapture:
    """Captures graphs that share one pool of memory. A graph's result holds until any graph runs again."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._pool = trainer, torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(trainer.precision.device)

    def __call__(self, step: Step) -> Step:
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[torch.cuda.current_device()]
        spare = generator.clone_state()
        groups = [group for group in self._trainer.optimizer.param_groups if group.get("capturable") is False]
        for group in groups:
            group["capturable"] = True
        try:
            # Thread-local, since the loader's thread goes on pinning memory. The outer block restores the stream,
            # which the inner one does not after a failure.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                result = step()
        except Exception:
            generator.graphsafe_set_state(spare)  # A broken capture leaves the generator unusable.
            raise
        finally:
            for group in groups:
                group["capturable"] = False

        def replay() -> StepResult:
            graph.replay()
            return result

        return replay


class GraphedStep:
    """Runs a trainer's own step from fixed buffers, with one graph for each shape and phase.

    Each kind of step first runs eagerly. The next is captured, and its first replay must agree with an eager step.
    Where that cannot be, a warning says why, and all steps run eagerly.
    """

    def __init__(self, trainer: Trainer, capture: Capture | None = None) -> None:
        self.replays = 0
        self._trainer, self._capture = trainer, capture
        self._rate, self._scale = (torch.zeros((), device=trainer.precision.device) for _ in range(2))
        self._buffers: dict[Hashable, Tensor] = {}
        self._graphs: dict[Hashable, Step | None] = {}  # None after the first eager step
        if not (capture or trainer.precision.device.type == "cuda"):
            self._give_up("the run is not on a GPU")
        elif trainer.world.size > 1:
            self._give_up("the run has several ranks")
        elif not all(group.get("fused") for group in trainer.optimizer.param_groups):
            self._give_up("the Exp's optimizer is not fused. Build it with fused=True")
        else:
            self._capture = capture or CudaCapture(trainer)

    def step(self, batch: Batch, plan: StepPlan) -> StepResult:
        """Returns a result that holds until the next step."""
        if not self._capture or plan.measure_shares:
            return self._trainer.step(batch, plan)
        batch = self._in_fixed_buffers(batch)
        scale = self._scale.fill_(plan.distill_scale) if plan.distils else 0.0
        step = partial(self._trainer.step, batch, replace(plan, rate=self._rate.fill_(plan.rate), distill_scale=scale))
        kind = (*(tensor.shape for tensor in batch.tensors()), plan.use_l1, plan.distils)
        if kind not in self._graphs:
            self._graphs[kind], result = None, step()
        elif replay := self._graphs[kind]:
            self.replays, result = self.replays + 1, replay()
        else:
            result = self._capture_and_check(self._capture, kind, step)
        self._trainer.set_learning_rate(plan.rate)  # Checkpoints then hold a number, not memory of the pool.
        return result

    def _in_fixed_buffers(self, batch: Batch) -> Batch:
        """Returns a copy whose rows of targets are padded to a power of two, so that few shapes occur."""
        rows = batch.targets.valid.shape[1]
        padded, fixed = max(1 << (rows - 1).bit_length(), _FEWEST_ROWS), []
        for index, given in enumerate(batch.tensors()):
            has_rows = index and given.dim() > 1
            shape = (len(given), padded, *given.shape[2:]) if has_rows else tuple(given.shape)
            if (index, shape) not in self._buffers:
                self._buffers[index, shape] = given.new_empty(shape)
            fixed.append(buffer := self._buffers[index, shape])
            (buffer.zero_()[:, :rows] if has_rows else buffer).copy_(given)
        return Batch(fixed[0], Targets(*fixed[1:]))

    def _capture_and_check(self, capture: Capture, kind: Hashable, step: Step) -> StepResult:
        """Takes the step eagerly, which is what counts, and then repeats it from the same state as a graph."""
        trainer, device = self._trainer, self._trainer.precision.device
        state, weights = trainer.changing_tensors(), list(optimized_parameters(trainer.optimizer))
        before, start = _copies(state), _flat(weights)
        with random_state_kept(device):
            result = step()
        if not result.good:  # It changed nothing, so a replay could not be told from it.
            return result
        after, expected = _copies(state), _flat(weights)
        try:
            with random_state_kept(device):
                replay = capture(step)
            _restore(state, before)
            loss, own = float(replay().terms[TOTAL]), float(result.terms[TOTAL])
            gap, update = (float((other - expected).norm()) for other in (_flat(weights), start))
            if abs(loss - own) <= _LOSS_TOLERANCE * abs(own) and gap <= _UPDATE_TOLERANCE * update:
                self._graphs[kind] = replay
            else:
                self._give_up(
                    f"its replay differs from an eager step: the loss is {loss:.4g} for {own:.4g}, and the weights "
                    f"differ by {gap:.2g} in an update of {update:.2g}"
                )
        except Exception as error:  # A user's loss may raise anything.
            with suppress(AssertionError):  # A step that broke off after unscaling would block the next.
                trainer.scaler.update()
            self._give_up(f"capturing it failed: {first_line(error)}")
        _restore(state, after)
        return result

    def _give_up(self, reason: str) -> None:
        logger.warning(f"The step runs eagerly, and not as a CUDA graph, because {reason}.")
        self._capture = None
        self._graphs.clear()


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@torch.no_grad()
def _restore(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)
