"""Times `import torchgd` and an optimizer's first step, in new processes.

python bench/startup.py [cpu|cuda]
"""

import os
import subprocess
import sys
import tempfile

CHILD = """
import importlib, sys, time, torch
w = torch.ones(1000, device=sys.argv[1])
w.grad = torch.ones_like(w)
times = [time.perf_counter()]
library = importlib.import_module(sys.argv[2])
times.append(time.perf_counter())
ours = sys.argv[2] == "torchgd"
optimizer = library.Adam([w], fused=True, **{"max_grad_norm": 1.0} if ours else {})
times.append(time.perf_counter())
if not ours:
    torch.nn.utils.clip_grad_norm_([w], 1.0)
optimizer.step()
w.sum().item()
times.append(time.perf_counter())
print(*(f"{after - before:12.2f}" for before, after in zip(times, times[1:])))
"""
RUNS = {
    "empty caches": "torchgd",
    "second process": "torchgd",
    "third process": "torchgd",
    "torch's fused": "torch.optim",
}


def main() -> None:
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    print(f"Adam with clipping on {device}, in seconds")
    print(f"{'':16}{'import':>12} {'constructor':>12} {'first step':>12}")
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        for label, library in RUNS.items():
            print(f"{label:16}", end="", flush=True)
            subprocess.run([sys.executable, "-c", CHILD, device, library], env=env, check=True)


if __name__ == "__main__":
    main()
