"""The benchmark's harness, and its ops' byte counts. Nothing here depends on a time that it measures."""

import multiprocessing
import os
import signal
import subprocess
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks.harness import runner
from benchmarks.harness.memory import cpu_bytes, gpu_bytes, saved_bytes
from benchmarks.harness.process import start_method
from benchmarks.harness.results import Label, Result, Target, by_row, load
from benchmarks.harness.rows import Row
from benchmarks.harness.runner import DeadlinePassed, Limits, Runner
from benchmarks.harness.tables import markdown
from benchmarks.ops.arena import WARM_UP_CALLS, Arena, as_tuple, traced
from benchmarks.ops.cases import CASES, JOBS, TOTAL, TWINS, ahead_of, within
from benchmarks.ops.contender import OpContender, row
from benchmarks.ops.timing import KernelTimer
from benchmarks.ops.workloads import ACTIVATIONS

LABEL = Label("Any", "any", "cpu", "float32", "1x1", 1)
each_case = pytest.mark.parametrize("name", [case.name for case in CASES])
FUSED = {"residual", "layer_norm", "rms_norm", *ACTIVATIONS}


def tiny_job(name, device="cpu", **changes):
    job = next(job for job in JOBS if job.name == name)
    batch = (1,) * len(job.setting.batch)
    setting = replace(job.setting, device=device, rows=16, width=24, batch=batch, threads=torch.get_num_threads())
    return replace(job, setting=setting, **changes)


def as_linear_leaves(inputs):
    """With the bias already added to x."""
    x, bias, *rest = inputs
    return (x + bias).to(x.dtype).detach().requires_grad_(x.requires_grad), bias, *rest


def forward(**seconds):
    return [Result(LABEL, name, figures={"forward": time}) for name, time in seconds.items()]


def measured(job, name):
    """An op's result, from this process."""
    contender = OpContender(job, name)
    contender.warm_up()
    contender.turn()
    return contender.finish(Result(LABEL, name, row(job).targets))


@pytest.mark.parametrize(
    ("targets", "times", "met"),
    [
        (within("floor", 1.05), forward(ours=104, floor=100), True),
        (within("floor", 1.05), forward(ours=106, floor=100), False),
        (within("cudnn", 1.05), forward(ours=102, floor=100, cudnn=90), False),
        (ahead_of("eager"), forward(ours=150, floor=100, eager=151), True),
        (ahead_of("eager"), forward(ours=101, floor=100, eager=100), False),
        (ahead_of("eager"), forward(ours=100, floor=100, eager=100), False),
        (within("eager", 1), forward(ours=100, eager=100), True),
        (ahead_of("eager"), forward(ours=104, floor=100, eager=103), False),
        (ahead_of("eager"), forward(ours=100, floor=100), None),
        (ahead_of("eager"), forward(floor=100, eager=100), None),
        ([Target(["whole", "blocks"], "forward", 0.8)], forward(ours=10, whole=13, blocks=14), True),
        ([Target(["whole", "blocks"], "forward", 0.8)], forward(ours=10, whole=13, blocks=11), False),
        ([Target(["whole", "blocks"], "forward", 0.8)], forward(ours=10, whole=11), False),
        ([Target(["whole", "blocks"], "forward", 0.8)], forward(ours=10, whole=13), None),
        ([Target([], "forward", 8)], forward(ours=8, eager=1), True),
        ([Target([], "forward", 8)], forward(ours=9), False),
    ],
)
def test_a_target_is_met_missed_or_not_measured(targets, times, met):
    assert by_row(times)[0].met(targets[0]) is met


def test_a_total_adds_the_directions():
    figures = measured(tiny_job("dropout"), "ours").figures
    assert figures[TOTAL] == figures["forward"] + figures["backward"]


@each_case
def test_byte_counts_are_those_of_the_tensors_that_go_in_and_out(name):
    job = tiny_job(name)
    job = replace(job, plan=replace(job.plan, grad=True))
    workload = job.build(job.setting)
    arena = Arena(job, workload)
    inputs, upstream = arena.inputs[0], arena.upstream[0]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        outputs = as_tuple(workload.ours(*inputs))
    gradients = torch.autograd.grad(outputs, inputs, upstream)
    if name.startswith("rotary"):
        saved.clear()  # Only beside this job's single head are its tables large.
    if name.startswith("lora_linear"):
        inputs += tuple(each for each in saved if not each.requires_grad)  # The frozen weight is no input of the job.

    def large_bytes(*tensors):
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors if tensor.numel() >= 16 * 24}.values())

    tolerance = 1 / 24 if name.endswith("odd_width") else 0
    assert workload.forward_bytes == pytest.approx(large_bytes(*inputs, *outputs), rel=tolerance)
    assert workload.backward_bytes == pytest.approx(large_bytes(*upstream, *saved, *gradients), rel=tolerance)


