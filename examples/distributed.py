"""Fits one model to rows that are spread over several processes, none of which sees the others'.

    torchrun --nproc-per-node 2 examples/distributed.py [--device cuda]

Across machines, give torchrun its `--nnodes` and `--rdzv-endpoint` as for any other job.
"""

import argparse
import os

import torch
import torch.distributed as dist

import torchgd

WEIGHTS = torch.tensor([3.0, -2.0, 0.5, 0.0, 0.0, 0.0])


def load_shard(rank):
    """Stands for reading this rank's files. Shards may differ in size and in kind."""
    generator = torch.Generator().manual_seed(rank)
    X = torch.randn(20_000 * (rank + 1), len(WEIGHTS), generator=generator) + rank
    return X, X @ WEIGHTS + 7 + torch.randn(len(X), generator=generator)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    group = dist.group.WORLD

    X, X_test, y, y_test = torchgd.train_test_split(*load_shard(dist.get_rank()))
    plain = torchgd.LinearRegression().fit(X, y, group=group, device=device)
    lasso = torchgd.Lasso(l1="cv").fit(X, y, group=group, device=device)
    score = lasso.score(X_test, y_test, group=group)

    if dist.get_rank() == 0:  # every rank has the same models
        print(plain.summary(), end="\n\n")
        print(f"lasso: l1 = {lasso.report.l1:.2g}, test R² = {score:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
