"""`DataParallel` trains a converted model as it trains the stock one. Its replicas' threads may share one GPU."""

import copy

import pytest
import torch
from torch import nn

import leanops
from architectures import assert_close, build
from padded_batches import text_batch

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:Was asked to gather along dimension 0")]

BATCHES = [(9, 4, 6, 8), (9, 4, 6, 8), (9, 4, 6, 8), (5, 12, 7, 3), (6, 7, 3)]


def history(model):
    """Each step's loss, which reads the gathered logits too, and the last weights."""
    parallel = nn.DataParallel(model, device_ids=[0, torch.cuda.device_count() - 1])
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for lengths in BATCHES:
        inputs, real = text_batch(model, lengths, device="cuda")
        output = parallel(**inputs, labels=inputs["input_ids"].masked_fill(~real, -100))
        loss = output.loss.mean() + 0.1 * output.logits[real].square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return {"losses": torch.stack(losses), **model.state_dict()}


@pytest.mark.usefixtures("_skipping_at_any_size")
@pytest.mark.parametrize("has_flags", [False, True], ids=["default", "both_flags"])
@pytest.mark.parametrize(
    ("name", "head", "settings"), [("bert", "MaskedLM", {}), ("llama", "CausalLM", {"use_cache": False})]
)
def test_replicas_run_fused_and_train_as_stock_ones_do(name, head, settings, has_flags, plans):
    stock = build(name, head, **settings).cuda()
    model = leanops.convert(copy.deepcopy(stock), skip_padding=has_flags, lazy_logits=has_flags)
    assert_close(history(model), history(stock), 1e-3)
    assert len(plans) >= len(BATCHES) * model.config.num_hidden_layers
