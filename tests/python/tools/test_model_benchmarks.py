"""The benchmark of whole steps. Nothing here depends on how fast a step is."""

import copy
import gc
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks import model_measure, model_schedule
from benchmarks.model_measure import Options, Runner, autograd_nodes, build_no_mask, saved_bytes, unseen_lengths
from benchmarks.model_results import COMPILE, StepResult, StepTarget
from benchmarks.model_schedule import Schedule, measure_steps
from benchmarks.model_workers import Worker, quick_start
from benchmarks.models import CPU_STEPS, FEW_NODES, MAIN_STEPS, STEP_JOBS
from benchmarks.networks import blocks, padding_mask
from benchmarks.report import report
from benchmarks.results import Run
from benchmarks.tables import markdown

pytest.importorskip("transformers")
pytest.importorskip("peft")

JOBS = {job.name: job for job in STEP_JOBS}
OPTIONS = Options({"eager", "compile"}, torch.get_num_threads(), workers=4, repeats=1, backend="eager")
TINY = {
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "intermediate_size", "d_ff"], 16),
    **dict.fromkeys(["num_attention_heads", "n_head", "num_heads"], 2),
    "num_key_value_heads": 1,
}


def tiny(name, device="cpu"):
    job = JOBS[name]
    sizes = {setting: size for setting, size in TINY.items() if setting in job.network.config}
    sizes |= {"image_size": 16} if name == "model/vit" else {"vocab_size": 64, "pad_token_id": 1}
    return replace(job, network=job.network.with_layers(1).changed(**sizes), device=device, batch=2, length=16)


@pytest.fixture
def runner(monkeypatch):
    """Makes a contender in this process."""
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(gc, "collect", lambda: None)
    return lambda job, name, wait_for_room=lambda alone: None: Runner(job, name, OPTIONS, wait_for_room)


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("resnet", 26),
        ("bert", 109),
        ("gpt2", 124),
        ("vit", 87),
        ("t5", 223),
        ("modernbert", 150),
        ("llama", 1236),
        ("qwen3", 596),
    ],
)
def test_a_model_has_its_published_size(name, millions):
    model = JOBS[f"model/{name}"].network.build("meta", torch.float32)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == millions


@pytest.mark.parametrize("name", [job.name for job in (*MAIN_STEPS, *CPU_STEPS[::2])])
def test_a_step_trains_the_model_even_after_a_rest(runner, name, device):
    contender = runner(tiny(name, device), "ours")
    contender.rest()
    contender.rest()
    matrices = [parameter for parameter in contender.model.parameters() if parameter.dim() > 1]
    assert not any(matrix.untyped_storage().nbytes() for matrix in matrices)
    contender.turn()
    before = [matrix.detach().clone() for matrix in matrices]
    contender.optimizer.param_groups[0]["lr"] = 0.01  # Large enough to move bfloat16 weights.
    _, peak = contender.turn()
    assert [not torch.equal(*pair) for pair in zip(before, matrices, strict=True)] == [
        m.requires_grad for m in matrices
    ]
    assert all(matrix.isfinite().all() for matrix in matrices)
    assert peak > sum(matrix.nbytes * (4 if matrix.requires_grad else 1) for matrix in matrices)
    fresh = contender.job.network.build("meta", getattr(torch, contender.job.weights_dtype))
    assert contender.model.config.to_dict() == fresh.config.to_dict(), "a compiled model would be compiled twice"
    assert len(blocks(contender.model)) == (2 if name == "model/t5" else 1)


def test_each_variant_differs_as_its_name_says(runner):
    def kinds(job, name):
        return {type(module).__name__ for module in runner(tiny(job), name).model.modules()}

    assert kinds("model/gpt2", "eager") - kinds("model/gpt2", "eager_tanh") == {"NewGELUActivation"}
    assert kinds("model/llama/lora", "ours") - kinds("model/llama/lora", "ours_p0") == {"Dropout"}
    assert runner(tiny("model/gpt2"), "portable").model.transformer.drop.portable
    assert not runner(tiny("model/gpt2/small_eval"), "ours").optimizer.state


def test_padding_leaves_from_half_to_all():
    lengths = padding_mask(1000, 16).sum(1)
    assert (lengths[0], set(lengths.tolist())) == (16, set(range(8, 17)))


def test_no_length_comes_twice(runner, monkeypatch):
    seen = []
    monkeypatch.setattr(model_measure, "MOST_STEPS_A_TURN", 2)
    monkeypatch.setattr(Runner, "step", lambda _, batch: seen.append(batch["input_ids"].clone().size(1)))
    for name, all_new in (("ours", True), ("known_lengths", False)):
        seen.clear()
        contender = runner(tiny("model/bert/new_lengths"), name)
        contender.rest()
        contender.turn()
        contender.turn()
        assert len(seen) > 5
        assert (len(set(seen)), sum(seen)) == (len(seen) if all_new else 1, 16 * len(seen))
    with pytest.raises(RuntimeError, match="every length around 16 has been seen"):
        list(unseen_lengths(16))