@each_case
def test_ours_saves_no_more_than_its_limit(name):
    job = tiny_job(name)
    job = replace(job, plan=replace(job.plan, grad=True))
    workload = job.build(job.setting)
    assert Arena(job, workload).saved_bytes("ours") <= workload.saved_limit


@each_case
def test_ours_and_stock_compute_the_same_function(name):
    job = tiny_job(name)
    workload = job.build(job.setting)
    inputs = workload.inputs()

    def commonest_outputs(function, inputs):
        """Each mask keeps nine elements in ten, so the median over calls is the kept value. Norms mix elements."""
        if name.startswith(("attention", "lora_linear")):  # They mix many masked elements, so only a mean settles.
            return torch.stack([function(*inputs) for _ in range(1000)]).mean(0)
        return torch.stack([as_tuple(function(*inputs))[-1] for _ in range(25)]).median(0).values

    ours = commonest_outputs(workload.ours, inputs)
    stock = commonest_outputs(workload.stock, as_linear_leaves(inputs) if name.split("/")[0] in FUSED else inputs)
    torch.testing.assert_close(ours, stock, rtol=0.03, atol=0.05)


@pytest.mark.parametrize("name", ["residual/p0", "gelu/p0", "layer_norm/p0"])
def test_a_peer_pays_for_the_gradient_of_a_bias_but_not_for_adding_it(name):
    job = tiny_job(name)
    arena = Arena(job, job.build(replace(job.setting, dtype="float64")))
    workload, inputs, upstream = arena.workload, arena.inputs[0], arena.upstream[0]
    expected = torch.autograd.grad(workload.ours(*inputs), inputs, upstream)
    biased = as_linear_leaves(inputs)
    for function in (workload.stock, traced(workload.stock, biased)):
        for _ in range(WARM_UP_CALLS):
            torch.testing.assert_close(torch.autograd.grad(function(*biased), biased, upstream), expected)


def test_an_odd_length_is_held_to_the_next_multiple_of_64():
    job = tiny_job("attention/gpu/odd_length")
    for length, rounded in ((197, 256), (501, 512), (64, 64)):
        twin = TWINS["rounded_up"](replace(job, setting=replace(job.setting, rows=length)))
        assert twin.inputs()[0].size(-2) == rounded


def test_gpt2s_head_is_held_to_the_aligned_width_beside_it():
    (job,) = (job for job in JOBS if job.name == "linear/odd_width")
    aligned = TWINS["aligned"](replace(job, build=lambda setting: setting))
    assert (job.setting.width, aligned.width) == (50257, 50304)


@pytest.mark.cuda
@pytest.mark.parametrize("peer", ["flash", "cudnn_attention"])
def test_torchs_tiled_kernels_attend_causally(peer):
    job = tiny_job("attention/gpu/causal", "cuda")
    workload = job.build(job.setting)
    query, key, value = workload.inputs()
    first_row = torch.stack([workload.others[peer](query, key, value)[..., 0, :] for _ in range(25)]).median(0).values
    torch.testing.assert_close(first_row, value[..., 0, :] / 0.9, rtol=0.03, atol=0.01)


def test_peak_memory_counts_what_is_held_at_once():
    def build(setting):
        def spike(*inputs):
            for _ in range(3):
                torch.empty(10**6, dtype=torch.uint8)
            return sum(inputs)

        return replace(tiny_job("attention/lengths").build(setting), ours=spike)

    result = measured(tiny_job("attention/lengths", build=build), "ours")
    assert result.figures["peak bytes"] == 10**6
    assert "MISSED peak bytes over the limit" in markdown(by_row([result]))


def test_cpu_memory_tells_what_a_call_keeps_from_what_it_frees():
    kept = []
    assert cpu_bytes(lambda: kept.append(torch.empty(1000).clone())) == (8000, 4000)


