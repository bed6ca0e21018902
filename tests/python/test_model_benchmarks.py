"""The benchmark of whole steps. Nothing here depends on a time that it measures."""

from dataclasses import replace

import pytest
import torch

from benchmarks.model_measure import Options, measure_steps, saved_bytes
from benchmarks.model_results import StepResult
from benchmarks.models import STEP_JOBS
from benchmarks.report import report
from benchmarks.results import Run
from benchmarks.tables import markdown

JOBS = {job.name: job for job in STEP_JOBS}


def test_a_speedup_or_a_saving_is_met_missed_or_not_measured():
    result = StepResult(
        "model/any",
        "cpu",
        "float32",
        "1x1",
        threads=1,
        seconds={"ours": 0.02, "eager": 0.03},
        wall_seconds={},
        first_step_seconds={},
        saved_bytes={"ours": 70, "eager": 100},
        speedup_targets={"eager": 1.4, "compile": 1.1},
        saving_target=0.4,
        unavailable={},
        profiles={},
    )
    assert result.outcomes() == [("1.4x eager", True), ("1.1x compile", None), ("40% less saved", False)]
    text = markdown(Run({}, [], True, [result]))
    assert "30.00 (1.50x)" in text
    assert "Targets: 1 met, 1 missed, 1 not measured." in text


def test_saved_bytes_count_shared_memory_once_and_parameters_never():
    linear, x = torch.nn.Linear(8, 8), torch.randn(5, 8, requires_grad=True)
    assert saved_bytes(linear, lambda: (linear(x) + x[0].sin()).exp()) == 2 * x.nbytes


@pytest.mark.parametrize("name", ["model/bert", "model/gpt2/autocast"])
def test_a_step_is_timed_counted_profiled_and_reported(name, device, tmp_path):
    pytest.importorskip("transformers")
    job = replace(JOBS[name], device=device, layers=1, batch=2, length=8, vocabulary=64)
    options = Options({"ours", "eager"}, torch.get_num_threads(), repeats=1, profiled=["ours"])
    (result,) = measure_steps([job], options, workers=0)
    assert result.unavailable == {}
    assert list(result.seconds) == list(result.first_step_seconds) == ["ours", "eager"]
    assert list(result.wall_seconds) == (["ours", "eager"] if device == "cuda" else [])
    assert min(result.seconds.values()) > 0
    assert 0 < result.saved_bytes["ours"] < result.saved_bytes["eager"]
    assert any("leanops" in kernel for kernel, _, _ in result.profiles["ours"])
    run, path = Run({"CPU": "any", "GPU": "any"}, [], True, [result]), tmp_path / "results.json"
    run.save(path)
    report(Run.load(path), path)
    assert (tmp_path / "results.md").read_text(encoding="utf-8") == markdown(run)
    assert (tmp_path / "results_models.png").read_bytes().startswith(b"\x89PNG")
