"""The benchmark of whole steps. Nothing here depends on how fast a step is."""

import copy
import gc
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.harness.plot import plot
from benchmarks.harness.process import start_method
from benchmarks.harness.results import Result, by_row
from benchmarks.harness.runner import Limits, Runner
from benchmarks.harness.tables import markdown
from benchmarks.models import batches, jobs
from benchmarks.models.batches import IGNORED, bucket, bucketed, even_batch, padding_mask
from benchmarks.models.contender import StepContender, autograd_nodes, row, stock_steps
from benchmarks.models.hand_tuned import Unpadded, flattened
from benchmarks.models.loops import Loop
from benchmarks.models.networks import blocks
from benchmarks.models.peers import build_no_mask, install

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

JOBS = {job.name.removeprefix("model/"): job for job in jobs.JOBS}
RAGGED = ["glue", "embed", "reviews", "sft", "lora"]


@pytest.fixture
def contender(monkeypatch):
    """Makes a tiny contender in this process, without the process-wide settings."""
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(gc, "collect", lambda: None)
    return lambda job, name, device="cpu": StepContender(JOBS[job].tiny(device), name)


def measured(contender, turns=4):
    contender.warm_up()
    for _ in range(turns):
        contender.turn()
    return contender.finish(Result(row(contender.job).label, contender.name))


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
    model = JOBS[name].network.build("meta", torch.float32)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == millions


@pytest.mark.parametrize(
    ("name", "size", "statistics", "real_share"),
    [
        ("glue", 32, [(39, 19, 128)], 0.43),
        ("embed", 128, [(9, 3, 32), (77, 32, 256)], 0.38),
        ("reviews", 16, [(300, 225, 1024)], 0.36),
        ("sft", 8, [(500, 400, 2048)], 0.45),
        ("lora", 2, [(180, 136, 1024)], 0.75),
    ],
)
def test_seeded_lengths_have_their_jobs_statistics(name, size, statistics, real_share):
    steps = stock_steps(JOBS[name], transformers.BertConfig())
    torch.manual_seed(1)
    again = stock_steps(JOBS[name], transformers.BertConfig())
    torch.testing.assert_close(steps, again)
    for passes, (mean, sd, most) in zip(zip(*steps, strict=True), statistics, strict=True):
        masks = [batch["attention_mask"] for batch in passes]
        lengths = torch.stack([mask.sum(1) for mask in masks]).double()
        assert lengths.size(1) == size
        assert lengths.mean() == pytest.approx(mean, rel=0.03)
        assert 0.85 * sd < lengths.std() < 1.02 * sd  # The cut-off takes the longest texts.
        assert lengths.median() <= lengths.mean() < lengths.max() <= most
        assert all(mask.size(1) % 8 == 0 and mask.size(1) - mask.sum(1).max() < 8 for mask in masks)
    masks = [batch["attention_mask"] for step in steps for batch in step]
    assert len({mask.size(1) for mask in masks}) > 8
    assert sum(map(torch.sum, masks)) / sum(map(torch.numel, masks)) == pytest.approx(real_share, abs=0.03)


def test_a_language_model_learns_from_the_last_three_fifths_of_each_text():
    ((batch,), *_) = stock_steps(JOBS["sft"], transformers.BertConfig())
    for tokens, labels, length in zip(batch["input_ids"], batch["labels"], batch["attention_mask"].sum(1), strict=True):
        (labelled,) = (labels != IGNORED).nonzero(as_tuple=True)
        assert 0 <= labelled[0] - 0.4 * length <= 1
        assert torch.equal(labels[labelled], tokens[labelled[0] : length])


def test_a_masked_model_learns_from_fifteen_tokens_in_a_hundred():
    ((batch,),) = stock_steps(JOBS["bert/masked"], transformers.BertConfig())
    assert (batch["labels"] != IGNORED).float().mean() == pytest.approx(0.15, abs=0.01)


def test_buckets_are_few_and_waste_little():
    assert all(length <= bucket(length) < max(length + 8, 1.125 * length) for length in range(1, 20000))
    assert len({bucket(length) for length in range(1025, 2049)}) == 8


