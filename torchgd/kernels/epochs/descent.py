"""What the back ends of gradient-descent regression share: their memory, and one step.

A row is `z = [x, 0, ...] − shift`, padded to `width(features)`. The bias is the weight of the
column after `x`, whose shift is −1. A `model` is float64 `(FIELDS, targets, width)`, and a
`schedule` float64 `(4, steps)`.

A back end has `place`, `gradient`, `extremes` and `run`, with `NUMPY` and `MOST_FUSED`.
"""

from typing import Any, NamedTuple

from torchgd.kernels.porting import rebind
from torchgd.kernels.rule import Factors, Number, Rule, State

LANES = 8

# A model's fields.
WEIGHT = 0  # on `z`
SUM = 1  # Σ s·r·z over the batch so far, where `r` is a row's residual
VALUE = 2  # what the rule sees of the weight
SLOT = 3  # three slots
UNIT = 6  # the weight for a unit of value
GAIN = 7  # see `take_step`
DECAY = 8
CLIP = 9
FIELDS = 10

# A schedule's rows.
LR, RATE, ROOT, SHARE = range(4)  # SHARE turns the batch's sum into a mean

update: Any = None  # bound by `step_of`


class Rows(NamedTuple):
    """Rows on a back end's own device."""

    X: Any
    Y: Any
    weights: Any  # for every row of X, or None
    order: Any  # int64: the numbers of the rows to read, or None for all
    size: int  # in an epoch; `order` may hold several

    @property
    def order_step(self) -> int:
        """From one epoch's place in `order` to the next's."""
        return self.size if self.order is not None and len(self.order) > self.size else 0


class Method(NamedTuple):
    """A rule with its options."""

    rule: Rule
    slots: tuple[bool, ...]  # which of the three are kept
    settings: tuple[Any, Any]  # at the first step, and later


def width(features: int) -> int:
    return (features // LANES + 1) * LANES


def take_step(
    value: Number,
    mean: Number,
    state: State,
    gain: Number,
    decay: Number,
    h: Any,
    factors: Factors,
) -> tuple[Number, State]:
    """The rule's step for a gradient of `(mean·gain + value·decay)·clip`.

    A rule's L1 threshold follows `clip` too, which is how each weight gets a penalty of its own.
    """
    return update(value, mean * gain + value * decay, state, h, factors)


def step_of(rule: Rule) -> Any:
    """`take_step` for one rule."""
    return rebind(take_step, {"update": rule.update})