def test_a_first_step_that_runs_out_of_memory_is_taken_again_alone(runner, monkeypatch):
    waits, step = [], Runner.step

    def step_if_alone(self, batch):
        if waits != [False, True]:
            raise torch.OutOfMemoryError
        step(self, batch)

    monkeypatch.setattr(Runner, "step", step_if_alone)
    assert runner(tiny("model/bert"), "eager", waits.append).optimizer.state


@pytest.mark.parametrize(("name", "is_causal"), [("model/vit", False), ("model/gpt2", True), ("model/llama", True)])
def test_a_traced_model_without_padding_gets_no_mask(name, is_causal, monkeypatch):
    job = tiny(name)
    stock = job.network.build("cpu", torch.float32).eval()
    model, batch = copy.deepcopy(stock), job.network.batch(stock.config, 2, 16, padded=False)
    expected = stock(**batch).logits
    build_no_mask(model)
    calls, attend = [], F.scaled_dot_product_attention
    monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *_: True)
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *qkv, **rest: calls.append(rest) or attend(*qkv, **rest)
    )
    assert torch.equal(model(**batch).logits, expected)
    assert [(call["attn_mask"], call["is_causal"]) for call in calls] == [(None, is_causal)]


def test_autograd_nodes_count_a_shared_node_once_and_leaves_never():
    x = torch.randn(3, requires_grad=True)
    shared = x.sin()
    assert [autograd_nodes(y) for y in (x, shared, shared * shared + x)] == [0, 1, 3]


@pytest.mark.parametrize(("nodes", "met"), [({"ours": 8, "eager": 40}, True), ({"ours": 9}, False), ({}, None)])
def test_a_target_without_a_peer_is_a_plain_limit(nodes, met):
    result = StepResult("model/any", "cpu", "float32", "1x1", 1, {"nodes": nodes}, [FEW_NODES])
    assert result.outcomes() == [("at most 8 nodes", met)]


def test_torchs_layers_are_timed_and_their_nodes_counted(device):
    (result,) = measure_steps([tiny("model/layers/short", device)], OPTIONS)
    assert result.unavailable == {}
    assert list(result.figures["wall"]) == ["ours", "eager", *COMPILE]
    assert 0 < result.figures["nodes"]["ours"] < result.figures["nodes"]["eager"]
    assert "Autograd nodes in a layer" in markdown(Run({}, [], True, [result]))


def test_saved_bytes_count_shared_memory_once_and_parameters_never():
    linear, x = torch.nn.Linear(8, 8), torch.randn(5, 8, requires_grad=True)
    assert saved_bytes(linear, lambda: (linear(x) + x[0].sin()).exp()) == 2 * x.nbytes


@pytest.mark.parametrize(
    ("wall", "met"),
    [
        ({"ours": 10, "compile": 13, "compile_blocks": 14}, True),
        ({"ours": 10, "compile": 13, "compile_blocks": 11}, False),
        ({"ours": 10, "compile": 11}, False),
        ({"ours": 10, "compile": 13}, None),
        ({"compile": 13, "compile_blocks": 14}, None),
    ],
)
def test_a_target_is_met_only_against_every_form_of_its_peer(wall, met):
    result = StepResult("model/any", "cpu", "float32", "1x1", 1, {"wall": wall}, [StepTarget("wall", COMPILE, 1 / 1.2)])
    assert result.outcomes() == [("1.2x as fast as compile", met)]
    assert f"| {min(wall.keys() - {'ours'}, key=wall.get)} " in markdown(Run({}, [], True, [result])).splitlines()[-3]


def test_results_in_format_1_still_render(tmp_path):
    step = {
        "case": "model/bert",
        "device": "cuda",
        "dtype": "bfloat16",
        "shape": "32x512",
        "threads": 16,
        "seconds": {"ours": 0.0229, "eager": 0.0285},
        "wall_seconds": {"ours": 0.03, "eager": 0.032},
        "first_step_seconds": {"ours": 0.2, "eager": 0.1},
        "saved_bytes": {"ours": 4644 << 20, "eager": 4944 << 20},
        "speedup_targets": {"eager": 1.2, "compile": 1.0},
        "saving_target": 0.1,
        "unavailable": {},
        "profiles": {},
    }
    op = {
        "case": "dropout",
        "section": "Base ops",
        "device": "cuda",
        "dtype": "float32",
        "shape": "1x1",
        "threads": 1,
        "moved_bytes": {},
        "times": {"ours": {"forward": 1e-5}},
        "saved_bytes": {},
        "saved_limit": 16,
        "verdicts": [{"against": "floor", "direction": "forward", "limit": 1.05, "ratio": 1.0, "met": True}],
        "unavailable": {},
    }
    path = tmp_path / "results.json"
    path.write_text(
        json.dumps({"format": 1, "machine": {"GPU": "any"}, "results": [op], "complete": True, "steps": [step]})
    )
    report(Run.load(path), path)
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    for part in ("32.0 (1.07x)", "22.9", "4644", "MISSED saved within 0.9x eager", "2 met, 1 missed, 2 not measured"):
        assert part in text
    assert (tmp_path / "results_models.png").read_bytes().startswith(b"\x89PNG")


