"""What `convert` does to a model's loss."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import leanops
from architectures import VOCABULARY, assert_close, build
from language_models import fused_in, labelled, results

LOSSES = pytest.mark.parametrize(
    ("name", "head"), [("llama", "CausalLM"), ("t5", "Seq2SeqLM")], ids=["named", "inline"]
)


@pytest.mark.slow
@LOSSES
def test_the_loss_is_stocks_and_the_logits_keep_their_gradient(name, head, device):
    stock = build(name, head).to(device)
    model, inputs = leanops.convert(copy.deepcopy(stock)), labelled(stock, device)

    def with_a_penalty(output):
        return output.loss + 0.1 * output.logits.logsumexp(-1).square().mean()

    assert_close(results(model, inputs, with_a_penalty), results(stock, inputs, with_a_penalty))
    assert "cross entropy" in fused_in(model, inputs)


@pytest.mark.slow
@LOSSES
def test_no_float32_copy_of_the_logits_is_saved(name, head, device):
    model = leanops.convert(build(name, head).to(device))
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
        torch.autocast(device, torch.bfloat16),
    ):
        output = model(**labelled(model, device))
    assert output.loss.dtype == torch.float32
    like_logits = [x for x in saved if x.dim() > 1 and x.size(-1) == VOCABULARY]
    assert [x.dtype for x in like_logits] == [torch.bfloat16]
    assert like_logits[0].data_ptr() != output.logits.data_ptr()  # The caller may edit those.


def test_the_count_of_a_whole_batch_divides_the_sum():
    stock = build("llama", "CausalLM")
    model = leanops.convert(copy.deepcopy(stock))
    for count in (torch.tensor(7), 11, 13):
        inputs = labelled(stock) | {"num_items_in_batch": count}
        assert_close(results(model, inputs), results(stock, inputs))
        assert "cross entropy" in fused_in(model, inputs)


def test_a_loss_function_of_the_users_is_used_and_a_patch_of_torchs_is_seen(monkeypatch):
    model = leanops.convert(build("llama", "CausalLM"))
    inputs = labelled(model)
    unpatched = model(**inputs).loss
    with monkeypatch.context() as patch:
        original = F.cross_entropy
        patch.setattr(F, "cross_entropy", lambda *args, **kwargs: 2 * original(*args, **kwargs))
        torch.testing.assert_close(model(**inputs).loss, 2 * unpatched)
    model.loss_function = lambda logits, **_: logits.sum()
    output = model(**inputs)
    assert output.loss == output.logits.sum()


def test_an_inline_loss_keeps_its_dtype_and_its_class_weights():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = None

        def forward(self, logits, labels):
            return nn.CrossEntropyLoss(self.weights, label_smoothing=0.1)(logits, labels)

    stock, model = Classifier(), leanops.convert(Classifier())
    logits, labels = torch.randn(6, 5), torch.randint(5, (6,))
    assert model(logits.bfloat16(), labels).dtype == torch.bfloat16
    for stock.weights in (None, torch.rand(5)):
        model.weights = stock.weights
        torch.testing.assert_close(model(logits, labels), stock(logits, labels))
    with pytest.raises((IndexError, ValueError), match="5"):
        model(logits, labels.index_fill(0, torch.tensor(0), 5))


def capped_gemma(device="cpu", dtype=torch.float32):
    """A stock model whose cap is low enough to matter, and its converted twin."""
    stock = build("gemma2", "CausalLM", final_logit_softcapping=1.5, num_hidden_layers=1).to(device, dtype)
    return stock, leanops.convert(copy.deepcopy(stock))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 0.05)], ids=str)
def test_a_soft_cap_and_the_loss_save_one_tensor_between_them(dtype, tolerance, device):
    stock, model = capped_gemma(device, dtype)
    inputs, saved = labelled(stock, device), []
    assert_close(results(model, inputs), results(stock, inputs), tolerance)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        logits = model(**inputs).logits
    assert type(logits) is torch.Tensor
    (kept,) = {x.data_ptr() for x in saved if x.dim() > 1 and x.size(-1) == VOCABULARY}
    assert kept != logits.data_ptr()


@pytest.mark.slow
def test_capped_logits_get_the_gradient_of_the_loss_and_may_be_edited():
    def gradients(model):
        output = model(**labelled(model), num_items_in_batch=9)
        output.logits.register_hook(lambda grad: 2 * grad)
        (of_logits,) = torch.autograd.grad(output.loss, output.logits, retain_graph=True)
        (output.loss + output.logits.mul_(3).square().mean()).backward()
        return {"logits": of_logits, **{name: x.grad for name, x in model.named_parameters()}}

    stock, model = capped_gemma()
    assert_close(gradients(model), gradients(stock))


@pytest.mark.slow
def test_a_capped_loss_may_be_checkpointed_whole():
    stock, model = capped_gemma()
    inputs = labelled(stock) | {"use_cache": False}
    checkpoint(model, **inputs, use_reentrant=False).loss.backward()
    stock(**inputs).loss.backward()
    assert_close(*({name: x.grad for name, x in each.named_parameters()} for each in (model, stock)))


@pytest.mark.slow
def test_a_patched_loss_gets_capped_logits_as_an_ordinary_tensor(monkeypatch):
    _, model = capped_gemma()
    monkeypatch.setattr(
        "transformers.loss.loss_utils.fixed_cross_entropy",
        lambda source, *_, **__: source.sum() * (type(source) is torch.Tensor),
    )
    output = model(**labelled(model))
    torch.testing.assert_close(output.loss, output.logits.sum())
