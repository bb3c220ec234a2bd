"""Fine-tunes a pretrained language model on Python's reference manual, with torch's AdamW and ours.

    pip install transformers
    python examples/finetune.py [--dtype bfloat16] [--steps 20]

The runs take turns on the same batches. The table gives each one's loss on held-out text, and how
much of a whole training step its clipping and its update take.
"""

import argparse
import copy
import statistics
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchgd

LR = 2e-5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Run:
    def __init__(self, model: torch.nn.Module, cls: type, **options: object) -> None:
        self.model = copy.deepcopy(model)
        self.optimizer = cls(self.model.parameters(), lr=LR, **options)
        self.clips_itself = "max_grad_norm" in options
        self.passes: list[float] = []
        self.updates: list[float] = []

    def step(self, tokens: torch.Tensor) -> None:
        start = now()
        self.optimizer.zero_grad()
        self.model(tokens, labels=tokens).loss.backward()
        middle = now()
        if not self.clips_itself:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.passes.append(middle - start)
        self.updates.append(now() - middle)


@torch.no_grad()
def loss_of(model: torch.nn.Module, batches: list[torch.Tensor]) -> float:
    return statistics.mean(model(tokens, labels=tokens).loss.item() for tokens in batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="sequences of 128 tokens")
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    model.to(DEVICE).eval()  # no dropout, so that the runs differ only in their optimizer
    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    rows = tokens.unfold(0, 128, 128)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(DEVICE)
    held_out, batches = rows[:8].split(2), rows[8:].split(args.batch)

    runs = {
        "torch": Run(model, torch.optim.AdamW),
        "torch fused": Run(model, torch.optim.AdamW, fused=True),
        "torchgd": Run(model, torchgd.AdamW, max_grad_norm=1.0),
    }
    start = loss_of(model, held_out)
    print(f"{args.model} in {args.dtype} on {DEVICE}: the loss starts at {start:.3f}")
    for step in range(args.steps):
        for run in runs.values():
            run.step(batches[step % len(batches)])

    print(f"{'':12} {'loss':>6} {'forward and backward':>21} {'optimizer':>10} {'share':>6}")
    for name, run in runs.items():
        passes, update = statistics.median(run.passes), statistics.median(run.updates)
        times = f"{passes * 1e3:18.0f} ms {update * 1e3:7.0f} ms {update / (passes + update):6.0%}"
        print(f"{name:12} {loss_of(run.model, held_out):6.3f} {times}")


if __name__ == "__main__":
    main()
