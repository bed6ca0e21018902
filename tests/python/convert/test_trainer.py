"""A converted Llama with LoRA and dropout has one loss curve, however its batches are split and whoever trains it."""

import copy
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import leanops
from dtensors import mesh_of
from leanops.distributed import shard_batch
from ranks import on_ranks

# They are imported inside the tests, which spares the idle ranks seconds.
pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ["accelerate", "peft", "transformers"])), reason="needs accelerate, peft and transformers"
)

STEPS, BATCH, LENGTH, VOCABULARY, LEARNING_RATE = 3, 8, 12, 32, 0.5


def converted_llama(layers):
    import peft
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    options = {"vocab_size": VOCABULARY, "attention_dropout": 0.1, "initializer_range": 0.2, "use_cache": False}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **options, num_hidden_layers=layers))
    lora = peft.LoraConfig(r=4, lora_dropout=0.3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return leanops.convert(peft.get_peft_model(model, lora)).train()


def make_batches():
    """Each row ignores another number of labels, so a mean of the parts' means is not the whole's."""
    tokens = torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH))
    labels = tokens.masked_fill(torch.arange(LENGTH) <= torch.arange(BATCH)[:, None], -100)
    return list(zip(tokens, labels, strict=True))


def optimiser_of(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)


def curve_of_one_process(model, batches):
    """Whole batches, torch's own loss, and nothing fused, as under any mode."""
    optimiser, losses = optimiser_of(model), []
    for step, (tokens, labels) in enumerate(batches):
        torch.manual_seed(step)
        with torch.overrides.BaseTorchFunctionMode():
            loss = F.cross_entropy(model(input_ids=tokens).logits[:, :-1].mT, labels[:, 1:])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_trainer_with_gradient_accumulation_has_the_curve_of_whole_batches(tmp_path):
    import transformers

    model, batches, parts = converted_llama(layers=1), make_batches(), 2
    whole = copy.deepcopy(model)
    expected, counts = curve_of_one_process(whole, batches), []

    class InParts(transformers.Trainer):
        """Gives each part of a batch its part of the whole batch's masks."""

        def training_step(self, model, inputs, num_items_in_batch=None):
            step, part = divmod(len(counts), parts)
            counts.append(num_items_in_batch)
            shard_batch(model, part, parts)
            torch.manual_seed(step)
            return super().training_step(model, inputs, num_items_in_batch)

    class InOrder(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"input_ids": x, "labels": y} for batch in batches for x, y in zip(*batch, strict=True))

    settings = transformers.TrainingArguments(
        tmp_path,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH // parts,
        gradient_accumulation_steps=parts,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
    )
    trainer = InParts(model, settings, train_dataset=InOrder(), optimizers=(optimiser_of(model), None))
    trainer.train()

    assert counts == [(batches[0][1] != -100).sum()] * STEPS * parts
    assert [log["loss"] for log in trainer.state.log_history if "loss" in log] == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=1e-4, atol=1e-4)
    tokens, labels = (each[: BATCH // parts] for each in batches[0])
    report = leanops.explain(model, input_ids=tokens, labels=labels, num_items_in_batch=counts[0])
    assert_fused(report)


def assert_fused(report):
    for op in ("LoRA", "cross entropy"):
        assert any(op in line.what for line in report.fused), report


@pytest.mark.slow
@on_ranks
def test_fsdp_with_gradient_checkpointing_has_the_curve_of_one_process():
    if mesh_of(2).get_local_rank("tp") > 0:
        return  # Two of the four ranks are enough.
    mesh = mesh_of(2)["dp"]
    rank, count, model, batches = mesh.get_local_rank(), mesh.size(), converted_llama(layers=2), make_batches()
    whole = copy.deepcopy(model)
    expected = curve_of_one_process(whole, batches)

    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh)
    shard_batch(model, rank, count)
    optimiser, losses = optimiser_of(model), []
    for step, (tokens, labels) in enumerate(batches):
        part = {"input_ids": tokens.chunk(count)[rank], "labels": labels.chunk(count)[rank]}
        part["num_items_in_batch"] = (labels != -100).sum()
        torch.manual_seed(step)
        loss = model(**part).loss
        (loss * count).backward()  # FSDP takes the mean of the ranks' gradients.
        optimiser.step()
        optimiser.zero_grad()
        dist.all_reduce(total := loss.detach(), group=mesh.get_group())
        losses.append(total.item())

    assert losses == pytest.approx(expected, abs=1e-5)
    for actual, parameter in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(actual.full_tensor(), parameter, rtol=1e-4, atol=1e-4)
    assert_fused(leanops.explain(model, **part))
