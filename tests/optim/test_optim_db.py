"""The inputs and error cases that torch tests its own optimizers with."""

import warnings

import pytest
import torch
from helpers import Pair, give_grads, weights

import torchgd

pytest.importorskip("expecttest")
with (
    torch.backends.__allow_nonbracketed_mutation()
):  # undoes the import's freezing of torch's flags
    from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

INFOS = {info.name: info for info in optim_db if hasattr(torchgd, info.name)}
each_class = pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop", "Adam", "AdamW"])

# Limits of torch's own modes, and not of the rule.
ACCEPTED = ("capturable=False and foreach=True", "either both floats or both Tensors")


@each_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=["real", "complex"])
def test_inputs(name, dtype, device):
    cases = INFOS[name].optim_inputs_func(device=device.type, dtype=dtype)
    assert len(cases) >= 5
    for case in cases:
        make = lambda: weights((3, 4), 2, device=device, dtype=dtype)  # noqa: E731
        Pair(name, make, **case.kwargs).step(3)


@each_class
def test_schedulers(name):
    for makers in INFOS[name].scheduler_inputs:
        pair = Pair(name, lambda: weights(5, device="cpu"))
        schedulers = [make(optimizer) for optimizer in pair.both for make in makers]
        for _ in range(15):
            pair.step()
            for scheduler in schedulers:
                on_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
                scheduler.step(*[1.0] * on_plateau)


@each_class
def test_errors(name):
    cases = INFOS[name].optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert len(cases) >= 5
    for case in cases:
        given = case.optimizer_error_input
        params = weights(2, device="cpu") if given.params is None else given.params
        if any(reason in case.error_regex for reason in ACCEPTED):
            optimizer = getattr(torchgd, name)(params, **given.kwargs)
            before = params[0].detach().clone()
            give_grads(params)
            optimizer.step()
            assert (params[0] != before).all()
            continue
        # Our message for a value out of range gives the range, where torch's says "Invalid".
        message = "must be in" if case.error_regex.startswith("Invalid") else case.error_regex
        assert case.error_on == OptimizerErrorEnum.CONSTRUCTION_ERROR
        with warnings.catch_warnings(), pytest.raises(case.error_type, match=message):
            warnings.simplefilter("error")
            getattr(torchgd, name)(params, **given.kwargs)