@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.parametrize("form", ["bucketed", "flattened", "flattened_in_buckets"])
def test_a_peers_batches_give_the_padded_loss_and_gradients(name, form, device, monkeypatch):
    job = JOBS[name].tiny(device)
    # The flash kernel takes no float32. Large weights make attention matter.
    job = replace(job, autocast=device == "cuda", network=job.network.changed(initializer_range=0.1))
    stock = job.network.build(device, torch.float32).eval()
    step, model = stock_steps(job, stock.config)[0], copy.deepcopy(stock)
    if form == "bucketed":
        monkeypatch.setattr(batches, "bucket", lambda length: length + 8)  # A short length is its own bucket.
        changed = [bucketed(batch) for batch in step]
    else:
        model = Unpadded(model, job.network.head, job.batch, job.length)
        changed = [flattened(batch, in_buckets=form != "flattened") for batch in step]

    def loss_and_gradient(model, step):
        loss = Loop(model, job, graphs=False).forward([{key: x.to(device) for key, x in b.items()} for b in step])
        gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
        return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])

    (loss, gradient), (expected_loss, expected) = loss_and_gradient(model, changed), loss_and_gradient(stock, step)
    tolerance = 0.05 if job.autocast else 1e-4
    assert loss == pytest.approx(expected_loss, rel=tolerance)
    assert (gradient - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", RAGGED)
def test_flattened_batches_in_buckets_differ_only_in_their_count_of_tokens(name):
    job = JOBS[name]
    flat = [flattened(step[-1], in_buckets=True) for step in stock_steps(job, transformers.BertConfig())]
    assert len({len(batch["offsets"]) for batch in flat}) == 1
    for batch in flat:
        lengths, tokens = batch["offsets"].diff(), batch["input_ids"].size(1)
        assert 0 < lengths.min() <= lengths.max() <= job.length
        assert lengths.sum() == tokens == bucket(tokens)


def test_every_gpu_row_has_every_one_line_peer_and_a_ragged_one_the_hand_tuned():
    for job in (job for job in jobs.JOBS if job.device == "cuda"):
        assert {"eager", "liger", "compile", "compile_blocks", "compile_graphs", "compile_blocks_graphs"} < {
            *job.contenders
        }
        assert ("hand_tuned" in job.contenders) == bool(job.lengths)


@pytest.mark.slow
@pytest.mark.parametrize("name", [job.name.removeprefix("model/") for job in (*jobs.FINE_TUNING, *jobs.MAIN)])
def test_steps_train_the_model_in_flat_memory(contender, name, device):
    eager = contender(name, "eager", device)
    model = eager.loop.model
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    before = [matrix.detach().clone() for matrix in matrices]
    eager.loop.optimizer.param_groups[0] |= {"lr": 0.01, "initial_lr": 0.01}  # Large enough to move bfloat16 weights.
    result = measured(eager)
    moved = [not torch.equal(*pair) for pair in zip(before, matrices, strict=True)]
    assert moved == [matrix.requires_grad for matrix in matrices]
    assert result.figures["peak"] > sum(matrix.nbytes * (4 if matrix.requires_grad else 1) for matrix in matrices)
    assert not result.grows
    fresh = eager.job.network.build("meta", getattr(torch, eager.job.weights_dtype))
    if name != "glue/trainer":  # It turns the config's cache off, before the first step.
        assert model.config.to_dict() == fresh.config.to_dict(), "a compiled model would be compiled twice"
    assert len(blocks(model)) == (4 if name == "t5" else 2)


def test_a_contender_that_keeps_a_tensor_from_each_step_grows(contender, device):
    leaky, kept = contender("glue", "eager", device), []
    leaky.loop.model.register_forward_hook(lambda *_: kept.append(torch.empty(1024, device=device)))
    assert measured(leaky).figures["growth"] == 4096


def test_a_contender_that_keeps_only_its_last_tensor_does_not_grow(contender, device):
    steady, kept = contender("glue", "eager", device), {}
    steady.loop.model.register_forward_hook(lambda *_: kept.update(last=torch.empty(1024, device=device)))
    assert not measured(steady).grows


def test_the_rounds_time_each_ragged_step_once_and_count_its_real_tokens(contender):
    eager, tokens = contender("embed", "eager"), []
    eager.warm_up()
    eager.loop.model.register_forward_pre_hook(
        lambda _, __, inputs: tokens.append(int(inputs["attention_mask"].sum())), with_kwargs=True
    )
    for _ in range(4):
        eager.turn()
    assert tokens == [batch["attention_mask"].sum() for step in eager.steps for batch in step]
    real_tokens, figures = sum(tokens), eager.finish(Result(None, "eager")).figures
    assert figures["tokens a second"] * figures["wall"] * figures["steps"] == pytest.approx(real_tokens)


def test_the_trainer_accumulates_and_clips(contender):
    loop, events = contender("glue/trainer", "eager").loop, []
    with torch.no_grad():
        loop.model.classifier.weight.mul_(100)  # So that the gradient needs clipping.
    loop.model.register_forward_hook(lambda *_: events.append("forward"))
    loop.optimizer.register_step_pre_hook(
        lambda *_: events.append(torch.nn.utils.get_total_norm([p.grad for p in loop.model.parameters()]).item())
    )
    loop.run(stock_steps(loop.job, loop.model.config)[:1])
    assert events == ["forward", "forward", pytest.approx(1, abs=1e-3)] * 2


@pytest.mark.slow
def test_each_variant_differs_as_its_name_says(contender):
    def kinds(job, name):
        return {type(module).__name__ for module in contender(job, name).loop.model.modules()}

    assert kinds("gpt2", "eager") - kinds("gpt2", "eager_tanh") == {"NewGELUActivation"}
    assert kinds("llama/lora", "ours") - kinds("llama/lora", "ours_p0") == {"Dropout"}
    assert contender("gpt2", "portable").loop.model.transformer.drop.portable
    for name in ("ours", "lazy_logits"):
        masked = contender("bert/masked", name)
        assert (type(masked.loop.model(**masked.steps[0][0]).logits) is torch.Tensor) == (name == "ours")
    assert not contender("minilm/embed_eval", "eager").loop.optimizer.state
    assert contender("lora", "eager").loop.model.is_gradient_checkpointing
    assert not contender("lora/saved", "eager").loop.model.is_gradient_checkpointing


def test_padding_leaves_from_half_to_all():
    lengths = padding_mask(1000, 16).sum(1)
    assert (lengths[0], set(lengths.tolist())) == (16, set(range(8, 17)))


@pytest.mark.parametrize(("name", "all_new"), [("ours", True), ("known_lengths", False)])
def test_no_timed_length_was_seen_before(contender, monkeypatch, name, all_new):
    seen = []
    monkeypatch.setattr(Loop, "run", lambda _, steps: seen.extend(x["input_ids"].size(1) for (x,) in steps) or 1.0)
    subject = contender("bert/new_lengths", name)
    subject.warm_up()
    warm, seen[:] = set(seen), []
    subject.turn()
    subject.turn()
    assert (len(set(seen) - warm), sum(seen)) == (len(seen) * all_new, 128 * len(seen))
    if all_new:
        with pytest.raises(RuntimeError, match="every length around 128 has been seen"):
            measured(subject, turns=200)


@pytest.mark.parametrize(("name", "is_causal"), [("vit", False), ("gpt2", True), ("llama", True)])
def test_a_traced_model_without_padding_gets_no_mask(name, is_causal, monkeypatch):
    job = JOBS[name].tiny("cpu")
    stock = job.network.build("cpu", torch.float32).eval()
    model, batch = copy.deepcopy(stock), even_batch(job.network.head, stock.config, 2, job.length, padded=False)
    expected = stock(**batch).logits
    build_no_mask(model)
    calls, attend = [], F.scaled_dot_product_attention
    monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *_: True)
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *qkv, **rest: calls.append(rest) or attend(*qkv, **rest)
    )
    assert torch.equal(model(**batch).logits, expected)
    assert [(call["attn_mask"], call["is_causal"]) for call in calls] == [(None, is_causal)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layers", "bert"])
def test_compiling_by_block_reaches_the_compiler(name, monkeypatch):
    monkeypatch.setattr("benchmarks.models.peers._configure_compiler", lambda *_: None)
    job, calls = JOBS[name].tiny("cpu"), []
    model = job.network.build("cpu", torch.float32)
    model = install(model, job, "compile_blocks", lambda graph, _: lambda *x: calls.append(graph) or graph(*x))
    model(**stock_steps(job, model.config)[0][0])
    assert len(calls) == len(blocks(model))


def test_autograd_nodes_count_a_shared_node_once_and_leaves_never():
    x = torch.randn(3, requires_grad=True)
    shared = x.sin()
    assert [autograd_nodes(y) for y in (x, shared, shared * shared + x)] == [0, 1, 3]


@pytest.mark.slow
def test_contenders_are_timed_in_their_own_processes_and_reported(device, tmp_path):
    rows, results = [row(JOBS[name].tiny(device), ["ours"], "eager") for name in ("glue", "layers/short")], []
    rows[1] = replace(rows[1], contenders=["ours", "eager"])
    context = start_method(JOBS["glue"].network.imports, for_gpu=device == "cuda")
    Runner(context, Limits(workers=2), results.append).run(rows)
    glue, layers = by_row(results)
    assert {result.contender: result.failure for result in results if result.failure} == {
        "liger": "Liger has no patch for this model"
    }
    assert glue.figures("tokens a second").keys() == {"ours", "skip_padding", "eager", *jobs.COMPILED}
    assert len({round(each.figures["tokens a second"] * each.figures["wall"], 6) for each in results[1:8]}) == 1
    assert any("leanops" in kernel for kernel, _, _ in glue.results["ours"].profile)
    assert 0 < layers.figures("nodes")["ours"] < layers.figures("nodes")["eager"]
    text = markdown([glue, layers])
    for part in (
        "Real tokens a second",
        "Autograd nodes",
        "Profile of model/glue",
        "`hand_tuned` needs",
    ):
        assert part in text
    plot([glue, layers], tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
