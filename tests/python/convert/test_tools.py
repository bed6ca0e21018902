"""Converted models under the tools that people train with."""

import copy
import io

import pytest
import torch
import torch._inductor.config
from torch import nn

import leanops
from model_table import BATCH, MODELS, assert_same, each, ops_of, output_of, results_of, transformers
from subjects import QUICK_INDUCTOR

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor", "ignore:.*torch.jit.*deprecated")


@each("bert", "gpt2")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_the_same_masks(row, reentrant, device):
    _, converted = row.pair(0.1, device)
    arguments = row.arguments(device)
    expected = results_of(converted, arguments)
    converted.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(results_of(converted, arguments), expected)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("traced_in_training", [False, True])
def test_a_symbolic_trace_follows_train_and_eval(portable, traced_in_training):
    model, x = leanops.convert(nn.Sequential(nn.Dropout(0.25)), portable=portable), torch.randn(8, 32)
    traced = torch.fx.symbolic_trace(model.train(traced_in_training))
    assert torch.equal(traced.eval()(x), x)
    assert_same(results_of(traced.train(), {"input": x.requires_grad_()}), results_of(model.train(), {"input": x}))


@each("gpt2", "post_norm", "pre_norm")
def test_shards_of_a_batch_join_to_the_whole(row, device):
    _, converted = row.pair(0.1, device)
    arguments = row.arguments(device)
    outputs = []
    for index, count in ((0, 1), (0, 2), (1, 2)):
        leanops.distributed.shard_batch(converted, index, count, dim=row.batch_dim)
        shard = {
            name: x if name == "tgt_mask" else x.chunk(count, row.batch_dim if name in ("src", "tgt") else 0)[index]
            for name, x in arguments.items()
        }
        if device == "cuda":
            # Unless it is portable or sharded, attention on a GPU has torch's own mask.
            for module in converted.modules():
                module.portable = True
        torch.manual_seed(2)
        outputs.append(output_of(converted, shard))
    assert outputs[0].size(row.batch_dim) == BATCH
    assert_same(torch.cat(outputs[1:], row.batch_dim), outputs[0])


@each("bert", "gpt2", "vit", "t5", "pre_norm")
def test_compiles_to_one_graph_with_eagers_masks(row):
    _, converted = row.pair(0.1)
    arguments = row.arguments()
    # Without these the stock models break the graph: torch's decoder reads its mask, and T5's cache copies a config.
    arguments |= {"pre_norm": {"tgt_is_causal": True}, "t5": {"use_cache": False}}.get(row.name, {})
    # A reset would drop the blocks' graphs too.
    compiled = torch.compile(lambda **arguments: converted(**arguments), fullgraph=True, backend="aot_eager")
    actual, expected = results_of(converted, arguments, call=compiled), results_of(converted, arguments)
    torch.testing.assert_close({name: actual[name] for name in expected}, expected, rtol=1e-3, atol=1e-3)


@each("gpt2")
def test_inductor_gives_eagers_loss_and_gradients(row, device):
    _, converted = row.pair(0.1, device, torch.float32)
    arguments = row.arguments(device)
    del converted.transformer.h[1:]  # Inductor takes its time over each layer.
    converted.loss_type = "ForCausalLM"  # Without it the stock model logs a warning, which breaks the graph.
    arguments["labels"] = arguments["input_ids"]
    compiled = torch.compile(lambda **arguments: converted(**arguments), fullgraph=True)
    # torch's caches on disk do not notice a rebuilt library.
    with torch._functorch.config.patch(enable_autograd_cache=False), torch._inductor.config.patch(QUICK_INDUCTOR):
        actual = results_of(converted, arguments, call=compiled)
    torch.testing.assert_close(actual, results_of(converted, arguments), rtol=1e-4, atol=1e-4)


