"""Converted models under the tools that people train with."""

import copy

import pytest
import torch
import torch._inductor.config
from torch import nn

import leanops
from model_table import BATCH, MODELS, assert_same, each, output_of, results_of, transformers
from plans import names_of

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor", "ignore:.*torch.jit.*deprecated")


@each("bert", "gpt2")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_the_same_masks(row, reentrant, device):
    _, converted = row.pair(0.1, device)
    arguments = row.arguments(device)
    expected = results_of(converted, arguments)
    converted.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(results_of(converted, arguments), expected)


@each("gpt2", "post_norm", "pre_norm")
def test_shards_of_a_batch_join_to_the_whole(row, device):
    # Unless it is portable or sharded, float64 attention on a GPU has torch's own mask.
    _, converted = row.pair(0.1, device, portable=device == "cuda")
    arguments = row.arguments(device)
    outputs = []
    for index, count in ((0, 1), (0, 2), (1, 2)):
        leanops.distributed.shard_batch(converted, index, count, dim=row.batch_dim)
        shard = {
            name: x if name == "tgt_mask" else x.chunk(count, row.batch_dim if name in ("src", "tgt") else 0)[index]
            for name, x in arguments.items()
        }
        torch.manual_seed(2)
        outputs.append(output_of(converted, shard))
    assert outputs[0].size(row.batch_dim) == BATCH
    assert_same(torch.cat(outputs[1:], row.batch_dim), outputs[0])


@each("gpt2")
@pytest.mark.parametrize("order", ["adapt_first", "convert_first"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_adapters_train_and_merge_as_in_the_stock_model(row, order, plans):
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
    assert any("lora" in names for names in names_of(plans))
    assert_same(output_of(converted.merge_and_unload(), row.arguments()), expected["output"])


@pytest.mark.slow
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


@pytest.mark.slow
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
