"""The command line."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import torchgd
from torchgd.bench import solve, step
from torchgd.bench.shapes import MODELS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchgd", description=torchgd.__doc__)
    parser.add_argument("--version", action="version", version=torchgd.__version__)
    bench = parser.add_subparsers(dest="command", required=True).add_parser(
        "bench", help="time torchgd beside torch on this machine"
    )
    option = bench.add_argument
    option(
        "suite",
        nargs="?",
        choices=["step", "solve"],
        help="without one, a quick run of every suite",
    )
    option(
        "--device", action="append", help="cpu, cuda or cuda:N; default: cpu, and cuda if present"
    )
    option("--quick", action="store_true", help="fewer repeats and smaller sizes")
    option("--json", type=Path, metavar="FILE", help="also write every figure here")
    option(
        "--model", action="append", choices=list(MODELS), help="step: only this; may be repeated"
    )
    option("--rule", action="append", choices=list(step.RULES), type=str.lower, help="likewise")
    return parser


def _devices(names: list[str] | None) -> list[torch.device]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usual = ["cpu", "cuda"] if gpus else ["cpu"]
    for name in names or ():
        if name not in usual + gpus:
            sys.exit(f"torchgd: device {name!r} is not available; use {', '.join(usual + gpus)}")
    return [torch.device(name) for name in names or usual]


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    devices = _devices(args.device)
    if args.suite == "solve" and (args.model or args.rule):
        sys.exit("torchgd: --model and --rule belong to the step suite")
    if args.json:  # checked now, not after minutes of work
        target = args.json if args.json.exists() else args.json.parent
        if args.json.is_dir() or not os.access(target, os.W_OK):
            sys.exit(f"torchgd: cannot write {args.json}")

    print(f"torchgd {torchgd.__version__}, torch {torch.__version__}")
    quick = args.quick or args.suite is None
    suites: dict[str, Callable[[torch.device], object]] = {
        "step": lambda device: step.run(device, quick, args.model, args.rule),
        "solve": lambda device: solve.run(device, quick),
    }
    try:
        figures = {
            name: [run(device) for device in devices]
            for name, run in suites.items()
            if args.suite in (None, name)
        }
    except step.Disagreement as error:
        sys.exit(f"torchgd: {error}")
    except KeyboardInterrupt:
        return 130
    if args.json:
        report = {"torchgd": torchgd.__version__, "torch": torch.__version__, **figures}
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    return 0