@pytest.mark.cuda
def test_gpu_memory_counts_what_a_graph_uses_between_its_inputs_and_outputs():
    graph, before = torch.cuda.CUDAGraph(), gpu_bytes()[1]
    with torch.cuda.graph(graph):
        torch.ones(2**28, dtype=torch.uint8, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    graph.replay()
    assert min(gpu_bytes()) >= before + 2**28


def test_saved_bytes_count_shared_memory_once_and_parameters_never():
    linear, x = torch.nn.Linear(8, 8), torch.randn(5, 8, requires_grad=True)
    assert saved_bytes(linear, lambda: (linear(x) + x[0].sin()).exp()) == 2 * x.nbytes


class Scripted:
    """A contender that behaves as its name says, and logs what it does."""

    def __init__(self, log, name):
        self.log, self.name = log, name
        if name == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "hangs":
            self.note(f"child {subprocess.Popen(['sleep', '600']).pid}")
            time.sleep(600)

    def note(self, event):
        with self.log.open("a") as log:
            print(event, self.name, os.getpid(), file=log)

    def park(self):
        """Returns only once another contender has come as far."""
        self.note("park")
        while self.name.startswith("compile") and len(events(self.log, "park")) < 2:
            time.sleep(0.01)
        self.note("parked")

    def warm_up(self):
        self.note("warm")

    def turn(self):
        if self.name == "raises":
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.note("turn")
        time.sleep(0.01)
        self.note("turned")

    def finish(self, result):
        return replace(result, figures={"wall": 1.0, "growth": 512 * (self.name == "leaks")})


def scripted_row(log, *names, case="any", **changes):
    slow = [name for name in names if name.startswith("compile") or name == "hangs"]
    return Row(replace(LABEL, case=case), partial(Scripted, log), names, compiled=slow, rounds=(2, 2), **changes)


def events(log, *kinds):
    return [words for words in map(str.split, log.read_text().splitlines()) if words[0] in kinds]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def run():
    """Runs rows, and checks afterwards that no process is left."""
    earlier_children = set(multiprocessing.active_children())

    def run(rows, results=None, **limits):
        results = [] if results is None else results
        Runner(start_method([], for_gpu=False), Limits(4, **limits), results.append).run(rows, at_once=2)
        return results

    yield run
    assert set(multiprocessing.active_children()) <= earlier_children


@pytest.mark.slow
def test_rows_compile_together_and_then_take_turns_one_at_a_time(run, log):
    run([scripted_row(log, "ours", "compile_a"), scripted_row(log, "eager", "compile_b")])
    order = [event for event, *_ in events(log, "park", "parked", "warm", "turn", "turned")]
    assert order == ["park"] * 2 + ["parked"] * 2 + (["warm"] * 2 + ["turn", "turned"] * 4) * 2
    assert [name for _, name, _ in events(log, "turn")] == ["ours", "compile_a"] * 2 + ["eager", "compile_b"] * 2
    assert len({pid for *_, pid in events(log, "turn")}) == 4


@pytest.mark.slow
def test_contenders_that_patch_nothing_hand_their_process_on(run, log):
    run([scripted_row(log, *names, patches=False) for names in (["ours", "eager"], ["floor", "script"])])
    turns = events(log, "turn")
    assert (len({name for _, name, _ in turns}), len({pid for *_, pid in turns})) == (4, 2)


@pytest.mark.slow
def test_contenders_that_do_not_fit_together_are_timed_one_after_another(run, log, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (70 * 2**30, 80 * 2**30))
    large = scripted_row(log, "a", "b", "c", gib=30)
    assert runner._fit_together(replace(large, label=replace(LABEL, device="cuda"))) == 2
    monkeypatch.setattr(runner, "_fit_together", lambda _: 2)
    run([large])
    assert "".join(name for _, name, _ in events(log, "turn")) == "ababcc"


@pytest.mark.slow
def test_a_peer_that_raises_dies_or_hangs_is_reported_and_the_rest_are_timed(run, log):
    names = "ours", "raises", "dies", "hangs", "liger", "eager"
    results = run([scripted_row(log, *names, unsupported={"liger": "no patch"})], compile_timeout=5)
    assert {result.contender: result.failure for result in results} == {
        "liger": "no patch",
        "hangs": "did not finish compiling within 5 s",
        "dies": "its process died with status -9",
        "raises": "OutOfMemoryError: CUDA out of memory",
        "ours": "",
        "eager": "",
    }
    text = markdown(by_row(results))
    assert all(part in text for part in ("timed out", "cannot run", "1.00x eager", "`dies` has no figures: `its"))
    for _, pid, *_ in events(log, "child"):
        arguments = Path(f"/proc/{pid}/cmdline")
        assert not arguments.exists() or not arguments.read_bytes()


@pytest.mark.slow
def test_the_deadline_ends_the_run_and_blames_no_contender(run, log):
    results = []
    with pytest.raises(DeadlinePassed):
        run([scripted_row(log, "ours", "hangs")], results, deadline=time.monotonic() + 1)
    assert results == []


@pytest.fixture
def run_command(monkeypatch, tmp_path):
    """Runs the command line in this process, without its signal handler."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *arguments: command.main([*arguments, "--repeats", "1", "--out", str(tmp_path)])


@pytest.mark.slow
def test_a_run_writes_results_that_render_as_its_tables(run_command, device, tmp_path, capsys):
    assert run_command("--device", device, "--only", "^dropout/small") == 0
    rows = by_row(load(tmp_path / "results.jsonl"))
    assert [list(row.figures("backward")) for row in rows] == [["ours", "eager"], []]
    assert [row.figures("saved bytes")["ours"] for row in rows] == [16, 0]
    printed = capsys.readouterr().out
    assert run_command("--report") == 0
    assert printed == capsys.readouterr().out == markdown(rows) + "\n"
    assert (tmp_path / "results.md").read_text(encoding="utf-8") == markdown(rows)


@pytest.mark.slow
def test_an_interrupted_run_keeps_what_it_measured_and_resumes(run_command, monkeypatch, tmp_path, log):
    rows = [scripted_row(log, "ours", "raises", case="first"), scripted_row(log, "ours", case="second")]
    monkeypatch.setattr(command, "select", lambda _: rows)
    path, append = tmp_path / "results.jsonl", Result.append_to

    def append_and_interrupt(result, path):
        append(result, path)
        if result.contender == "ours":
            raise KeyboardInterrupt

    def newly_measured(*arguments):
        before = len(load(path))
        assert run_command("--no-plot", *arguments) == 0
        return [(result.label.case, result.contender) for result in load(path)[before:]]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Result, "append_to", append_and_interrupt)
        run_command("--no-plot")
    assert newly_measured("--resume") == [("second", "ours")]
    assert all(case in (tmp_path / "results.md").read_text(encoding="utf-8") for case in ("first", "second"))
    assert newly_measured("--resume") == []
    assert newly_measured("--retry", "out of memory") == [("first", "raises")]
    assert len(newly_measured()) == 3


def test_a_result_from_another_machine_is_not_resumed(log):
    rows, elsewhere = [scripted_row(log, "ours")], replace(LABEL, machine="another")
    assert command.unmeasured(rows, [Result(LABEL, "ours")], None) == []
    assert command.unmeasured(rows, [Result(elsewhere, "ours")], None)[0].contenders == ["ours"]


@pytest.mark.slow
def test_a_row_fails_if_the_memory_of_any_contender_grows(run_command, monkeypatch, log, tmp_path, capsys):
    monkeypatch.setattr(command, "select", lambda _: [scripted_row(log, "ours", "leaks")])
    assert run_command() == 1
    assert "FAILED: the memory of `leaks` grows by 512 bytes a step" in capsys.readouterr().out
    assert (tmp_path / "models.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_that_holds_no_results_is_refused(run_command, tmp_path, capsys):
    (tmp_path / "results.jsonl").write_text("[1, 2]\n", encoding="utf-8")
    with pytest.raises(SystemExit):
        run_command("--resume")
    assert "line 1 of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "("], "not a regular expression"),
        (["--only", "gelato"], "no case passes"),
        (["--workers", "0"], "--workers: must be a whole number from 1"),
        (["--timeout", "nan"], "--timeout: must be a whole number from 1"),
        (["--report"], "there are no results"),
    ],
)
def test_a_bad_argument_is_refused(run_command, capsys, arguments, message):
    with pytest.raises(SystemExit):
        run_command(*arguments)
    assert message in capsys.readouterr().err


@pytest.mark.cuda
def test_the_kernel_timer_refuses_a_call_that_waits_for_the_gpu():
    with pytest.raises(RuntimeError, match="cannot stay ahead"):
        KernelTimer([torch.cuda.synchronize], moved_bytes=2**30).sample()
