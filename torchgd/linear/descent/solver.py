"""A gradient solver's run."""

from torchgd.linear.data import Data
from torchgd.linear.descent.plan import Plan
from torchgd.linear.report import Fit


def fit(
    data: Data, plan: Plan, l1: list[float], l2: list[float], bias: bool, standardize: bool
) -> Fit:
    raise NotImplementedError