@each("post_norm", "pre_norm")
def test_torch_layers_script_save_and_load_with_the_fused_ops(row, device):
    _, converted = row.pair(0.1, device)
    arguments = row.arguments(device)
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(converted), file)
    script = torch.jit.load(io.BytesIO(file.getvalue()))
    ops = ops_of(script, arguments)
    assert ops.count("leanops::bias_dropout_add_norm") + ops.count("leanops::norm") == 7
    for training in (True, False):
        assert_same(*(results_of(model.train(training), arguments) for model in (script, converted)))
    with torch.no_grad():
        assert_same(output_of(script, arguments), output_of(converted, arguments))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_layer_takes_other_shapes():
    stock = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    trace = torch.jit.trace(leanops.convert(copy.deepcopy(stock)), torch.randn(3, 2, 8))
    x = torch.randn(5, 4, 8)
    assert_same(trace(x), stock(x))


def test_an_exported_model_holds_the_routed_ops():
    row = MODELS["bert"]
    _, converted = row.pair(0.1)
    program = torch.export.export(converted, (), row.arguments())
    assert "leanops.dropout" in str(program.graph)
    assert "leanops._" not in str(program.graph).replace("leanops._draw_key", "")
    assert_same(*(results_of(model, row.arguments())["output"] for model in (program.module(), converted)))


def test_a_script_calls_the_parts_that_are_not_plain():
    layer = leanops.convert(nn.TransformerEncoderLayer(8, 2, 8, 0.1).double())
    layer.linear1 = nn.Sequential(layer.linear1, nn.Tanh())
    layer.linear1.weight, layer.linear1.bias = layer.linear1[0].parameters()  # Torch's own code reads these.
    arguments = {"src": torch.randn(3, 2, 8).double()}
    assert_same(results_of(torch.jit.script(layer), arguments), results_of(layer, arguments))


@each("gpt2")
@pytest.mark.parametrize("order", ["adapt_first", "convert_first"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_adapters_train_and_merge_as_in_the_stock_model(row, order):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(4)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    stock = row.stock()
    model = copy.deepcopy(stock)
    converted = leanops.convert(adapted(model)) if order == "adapt_first" else adapted(leanops.convert(model))
    stock = adapted(stock)
    expected = results_of(stock, row.arguments())
    assert any("lora_A" in name for name in expected)
    assert_same(results_of(converted, row.arguments()), expected)
    assert "leanops::lora_linear" in ops_of(converted, row.arguments())
    assert_same(output_of(converted.merge_and_unload(), row.arguments()), expected["output"])


def test_trainer_trains_and_saves_as_it_does_the_stock_model(tmp_path):
    pytest.importorskip("accelerate")
    row = MODELS["gpt2"]
    stock, converted = row.pair(dtype=torch.float32)
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in row.arguments()["input_ids"]]
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=3, per_device_train_batch_size=2, optim="sgd", learning_rate=0.1, use_cpu=True, report_to=[]
    )
    before = copy.deepcopy(stock.state_dict())
    losses = [
        transformers.Trainer(model, settings, train_dataset=samples).train().training_loss
        for model in (stock, converted)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    saved = type(stock).from_pretrained(tmp_path / "checkpoint-3").state_dict()
    assert_same(saved, stock.state_dict())
    assert not any(torch.equal(saved[name], before[name]) for name in before)


def train_one_rank(rank, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, arguments = torch.load(folder / "job.pt", weights_only=False)
    leanops.distributed.shard_batch(model, rank, 2)
    parallel = nn.parallel.DistributedDataParallel(model)
    for step in range(2):
        torch.manual_seed(step)
        output_of(parallel, {name: x.chunk(2)[rank] for name, x in arguments.items()}).sin().mean().backward()
    torch.save([x.grad for x in model.parameters()], folder / f"gradients{rank}.pt")
    torch.distributed.destroy_process_group()


def test_ddp_ranks_that_unpickle_the_model_get_the_gradients_of_one_process(tmp_path):
    row = MODELS["gpt2"]
    _, converted = row.pair(0.1)
    torch.save((converted, row.arguments()), tmp_path / "job.pt")
    torch.multiprocessing.spawn(train_one_rank, (tmp_path,), nprocs=2)
    for step in range(2):
        torch.manual_seed(step)
        output_of(converted, row.arguments()).sin().mean().backward()
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(tmp_path / f"gradients{rank}.pt"), [x.grad for x in converted.parameters()]
        )
