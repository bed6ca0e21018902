"""A pass that comes again on a GPU is replayed. Nothing but its speed may show that."""

import contextlib
import copy
import functools
import threading
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import architectures
import leanops
from model_table import transformers

pytestmark = pytest.mark.cuda

DEVICE, STEPS = "cuda", 5
PLAN, REPLAY, BACKWARD_REPLAY = "leanops::plan", "leanops::replay", "leanops::replay_backward"
WIDE = {"hidden_size": 128, "intermediate_size": 256}


def converted(name, dtype=torch.float32):
    if name in ("encoder", "decoder"):
        torch.manual_seed(0)
        return leanops.convert(Layers(name).to(DEVICE, dtype))
    family = name.removesuffix("_lora")
    sizes = {"n_embd": 128} if family == "gpt2" else {"d_model": 128, "d_kv": 64} if family == "t5" else WIDE
    heads = {"head_dim": 64} if family in ("llama", "qwen3") else {}
    model = architectures.build(family, p=0.1, **sizes, **heads).to(DEVICE, dtype)
    model.config.use_cache = False
    if name.endswith("lora"):
        peft = pytest.importorskip("peft")
        settings = {"r": 8, "lora_dropout": 0.1, "target_modules": "all-linear", "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    return leanops.convert(model)


class Layers(nn.Module):
    def __init__(self, kind):
        super().__init__()
        layer = nn.TransformerEncoderLayer if kind == "encoder" else nn.TransformerDecoderLayer
        self.embed = nn.Embedding(architectures.VOCABULARY, 128)
        self.layers = nn.ModuleList(layer(128, 2, 256, batch_first=True, norm_first=first) for first in (False, True))
        self.takes_memory = kind == "decoder"

    def forward(self, input_ids, attention_mask):
        x = memory = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x, memory) if self.takes_memory else layer(x, src_key_padding_mask=attention_mask == 0)
        return (x,)


def batch_for(model, step, length=16):
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(4, architectures.VOCABULARY, (3, length), generator=generator).to(DEVICE)
    mask = (torch.arange(length) < length - torch.tensor([[0], [1 + step % 3], [5]])).long().to(DEVICE)
    more = {"decoder_input_ids": tokens} if isinstance(model, transformers.T5Model) else {}
    return {"input_ids": tokens, "attention_mask": mask, **more}


def output_of(model, step, length=16):
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(**batch_for(model, step, length))[0]


def loss_of(output):
    return output.float().sin().sum()


def plain(model, step):
    loss_of(output := output_of(model, step)).backward()
    return output


def two_passes(model, step):
    first, second = output_of(model, step), output_of(model, step + STEPS)
    loss_of(first * second).backward()
    return first


def retained(model, step):
    loss_of(output := output_of(model, step)).backward(retain_graph=True)
    loss_of(2 * output).backward()
    return output


def some_gradients(model, step):
    chosen = [each for each in model.parameters() if each.requires_grad][step % 2 + 5 : -2 : 3]
    loss_of(output := output_of(model, step)).backward(inputs=chosen)
    return output


def ragged(model, step):
    loss_of(output := output_of(model, step, 16 + 8 * (step % 2))).backward()
    return output


def checkpointed(model, step, reentrant=False):
    stand_in = torch.ones((), device=DEVICE, requires_grad=True)
    output = checkpoint(lambda one: one * output_of(model, step), stand_in, use_reentrant=reentrant)
    loss_of(output).backward()
    return output


def offloaded(model, step):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return plain(model, step)


def on_a_side_stream(model, step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream) if step % 2 else contextlib.nullcontext():
        output = plain(model, step)
    torch.cuda.synchronize()
    return output


def evaluated_between(model, step):
    with torch.inference_mode() if step % 2 else torch.no_grad():
        evaluated = output_of(model.eval(), step)
    return plain(model.train(), step) + evaluated


def history(model, take_step):
    """Every output, all kept to the end, and the weights after each step. Gradients accumulate over two steps."""
    torch.manual_seed(1)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, seen = torch.optim.SGD(trained, 1e-3), []
    for step in range(STEPS):
        seen.append(take_step(model, step).detach())
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
        seen += [each.detach().clone() for each in trained]
    return seen


def counts_in(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        call()
    return Counter(event.name for event in profile.events())


def assert_as_without_replay(model, take_step, monkeypatch):
    twin = copy.deepcopy(model)
    replayed = history(model, take_step)
    assert counts_in(lambda: take_step(model, 0))[REPLAY] > 0
    monkeypatch.setenv("LEANOPS_REPLAY", "0")
    torch.testing.assert_close(replayed, history(twin, take_step), rtol=0, atol=0)
    assert counts_in(lambda: take_step(twin, 0))[REPLAY] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name", ["bert", "gpt2", "t5", "llama", "qwen3", "llama_lora", "qwen3_lora", "bert_lora", "encoder", "decoder"]
)
def test_training_gives_the_same_bits(name, dtype, monkeypatch):
    assert_as_without_replay(converted(name, dtype), plain, monkeypatch)


