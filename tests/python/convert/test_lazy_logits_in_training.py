"""With `lazy_logits`, `Trainer`, FSDP2 and DDP give the stock model's loss curve, and never compute the logits."""

import copy
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import leanops
from dtensors import mesh_of
from ranks import on_ranks

# They are imported inside the tests, which spares the idle ranks seconds.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(find_spec, ["accelerate", "transformers"])), reason="needs both libraries"),
]

STEPS, BATCH, LENGTH, VOCABULARY = 4, 4, 12, 33


def stock_and_lazy():
    """A Llama whose head is tied, and its converted twin."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    options = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "tie_word_embeddings": True, "use_cache": False}
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **options))
    return stock, leanops.convert(copy.deepcopy(stock), lazy_logits=True)


def make_batches():
    tokens = torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH))
    labels = tokens.masked_fill(torch.arange(LENGTH) <= 2 * torch.arange(BATCH)[:, None], -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def is_unread(logits):
    return logits.deferred.value is None


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 0.03)], ids=["float32", "autocast"])
def test_trainer_with_accumulation_evaluation_and_metrics_has_stocks_curve(bf16, tolerance, tmp_path):
    import transformers

    rows = [{name: x[row] for name, x in batch.items()} for batch in make_batches() for row in range(BATCH)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01, "bf16": bf16}
    settings |= {"max_steps": STEPS, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    settings |= {"save_strategy": "no", "use_cpu": True, "report_to": [], "optim": "adamw_torch_fused"}

    def train(model):
        training_logits = []

        class Keeping(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
                training_logits.extend([outputs.logits] * model.training)
                return (loss, outputs) if return_outputs else loss

        trainer = Keeping(
            model,
            transformers.TrainingArguments(tmp_path, **settings),
            train_dataset=rows,
            eval_dataset=rows[:4],
            compute_metrics=lambda results: {"spread": float(results.predictions.std())},
        )
        trainer.train()
        names = "loss", "eval_loss", "eval_spread"
        return [log[name] for log in trainer.state.log_history for name in names if name in log], training_logits

    (expected, _), (actual, logits) = map(train, stock_and_lazy())
    assert len(expected) == 2 * STEPS
    assert actual == pytest.approx(expected, abs=tolerance)
    assert [is_unread(each) for each in logits] == [True] * 2 * STEPS


@pytest.mark.parametrize("form", ["fsdp", "fsdp_resharding_the_head", "ddp"])
@on_ranks
def test_two_processes_have_stocks_curve(form):
    if mesh_of(2).get_local_rank("tp") > 0:
        return  # Two of the four ranks are enough.
    mesh, (stock, model) = mesh_of(2)["dp"], stock_and_lazy()
    if form == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, device_mesh=mesh, find_unused_parameters=True)
    else:
        fully_shard(model.model.layers[0], mesh=mesh)
        fully_shard(model, mesh=mesh, reshard_after_forward=form != "fsdp")
    optimisers = [torch.optim.SGD(each.parameters(), 0.5) for each in (stock, model)]
    for batch in make_batches():
        part = {name: x.chunk(2)[mesh.get_local_rank()] for name, x in batch.items()}
        output = model(**part, num_items_in_batch=(batch["labels"] != -100).sum())
        (2 * output.loss).backward()  # The ranks' gradients are averaged.
        (expected := stock(**batch).loss).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        dist.all_reduce(total := output.loss.detach(), group=mesh.get_group())
        torch.testing.assert_close(total, expected.detach())
        assert is_unread(output.logits)
    for actual, parameter in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(actual if form == "ddp" else actual.full_tensor(), parameter, rtol=1e-4, atol=1e-4)
