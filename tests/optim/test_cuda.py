"""What only concerns CUDA. All but the first test need a GPU."""

from pathlib import Path

import pytest
import torch
from helpers import Pair, assert_close, full_rules, give_grads, run_python, weights

import torchgd
from torchgd.kernels import dispatch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile(architecture):
    pytest.importorskip("triton")
    script = Path(__file__).parent.parent / "compile_kernels.py"
    output = run_python(script, architecture, TRITON_INTERPRET=None)
    assert output.count("compiled update") == 14
    assert output.count("compiled cross_products") == 12


@needs_gpu
@full_rules
@pytest.mark.parametrize("tensors", [3, 2000])
def test_a_step_does_not_wait_for_the_gpu(name, options, tensors):
    params = weights(*[5] * tensors, device="cuda")
    give_grads(params)
    lr = torch.tensor(0.1, device="cuda")
    optimizer = getattr(torchgd, name)(
        params, lr, max_grad_norm=1.0, skip_nonfinite=True, **options
    )
    for _ in range(3):
        optimizer.step()
    busy = torch.cuda.Event()
    torch.cuda._sleep(1_000_000_000)
    busy.record()
    optimizer.step()
    assert not busy.query()
    torch.cuda.synchronize()


@needs_gpu
@pytest.mark.parametrize("tensors", [3, 2000])
def test_queued_steps_on_a_side_stream_keep_their_own_tables(tensors):
    params = [torch.zeros(5, device="cuda") for _ in range(tensors)]
    optimizer = torchgd.SGD(params)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
        for t in range(10):
            for param, grad in zip(
                params, torch.full((tensors, 5), float(t), device="cuda"), strict=True
            ):
                param.grad = grad
            optimizer.param_groups[0]["lr"] = t
            optimizer.step()
    stream.synchronize()
    assert torch.stack(params).unique().tolist() == [-sum(t * t for t in range(10))]


@needs_gpu
def test_launches_do_not_grow_with_the_tensors():
    params = weights(*[50] * 300, device="cuda")
    give_grads(params)
    optimizer = torchgd.Adam(
        [{"params": params[:100]}, {"params": params[100:], "weight_decay": 0.1}]
    )
    optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert [name for name in names if not name.startswith(("Memcpy", "Optimizer"))] == [
        "count",
        "update",
    ]


@needs_gpu
@full_rules
def test_clipping_across_devices(name, options):
    make = lambda: weights(5, device="cpu") + weights(6, device="cuda")  # noqa: E731
    Pair(name, make, max_grad_norm=0.5, **options).step(3)


@needs_gpu
def test_without_triton(monkeypatch):
    monkeypatch.setattr(dispatch, "has_triton", lambda: False)
    monkeypatch.setattr(dispatch, "kernels_for", dispatch.kernels_for.__wrapped__)
    assert dispatch.backend_for(torch.device("cuda")) is None
    Pair("Adam", lambda: weights(5, 6, device="cuda"), max_grad_norm=0.5).step(3)


@needs_gpu
def test_a_captured_step_replays():
    pair = Pair("Adam", lambda: weights(5, device="cuda"))
    pair.ours.param_groups[0]["capturable"] = True
    pair.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pair.ours.step()
    for _ in range(3):
        graph.replay()
        pair.theirs.step()
    assert_close(*pair.pairs()[0])
