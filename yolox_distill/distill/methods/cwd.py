"""Channel-wise distillation (Shu et al. 2021), on standardised maps."""

from torch import Tensor

from yolox_distill.distill.features import AdaptedFeatureLoss, standardise


class ChannelWiseLoss(AdaptedFeatureLoss):
    """Each channel is read as a distribution over positions, and the student's must match the teacher's."""

    term = "cwd"
    loss_weight = 2.0
    temperature = 1.0

    def distance(self, student: Tensor, teacher: Tensor) -> Tensor:
        log_student, log_teacher = self._log_distribution(student), self._log_distribution(teacher)
        return self.temperature**2 * (log_teacher.exp() * (log_teacher - log_student)).sum(1).mean()

    def _log_distribution(self, features: Tensor) -> Tensor:
        by_position = standardise(features).flatten(2).transpose(1, 2)  # [images, positions, channels]
        logits = by_position / self.temperature
        # CUDA's log_softmax over a middle dimension leaves one thread to walk all positions. A reduction shares them.
        return logits - logits.logsumexp(1, keepdim=True)
