"""The benchmark's verdicts, byte counts and files. Nothing here depends on a time that it measures."""

import signal
from dataclasses import replace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks.cases import CASES, JOBS, TWINS
from benchmarks.contenders import WARM_UP_CALLS, Arena, as_tuple, traced
from benchmarks.measure import measure
from benchmarks.results import Run
from benchmarks.tables import markdown
from benchmarks.targets import TOTAL, ahead_of, judge, within
from benchmarks.timing import KernelTimer
from benchmarks.workloads import ACTIVATIONS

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
    return {name: {"forward": time} for name, time in seconds.items()}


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
    ],
)
def test_a_target_is_met_missed_or_not_measured(targets, times, met):
    assert judge(targets[0], times).met is met


def test_a_total_target_adds_the_directions():
    times = {"ours": {"forward": 1, "backward": 5}, "eager": {"forward": 10, "backward": 2}}
    verdicts = [judge(target, times) for target in ahead_of("eager", directions=("backward", TOTAL))]
    assert [(verdict.ratio, verdict.met) for verdict in verdicts] == [(2.5, False), (0.5, True)]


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
        inputs = (*inputs, *saved)  # The frozen weight is no input of the job.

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
    job = tiny_job("attention/tiled/odd_length")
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
    job = tiny_job("attention/tiled/causal", "cuda")
    workload = job.build(job.setting)
    query, key, value = workload.inputs()
    first_row = torch.stack([workload.others[peer](query, key, value)[..., 0, :] for _ in range(25)]).median(0).values
    torch.testing.assert_close(first_row, value[..., 0, :] / 0.9, rtol=0.03, atol=0.01)


def test_a_peer_that_fails_is_reported_and_the_rest_are_timed():
    def build(setting):
        return replace(tiny_job("dropout").build(setting), stock=lambda x: x * 2, others={"broken": lambda x: 1 / 0})

    plan = replace(tiny_job("dropout").plan, targets=ahead_of("broken"), beside=["script"])
    result = measure(tiny_job("dropout", build=build, plan=plan), {"ours", "broken", "script"}, repeats=1)
    assert set(result.times) == {"ours", "script"}
    text = markdown(Run({}, [result]))
    assert "`broken` was unavailable in 1 rows: `ZeroDivisionError" in text
    assert "Targets: 1 met, 0 missed, 2 not measured." in text


def test_peak_memory_counts_what_is_held_at_once():
    def build(setting):
        def spike(*inputs):
            for _ in range(3):
                torch.empty(10**6, dtype=torch.uint8)
            return sum(inputs)

        return replace(tiny_job("attention/lengths").build(setting), ours=spike)

    result = measure(tiny_job("attention/lengths", build=build), {"ours"}, repeats=1)
    assert result.peak_bytes == {"ours": 10**6}
    assert "MISSED peak > " in markdown(Run({}, [result]))


@pytest.fixture
def run_command(monkeypatch, tmp_path):
    """Runs the command line in this process, without its process-wide settings."""
    monkeypatch.setattr(command, "steady_the_process", lambda: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    threads = torch.get_num_threads()
    yield lambda *arguments: command.main([*arguments, "--repeats", "1", "--out", str(tmp_path)])
    torch.set_num_threads(threads)


def test_a_run_writes_json_that_renders_as_its_tables(run_command, device, tmp_path):
    assert run_command("--device", device, "--only", "^dropout/small") == 0
    run = Run.load(tmp_path / "results.json")
    assert run.complete
    assert [list(result.times["eager"]) for result in run.results] == [["forward", "backward"], ["forward"]]
    assert [result.saved_bytes["ours"] for result in run.results] == [16, 0]
    assert markdown(run) == (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_run_keeps_what_it_measured(run_command, monkeypatch, tmp_path):
    def measure_one_row(jobs, contenders, repeats, workers):
        yield measure(jobs[0], contenders, repeats)
        raise KeyboardInterrupt

    monkeypatch.setattr(command, "measure_all", measure_one_row)
    with pytest.raises(KeyboardInterrupt):
        run_command("--device", "cpu", "--only", "small", "--no-plot")
    run = Run.load(tmp_path / "results.json")
    assert ([result.case for result in run.results], run.complete) == (["dropout/small"], False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "("], "not a regular expression"),
        (["--only", "gelato"], "no case passes"),
        (["--layers", "0"], "--layers must be at least 1"),
        (["--timeout", "nan"], "--timeout must be at least 1"),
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