@pytest.mark.parametrize(
    "take_step",
    [
        *(two_passes, retained, some_gradients, ragged, checkpointed, offloaded, on_a_side_stream, evaluated_between),
        pytest.param(functools.partial(checkpointed, reentrant=True), id="reentrant"),
    ],
)
@pytest.mark.parametrize("name", ["bert", "llama_lora"])
def test_other_kinds_of_step_give_the_same_bits(name, take_step, monkeypatch):
    assert_as_without_replay(converted(name, torch.bfloat16), take_step, monkeypatch)


@pytest.mark.parametrize("name", ["bert", "llama", "llama_lora"])
def test_checkpointed_layers_give_the_gradients_of_plain_ones(name):
    model = converted(name, torch.bfloat16)
    twin = copy.deepcopy(model)
    twin.gradient_checkpointing_enable()
    model.enable_input_require_grads()  # Checkpointing does so, and the hook keeps the embeddings from being fused.
    torch.testing.assert_close(history(twin, plain), history(model, plain), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "qwen3", "llama_lora", "encoder"])
def test_both_passes_of_a_standard_layer_are_replayed(name):
    model = converted(name, torch.bfloat16 if "lora" in name or name in ("llama", "qwen3") else torch.float32)
    for step in range(3):
        plain(model, step)
    counts = counts_in(lambda: plain(model, 3))
    assert counts[REPLAY] == counts[PLAN] >= 2 and counts[BACKWARD_REPLAY] >= 2, counts


def test_a_length_that_never_comes_again_is_not_recorded():
    model = leanops.convert(nn.TransformerEncoderLayer(128, 2, 264).to(DEVICE, torch.bfloat16))
    inputs = [torch.randn(length, 2, 128, device=DEVICE, dtype=torch.bfloat16) for length in range(8, 20)]
    counts = counts_in(lambda: [model(x).sum().backward() for x in inputs])
    assert counts[PLAN] == len(inputs) and counts[REPLAY] == counts[BACKWARD_REPLAY] == 0


def test_it_holds_no_memory_and_has_no_higher_peak(monkeypatch):
    model = converted("bert")

    def memory_of_steps():
        torch.cuda.reset_peak_memory_stats()
        for step in range(STEPS):
            loss_of(output_of(model, step, 72)).backward()
            model.zero_grad()
        return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()

    monkeypatch.setenv("LEANOPS_REPLAY", "0")
    memory_of_steps()
    held, peak = memory_of_steps()
    monkeypatch.delenv("LEANOPS_REPLAY")
    replayed = memory_of_steps()
    assert replayed[0] <= held and replayed[1] <= peak


def test_an_edit_of_a_saved_weight_raises():
    model = converted("encoder", torch.bfloat16)
    for step in range(3):
        plain(model, step)
    output = output_of(model, 0)
    with torch.no_grad():
        model.layers[1].linear1.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss_of(output).backward()


def test_threads_share_recordings():
    models = [converted("encoder", torch.bfloat16).eval() for _ in range(4)]
    expected, actual = [history(copy.deepcopy(models[0]), plain)] * len(models), {}

    def train(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            actual[index] = history(models[index], plain)
            torch.cuda.synchronize()

    torch.cuda.synchronize()
    threads = [threading.Thread(target=train, args=(index,)) for index in range(len(models))]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    torch.testing.assert_close([actual[index] for index in range(len(models))], expected, rtol=0, atol=0)


def test_the_users_own_cuda_graph_draws_new_masks():
    layer = leanops.convert(nn.TransformerEncoderLayer(128, 2, 256, 0.3).to(DEVICE, torch.bfloat16))
    x, graph = torch.randn(16, 3, 128, device=DEVICE, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(3):
            layer(x)
        with torch.cuda.graph(graph):
            output = layer(x)
        for seed in 1, 2:
            x.normal_()
            torch.manual_seed(seed)
            graph.replay()
            torch.manual_seed(seed)
            assert torch.equal(output, layer(x))


def test_a_loader_may_pin_memory_meanwhile(monkeypatch):
    def take_step(model, step):
        rows = torch.utils.data.DataLoader(torch.zeros(8, 4096), pin_memory=True, num_workers=1)
        return [plain(model, step) for _ in rows][-1]

    assert_as_without_replay(converted("encoder"), take_step, monkeypatch)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_data_parallel_wrapper_changes_nothing(wrapper, tmp_path):
    from torch.distributed.fsdp import fully_shard

    model = converted("bert", torch.bfloat16)
    model.pooler = None
    expected = history(copy.deepcopy(model), plain)
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1, gradient_as_bucket_view=True)
        else:
            for part in *model.encoder.layer, model:
                fully_shard(part, reshard_after_forward=True)
        actual = [each.to_local() if hasattr(each, "to_local") else each for each in history(model, plain)]
        assert counts_in(lambda: plain(model, 0))[REPLAY] > 0
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
