"""Learning-rate schedules. `t` counts the calls to the scheduler's `step`, from 0."""

import math

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchgd.optim.options import check_number


class _Decay(LRScheduler):
    """Multiplies each group's initial rate by `_factor(t)`."""

    def _factor(self, t: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float | Tensor]:
        return [lr * self._factor(self.last_epoch) for lr in self.base_lrs]


class _DecayAtRate(_Decay):
    def __init__(self, optimizer: Optimizer, k: float, last_epoch: int = -1) -> None:
        check_number("k", k)
        self.k = k
        super().__init__(optimizer, last_epoch)


class ExponentialDecay(_DecayAtRate):
    """`lr·e^(−kt)`."""

    def _factor(self, t: int) -> float:
        return math.exp(-self.k * t)


class InverseTimeDecay(_DecayAtRate):
    """`lr / (1 + kt)`."""

    def _factor(self, t: int) -> float:
        return 1 / (1 + self.k * t)


class InverseSqrtDecay(_Decay):
    """`lr / √(t + 1)`."""

    def _factor(self, t: int) -> float:
        return 1 / math.sqrt(t + 1)
