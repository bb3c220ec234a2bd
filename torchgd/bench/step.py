"""`torchgd bench step`: one optimizer step, beside each of torch's modes."""

import inspect
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import torchgd
from torchgd.bench.shapes import MODELS
from torchgd.bench.timing import BandwidthProbe, Sample, Timing, describe, time_call

RULES: dict[str, tuple[Any, Any, dict[str, float]]] = {  # our class, torch's, and their options
    "gd": (torchgd.GD, torch.optim.SGD, {"lr": 0.1}),
    "sgd": (torchgd.SGD, torch.optim.SGD, {"lr": 0.1}),
    "momentum": (torchgd.Momentum, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    "adagrad": (torchgd.Adagrad, torch.optim.Adagrad, {}),
    "rmsprop": (torchgd.RMSprop, torch.optim.RMSprop, {}),
    "adam": (torchgd.Adam, torch.optim.Adam, {}),
    "adamw": (torchgd.AdamW, torch.optim.AdamW, {}),
}
_MODES = {"for-loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
_DEFAULT_MODE = {"cpu": "for-loop", "cuda": "foreach"}  # what torch picks if given neither flag
_OURS = "torchgd"
_MAX_NORM = 1.0
_STEPS_A_TURN = 4
_TOLERANCE = 0.01  # of the distance moved; torch's float32 norm of a large gradient uses some


class Disagreement(Exception):
    """Two contenders ended with different weights."""


class _Contender:
    """An optimizer with its own copy of the weights."""

    def __init__(self, cls: Any, options: Any, start: list[Tensor], clip_first: bool) -> None:
        self.params = [torch.nn.Parameter(weight.clone()) for weight in start]
        self.optimizer = cls(self.params, **options)
        self._step = self._clip_and_step if clip_first else self.optimizer.step

    def _clip_and_step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.params, _MAX_NORM)
        self.optimizer.step()

    def take_steps(self, grads: list[Tensor], steps: int) -> Iterator[Sample]:
        for _ in range(steps):
            for param, grad in zip(self.params, grads, strict=True):
                param.grad = grad.clone()
            yield time_call(self._step, grads[0].device)
            self.optimizer.zero_grad()


@dataclass(frozen=True)
class Result:
    model: str
    rule: str
    clipping: bool
    timings: dict[str, Timing]  # ours, and each of torch's modes
    default: str
    fastest: str  # of torch's modes
    speedup: float  # over that one
    bandwidth: float  # of memory, in bytes a second
    bandwidth_share: float  # of that, counting the fewest bytes that our step must move
    disagreement: float  # the largest distance from our weights, over the distance moved


def _contenders(
    rule: str, clipping: bool, start: list[Tensor], grads: list[Tensor]
) -> dict[str, _Contender]:
    """Ours and every mode that torch has for this rule and device, each after two steps."""
    ours, theirs, options = RULES[rule]
    clip = {"max_grad_norm": _MAX_NORM} if clipping else {}
    entries = {_OURS: (ours, options | clip)}
    for mode, flags in _MODES.items():
        if flags.keys() <= inspect.signature(theirs).parameters.keys():
            default = mode == _DEFAULT_MODE[start[0].device.type]
            entries[mode] = (theirs, options if default else options | flags)

    contenders = {}
    for name, (cls, keywords) in entries.items():
        contender = _Contender(cls, keywords, start, clip_first=clipping and name != _OURS)
        try:
            list(contender.take_steps(grads, 2))
        except RuntimeError as error:
            if "`fused=True` requires" not in str(error):  # torch has none for this device
                raise
        else:
            contenders[name] = contender
    return contenders


@torch.no_grad()
def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    return float(torch.stack([a.dist(b) for a, b in zip(first, second, strict=True)]).norm())


def measure(
    model: str, rule: str, clipping: bool, device: torch.device, turns: int, probe: BandwidthProbe
) -> Result:
    """Time one case. The contenders take turns, so that a busy machine slows them all alike."""
    generator = torch.Generator(device).manual_seed(0)
    start, grads = (
        [torch.randn(shape, device=device, generator=generator) * scale for shape in MODELS[model]]
        for scale in (0.02, 1.0)
    )
    contenders = _contenders(rule, clipping, start, grads)
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    bandwidths = []  # a shared machine's changes by the minute
    for turn in range(turns):
        for name, contender in contenders.items():
            samples[name] += contender.take_steps(grads, _STEPS_A_TURN)
        if turn % max(turns // 5, 1) == 0:
            bandwidths.append(probe())
    bandwidth = statistics.median(bandwidths)

    ours = contenders.pop(_OURS)
    moved = _distance(ours.params, start)
    gaps = {
        name: _distance(ours.params, other.params) / moved for name, other in contenders.items()
    }
    for name, gap in gaps.items():
        if not gap < _TOLERANCE:
            raise Disagreement(f"{rule} on {model}: torch's {name} mode differs by {gap:.1%}")

    timings = {name: Timing.of(each) for name, each in samples.items()}
    fastest = min(contenders, key=lambda name: timings[name].median)
    slots = len(ours.optimizer.state[ours.params[0]].keys() - {"step"})
    passes = 2 * (1 + slots) + 1 + clipping  # weights and state both ways; the gradient in
    traffic = passes * sum(weight.nbytes for weight in start)
    seconds = timings[_OURS].median
    return Result(
        model,
        rule,
        clipping,
        timings,
        default=_DEFAULT_MODE[device.type],
        fastest=fastest,
        speedup=timings[fastest].median / seconds,
        bandwidth=bandwidth,
        bandwidth_share=traffic / seconds / bandwidth,
        disagreement=max(gaps.values()),
    )


_ROW = "{:9} {:9} {:5} {:>15} {:>15} {:>15} {:9} {:>8} {:>18}"
_HEADING = _ROW.format(
    "model", "rule", "clip", _OURS, "torch default", "torch fastest", "", "speed-up", "bandwidth"
)


def _format(result: Result) -> str:
    timings = (result.timings[name] for name in (_OURS, result.default, result.fastest))
    return _ROW.format(
        result.model,
        result.rule,
        "yes" if result.clipping else "no",
        *(f"{timing.median * 1e6:,.1f} ±{timing.spread:3.0%}" for timing in timings),
        result.fastest,
        f"{result.speedup:.2f}×",
        f"{result.bandwidth_share:.0%} of {result.bandwidth / 1e9:,.0f} GB/s",
    )


def run(
    device: torch.device, quick: bool, models: Sequence[str] | None, rules: Sequence[str] | None
) -> dict[str, Any]:
    """Print a table for one device, and return its figures."""
    models = models or [model for model in MODELS if not (quick and model == "gpt2")]
    probe = BandwidthProbe(device, 2**26 if device.type == "cpu" else 2**27)
    print(f"\n{device}: {describe(device)}")
    print(f"A float32 step's median µs ± interquartile range\n\n{_HEADING}")

    results = []
    cases = list(itertools.product(models, (False, True), rules or RULES))
    for model, clipping, rule in tqdm(cases, desc=str(device), leave=False, disable=None):
        turns = {"linear": 50, "lora": 15}.get(model, 5) // (4 if quick else 1)
        results.append(measure(model, rule, clipping, device, turns, probe))
        tqdm.write(_format(results[-1]))
    return {
        "device": str(device),
        "hardware": describe(device),
        "results": [asdict(result) for result in results],
    }
