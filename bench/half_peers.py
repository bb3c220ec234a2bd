"""Times a clipped AdamW step on bfloat16 weights beside optimi and FlashOptim, with its error.

python bench/half_peers.py [cpu|cuda] [MODEL ...]

The error is the distance from a float32 run with the same gradients, over the distance moved.
Rounding that run's weights to bfloat16 sets its floor. FlashOptim runs only on CUDA.
"""

import functools
import sys

import optimi
import torch

import torchgd
from torchgd.bench.contenders import MAX_NORM, OURS, Contender, WithMasters, distance, take_turns
from torchgd.bench.shapes import MODELS, random_tensors
from torchgd.bench.timing import Timing, describe

OPTIONS = {"lr": 1e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
RECIPE = "torch fused, float32 copies"


def contenders_for(start: list[torch.Tensor]) -> dict[str, Contender]:
    ours = functools.partial(torchgd.AdamW, max_grad_norm=MAX_NORM, **OPTIONS)
    fused = functools.partial(torch.optim.AdamW, fused=True, **OPTIONS)
    peers = {
        "torch fused": fused,
        "optimi": functools.partial(optimi.AdamW, kahan_sum=True, **OPTIONS),
    }
    if start[0].is_cuda:
        import flashoptim

        peers["FlashOptim"] = functools.partial(flashoptim.FlashAdamW, **OPTIONS)
    halved = functools.partial(ours, state_dtype=torch.bfloat16)
    return {
        OURS: Contender(ours, start),
        f"{OURS}, bfloat16 state": Contender(halved, start),
        RECIPE: WithMasters(fused, start, clip_first=True),
        **{name: Contender(make, start, clip_first=True) for name, make in peers.items()},
    }


def compare(model: str, device: torch.device) -> None:
    start, grads = random_tensors(MODELS[model], device, torch.bfloat16)
    contenders = contenders_for(start)
    samples = take_turns(contenders, grads, turns=5)
    exact = contenders[RECIPE].masters
    times = {name: Timing.of(each).median for name, each in samples.items()}
    for name, contender in contenders.items():
        error = distance(contender.params, exact) / distance(exact, start)
        ratio = times[name] / times[OURS]
        print(f"{model:9} {name:28} {times[name] * 1e3:8.2f} {ratio:7.2f}× {error:7.1%}")


def main() -> None:
    device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
    print(f"{describe(device)}\n{'':38} {'ms':>8} {'of ours':>8} {'error':>7}")
    for model in sys.argv[2:] or ("lora", "resnet50", "gpt2"):
        compare(model, device)


if __name__ == "__main__":
    main()
