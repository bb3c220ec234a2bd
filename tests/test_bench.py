import json

import pytest
import torch

import torchgd
from torchgd.bench import solve, step
from torchgd.bench.cli import main
from torchgd.bench.shapes import MODELS

SMALL_RUN = ["bench", "step", "--quick", "--model", "linear"]


@pytest.mark.parametrize(
    ("model", "tensors", "weights"),
    [("lora", 384, 2_359_296), ("resnet50", 161, 25_557_032), ("gpt2", 148, 124_439_808)],
)
def test_shapes_add_up_to_the_published_sizes(model, tensors, weights):
    sizes = [torch.Size(shape).numel() for shape in MODELS[model]]
    assert (len(sizes), sum(sizes)) == (tensors, weights)


def test_every_rule_is_timed_beside_torch(tmp_path, capsys):
    file = tmp_path / "figures.json"
    assert main([*SMALL_RUN, "--json", str(file)]) == 0
    devices = json.loads(file.read_text())["step"]
    assert len(devices) == 1 + torch.cuda.is_available()
    for device in devices:
        results = device["results"]
        assert len({(result["rule"], result["clipping"]) for result in results}) == 14
        for result in results:
            medians = {name: timing["median"] for name, timing in result["timings"].items()}
            ours = medians.pop("torchgd")
            assert medians.keys() >= {"for-loop", "foreach"}
            assert "fused" in medians or result["rule"] in ("rmsprop", "adagrad")
            assert result["speedup"] == min(medians.values()) / ours
    assert "speed-up" in capsys.readouterr().out


def test_solve_reports_time_and_error(tmp_path, monkeypatch):
    monkeypatch.setattr(solve, "SHAPES", dict.fromkeys(solve.SHAPES, ((20_000, 8),)))
    file = tmp_path / "figures.json"
    assert main(["bench", "solve", "--quick", "--json", str(file)]) == 0
    for device in json.loads(file.read_text())["solve"]:
        single, double = (result["solvers"] for result in device["results"])
        assert single["torchgd"]["error"] < min(1e-7, single["gels"]["error"])
        assert double["torchgd"]["error"] < 1e-14
        assert double["gels"]["seconds"] > 0


def test_contenders_that_disagree_stop_the_run(monkeypatch):
    monkeypatch.setitem(step.RULES, "adam", (torchgd.SGD, torch.optim.Adam, {}))
    with pytest.raises(SystemExit, match="adam on linear: torch's for-loop mode differs"):
        main([*SMALL_RUN, "--rule", "Adam"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--device", "cuda:99"], "device 'cuda:99' is not available"),
        (["--device", "abacus"], "device 'abacus' is not available"),
        (["--json", "no/such/folder.json"], "cannot write"),
    ],
)
def test_bad_arguments_get_one_line(args, message):
    with pytest.raises(SystemExit, match=message) as exit:
        main(["bench", "step", *args])
    assert "\n" not in exit.value.code
