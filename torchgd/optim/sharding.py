"""Notices when an optimizer sees only a part of the model, so that its norm is never per shard."""

import inspect
import sys
from collections.abc import Iterable

from torch import Tensor

from torchgd.kernels.step.shards import Peers


def zero_peers() -> Peers | None:
    """The ranks of the `ZeroRedundancyOptimizer` whose constructor is running, if one is.

    It passes its inner optimizer nothing but that rank's parameters and the user's options, so
    only the call stack tells.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe() if module else None
    while frame:
        if frame.f_globals is vars(module) and frame.f_code.co_name == "__init__":
            zero = frame.f_locals["self"]
            return Peers((zero.process_group,), zero._default_device)
        frame = frame.f_back
    return None


def is_flat_shard(param: object) -> bool:
    """Whether `FullyShardedDataParallel`, the older FSDP, has made this plain tensor a shard."""
    return getattr(param, "_fsdp_flattened", False)


def refuse_flat_shards(params: Iterable[Tensor]) -> None:
    if any(map(is_flat_shard, params)):
        raise ValueError(
            "max_grad_norm and skip_nonfinite would see only this rank's shard under "
            "FullyShardedDataParallel; use its clip_grad_norm_, or fully_shard instead"
        )