def test_contenders_are_timed_in_their_own_processes_and_reported(device, tmp_path):
    earlier_children = set(multiprocessing.active_children())
    (result,) = measure_steps([tiny("model/bert", device)], replace(OPTIONS, profiled=["ours"]))
    assert result.unavailable == {}
    for measure in ("wall", "peak", "first step"):
        assert list(result.figures[measure]) == ["ours", "eager", *COMPILE, "portable"]
        assert min(result.figures[measure].values()) > 0
    assert any("leanops" in kernel for kernel, _, _ in result.profiles["ours"])
    run, path = Run({"CPU": "any", "GPU": "any"}, [], True, [result]), tmp_path / "results.json"
    run.save(path)
    report(Run.load(path), path)
    assert (tmp_path / "results.md").read_text(encoding="utf-8") == markdown(run)
    assert (tmp_path / "results_models.png").read_bytes().startswith(b"\x89PNG")
    assert set(multiprocessing.active_children()) <= earlier_children


class Scripted:
    """Stands for a contender on a GPU. It logs what it does, beside the path that is its job's name."""

    def __init__(self, job, name, options, wait_for_room):
        self.log, self.name = Path(job.name), name
        if name == "liger":
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "liger_logits":
            raise ValueError("no such kernel")
        if name == "compile":
            self.note(f"child {subprocess.Popen(['sleep', '600']).pid}")
            while True:
                self.note("tick")
                time.sleep(0.002)
        wait_for_room(False)
        self.note("enter")
        time.sleep(0.05)
        self.note("leave")
        self.first_step = []

    def note(self, event):
        with self.log.with_name("log").open("a") as log:
            print(event, file=log)

    def turn(self):
        time.sleep(0.05)  # A signal takes a moment to arrive.
        self.note("turn")
        time.sleep(0.05)
        self.note("turned")
        return 1.0, 1

    def rest(self):
        self.note("rest")


def scripted_run(tmp_path, rows, timeout=180):
    """Steps of 30 GiB on a GPU of 50."""
    jobs = [
        replace(JOBS["model/bert"], name=str(tmp_path / str(index)), targets=[], beside=names, peak_gib=30)
        for index, names in enumerate(rows)
    ]
    options = replace(OPTIONS, peers={"eager", "compile", "liger"}, timeout=timeout)
    return Schedule(jobs, options, 50, Scripted).run(quick_start([tiny("model/bert")]))


def events(tmp_path, *kinds):
    log = tmp_path / "log"
    return [line for line in (log.read_text().splitlines() if log.exists() else []) if line.split()[0] in kinds]


def test_steps_that_do_not_fit_together_wait_and_rest(tmp_path):
    results = list(scripted_run(tmp_path, [["eager"], ["eager"]]))
    assert [result.figures["wall"] for result in results] == [{"ours": 1, "eager": 1}] * 2
    assert events(tmp_path, "enter", "leave") == ["enter", "leave"] * 4
    assert events(tmp_path, "turn", "rest") == ["turn", "rest"] * 4


def test_a_peer_that_raises_dies_or_hangs_is_unavailable(tmp_path, monkeypatch):
    def worker(job, name, options):
        """Only the one that hangs is held to the short timeout, since a busy machine starts the others slowly."""
        return Worker(job, name, options if name == "compile" else replace(options, timeout=180))

    monkeypatch.setattr(model_schedule, "Worker", worker)
    (result,) = scripted_run(tmp_path, [["liger", "liger_logits", "compile"]], timeout=5)
    assert list(result.figures["wall"]) == ["ours"]
    assert result.unavailable == {
        "compile": "no first step within 5 s",
        "liger": "its process died with status -9",
        "liger_logits": "ValueError: no such kernel",
    }


def test_other_jobs_stop_during_a_turn_and_end_with_the_run(tmp_path):
    earlier_children = set(multiprocessing.active_children())
    run = scripted_run(tmp_path, [["compile"], ["eager"], ["eager"], ["eager"]])
    assert len(list(itertools.islice(run, 3))) == 3
    run.close()
    order = events(tmp_path, "tick", "turn", "turned")
    assert {after for before, after in itertools.pairwise(order) if before == "turn"} == {"turned"}
    assert "tick" in order[order.index("turned") :]
    assert set(multiprocessing.active_children()) <= earlier_children
    (child,) = events(tmp_path, "child")
    command = Path(f"/proc/{child.split()[1]}/cmdline")
    assert not command.exists() or not command.read_bytes()
