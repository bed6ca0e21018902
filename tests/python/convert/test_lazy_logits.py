"""`convert(lazy_logits=True)`: which models and spellings reach the loss without logits, and what a reader gets."""

import copy
import gc
import io
import logging
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import leanops
from architectures import BATCH, assert_close, build, merely_routed
from language_models import labelled, results

WIDTH, CLASSES = 8, 37
STALE = "lazy_logits=True, logits are computed when they are first read, but "


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))

    @property
    def has_fused_loss(self):
        return any("linear_cross_entropy" in name for name in self.names)


def is_unread(logits):
    return hasattr(logits, "deferred") and logits.deferred.value is None


class Model(nn.Module):
    """It returns its logits, so the loss is the caller's."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).sin())


def pair(cls=Model, device="cpu", dtype=torch.float32):
    """A stock model, its lazy twin, and tokens."""
    stock = cls().to(device, dtype)
    return stock, leanops.convert(copy.deepcopy(stock), lazy_logits=True), torch.randint(CLASSES, (3, 6), device=device)


def flat_loss(logits, tokens, **options):
    return F.cross_entropy(logits.reshape(-1, CLASSES), tokens.flatten(), **options)


def trained(model, tokens, use):
    """The loss and every gradient."""
    model.zero_grad()
    loss = use(model(tokens), tokens)
    loss.backward(torch.linspace(0.5, 2, loss.numel(), device=loss.device).view(loss.shape).to(loss.dtype))
    return {"loss": loss.detach(), **{name: x.grad for name, x in model.named_parameters() if x.grad is not None}}


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, grad):
        return -grad


class ReversalInPlace(Reversal):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x


class ReversalWithGradMode(Reversal):
    @staticmethod
    def forward(context, x):
        with torch.enable_grad():
            return x * 1


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, grad):
        return 2 * grad * context.saved_tensors[0]


def hooked(logits, tokens):
    logits.register_hook(lambda grad: 3 * grad)
    return flat_loss(logits, tokens)


def hooked_at_the_node(logits, tokens):
    logits.grad_fn.register_prehook(lambda grads: (3 * grads[0],))
    return flat_loss(logits, tokens)


def checkpointed_loss(logits, tokens):
    return checkpoint(lambda z: flat_loss(z.tanh(), tokens), logits, use_reentrant=False)


def edited_after_a_copy(logits, tokens):
    doubled = logits * 2
    logits[:, 0].mul_(3)
    return flat_loss(doubled, tokens) + flat_loss(logits, tokens)


def through_a_new_leaf(logits, tokens):
    leaf = logits.detach().requires_grad_()
    (grad,) = torch.autograd.grad(flat_loss(leaf, tokens), leaf)
    return (logits * grad).sum()


def with_a_gradient_penalty(logits, tokens):
    (grad,) = torch.autograd.grad(flat_loss(logits.sin(), tokens), logits, create_graph=True)
    return grad.square().sum()


FUSED = {
    "flat": flat_loss,
    "shifted": lambda z, t: F.cross_entropy(z[:, :-1].contiguous().view(-1, CLASSES), t[:, 1:].reshape(-1)),
    "classes_second": lambda z, t: F.cross_entropy(z[:, :-1].mT, t[:, 1:], reduction="none"),
    "time_first": lambda z, t: flat_loss(z.transpose(0, 1)[2:].float(), t.T[2:], reduction="none"),
    "last_token": lambda z, t: F.cross_entropy(z[:, -1], t[:, 0], reduction="sum"),
    "one_row": lambda z, t: F.cross_entropy(z[1, 2], t[0, 0]),
    "module": lambda z, t: nn.CrossEntropyLoss(ignore_index=3, label_smoothing=0.1)(z.flatten(0, 1), t.flatten()),
    "scaled": lambda z, t: flat_loss(-0.5 * z / 3, t),
    "capped": lambda z, t: flat_loss(torch.tanh(z[:, 1:] / 2) * 2, t[:, 1:]),
    "ours": lambda z, t: leanops.cross_entropy(z[:, :-1], t[:, 1:], reduction="none"),
    "two_losses": lambda z, t: flat_loss(z, t) + flat_loss(z[:, 2:], t[:, :-2]),
}
READ = {
    "class_weights": lambda z, t: flat_loss(z, t, weight=torch.linspace(1, 2, CLASSES, device=z.device)),
    "probabilities": lambda z, t: F.cross_entropy(z.flatten(0, 1), F.one_hot(t.flatten(), CLASSES).float()),
    "some_classes": lambda z, t: F.cross_entropy(z[..., 1:].flatten(0, 1), t.flatten() % 9),
    "mixed_rows": lambda z, t: flat_loss(z.mT.contiguous(), t),
    "offset_rows": lambda z, t: F.cross_entropy(z.flatten()[5 : 5 + 2 * CLASSES].view(2, -1), t[0, :2]),
    "rounded": lambda z, t: flat_loss(z.bfloat16().float(), t),
    "two_tanhs": lambda z, t: flat_loss(z.tanh().tanh(), t),
    "negative_cap": lambda z, t: flat_loss(z.tanh() * -2, t),
    "log_softmax": lambda z, t: z.log_softmax(-1).gather(-1, t[..., None]),
    "chosen_rows": lambda z, t: F.cross_entropy(z[t > 9], t[t > 9]),
    "edited": lambda z, t: flat_loss(z.div_(2), t),
    "edited_after_a_copy": edited_after_a_copy,
    "reshaped_in_place": lambda z, t: z.unsqueeze_(0).transpose_(1, 2)[0].square().sum(-1),
    "hooked": hooked,
    "reversed_gradient": lambda z, t: flat_loss(Reversal.apply(z), t),
    "reversed_in_place": lambda z, t: flat_loss(ReversalInPlace.apply(z) * 2, t),
    "reversed_with_grad_mode": lambda z, t: flat_loss(ReversalWithGradMode.apply(z), t),
    "detached_in_place": lambda z, t: flat_loss(z.tanh().detach_().requires_grad_(), t),
    "hooked_at_the_node": hooked_at_the_node,
    "checkpointed_loss": checkpointed_loss,
    "checkpointed_loss_and_penalty": lambda z, t: checkpointed_loss(z, t) + z.square().mean(),
    "own_function": lambda z, t: Square.apply(z.tanh()).sum(),
    "new_leaf": through_a_new_leaf,
    "gradient_penalty": with_a_gradient_penalty,
    "joined": lambda z, t: torch.cat([z, z * 2]).square().mean(),
}


@pytest.mark.parametrize("name", FUSED | READ)
def test_each_use_gives_stocks_gradients_and_only_a_loss_spares_the_logits(name, device):
    stock, model, tokens = pair(device=device)
    use = (FUSED | READ)[name]
    assert_close(trained(model, tokens, use), trained(stock, tokens, use))
    logits = model(tokens)
    use(logits, tokens)
    assert is_unread(logits) == (name in FUSED)


@pytest.mark.parametrize("name", ["flat", "capped", "time_first", "log_softmax"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_16_bits_give_stocks_dtypes(name, autocast, device):
    stock, model, tokens = pair(device=device, dtype=torch.float32 if autocast else torch.bfloat16)
    with torch.autocast(device, torch.bfloat16, autocast):
        assert model(tokens).dtype == torch.bfloat16
        assert_close(*(trained(each, tokens, (FUSED | READ)[name]) for each in (model, stock)), tolerance=0.03)


def test_a_second_derivative_of_the_loss_is_stocks():
    def penalty(model):
        def use(logits, tokens):
            grads = torch.autograd.grad(flat_loss(logits, tokens), list(model.parameters()), create_graph=True)
            return sum(grad.square().sum() for grad in grads)

        return use

    stock, model, tokens = pair()
    assert_close(trained(model, tokens, penalty(model)), trained(stock, tokens, penalty(stock)))


@pytest.mark.parametrize("frozen", ["embedding.weight", "head.weight", "head.bias"])
def test_a_frozen_parameter_gets_no_gradient(frozen):
    stock, model, tokens = pair()
    for each in (stock, model):
        each.get_parameter(frozen).requires_grad_(False)
    for use in (flat_loss, READ["log_softmax"]):
        assert_close(trained(model, tokens, use), trained(stock, tokens, use))


def test_what_describes_the_logits_does_not_compute_them(device):
    stock, model, tokens = pair(device=device, dtype=torch.bfloat16)

    def described(z):
        return z.shape, z.size(-1), len(z), z.stride(), z.dtype, z.device, z.requires_grad, z.float().dtype, z.numel()

    assert described(logits := model(tokens)) == described(stock(tokens))
    assert isinstance(logits, torch.Tensor)
    assert is_unread(logits)


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = {
    "numpy": lambda z: torch.from_numpy(z.detach().cpu().numpy()),
    "forced_numpy": lambda z: torch.from_numpy(z.numpy(force=True)),
    "list": lambda z: torch.tensor(z.tolist()),
    "number": lambda z: torch.tensor(float(f"{z[0, 0, 0]:.8f}")),
    "list_of_scalars": torch.no_grad()(lambda z: torch.tensor([z[0, 0, 0], z[1, 2, 3]])),
    "set": torch.no_grad()(lambda z: torch.empty(0).set_(z) + 0),
    "data": lambda z: z.data,
    "new_data": lambda z: setattr(z, "data", z.data * 2) or z + 0,
    "shared_memory": lambda z: z.share_memory_() + 0,
    "file": saved_and_loaded,
    "no_grad": torch.no_grad()(lambda z: z.softmax(-1)),
    "inference_mode": torch.inference_mode()(lambda z: z[:, 1:].reshape(-1).exp()),
    "autocast": torch.autocast("cpu", torch.bfloat16)(lambda z: z + 1),
    "script": lambda z: torch.jit.CompilationUnit("def f(z):\n  return z.view(-1).exp()\n").f(z),
    "compiled": lambda z: torch.compile(lambda x: x.exp() + 1, backend="aot_eager")(z),
}


@pytest.mark.parametrize("name", READERS)
def test_every_way_to_read_them_gives_stocks_values(name):
    stock, model, tokens = pair()
    actual, expected = (READERS[name](each(tokens)) for each in (model, stock))
    assert (type(actual), actual.requires_grad) == (torch.Tensor, expected.requires_grad)
    torch.testing.assert_close(actual, expected)


def test_a_tensor_that_takes_their_memory_gets_an_error():
    _, model, tokens = pair()
    other = torch.zeros(3)
    other.data = model(tokens)
    with pytest.raises(RuntimeError, match=r"lazy_logits=True, logits have no memory"):
        other.sum()


def test_they_print_as_a_tensor():
    stock, model, tokens = pair()
    assert repr(model(tokens))[:40] == repr(stock(tokens))[:40]


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(model.parameters(), fused=True).step()


EVENTS = {
    "backward": (lambda model, loss: loss.backward(), "backward has begun"),
    "fused_step": (lambda model, loss: fused_step(model), "an optimiser has stepped"),
    "edit": (lambda model, loss: model.head.weight.detach().mul_(2), "the head's weight"),
    "bias_edit": (lambda model, loss: model.head.bias.detach().mul_(2), "the head's weight, bias"),
    "new_data": (lambda model, loss: setattr(model.head.weight, "data", model.head.weight * 2), "the head's weight"),
    "freed": (lambda model, loss: model.head.weight.untyped_storage().resize_(0), "the head's weight"),
}


@pytest.mark.parametrize("name", EVENTS)
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_a_first_read_is_never_stale_and_an_earlier_one_lasts(name, autocast, device):
    (stock, model, tokens), (event, message) = pair(device=device), EVENTS[name]
    with torch.autocast(device, torch.bfloat16, autocast):
        expected, late, early, kept, cloned = stock(tokens), *(model(tokens) for _ in range(4))
        loss = sum(flat_loss(each, tokens) for each in (late, early, kept, cloned))
    late, _, kept, cloned = late.float(), early.argmax(-1), kept.detach(), cloned.clone()
    event(model, loss)
    for read in (torch.sum, torch.Tensor.detach, repr, lambda z: flat_loss(z, tokens)):
        with pytest.raises(RuntimeError, match=STALE + message):
            read(late)
    assert late.shape == expected.shape
    torch.testing.assert_close([early, kept, cloned], [expected] * 3)


GRADIENT_REQUESTS = {
    "hook": lambda logits, loss: logits.register_hook(torch.neg),
    "retain": lambda logits, loss: logits.retain_grad(),
    "grad": lambda logits, loss: torch.autograd.grad(loss + logits.square().sum(), logits),
}


@pytest.mark.parametrize("ask", GRADIENT_REQUESTS.values(), ids=GRADIENT_REQUESTS)
def test_a_gradient_that_would_lack_the_losss_part_is_refused(ask):
    _, model, tokens = pair()
    loss = flat_loss(logits := model(tokens), tokens)
    with pytest.raises(RuntimeError, match="lazy_logits=True, a loss has been computed without these logits"):
        ask(logits, loss)


def test_logits_that_are_read_before_the_loss_get_its_gradient():
    stock, model, tokens = pair()

    def gradient(logits):
        logits.detach()
        return torch.autograd.grad(flat_loss(logits, tokens), logits)

    torch.testing.assert_close(gradient(model(tokens)), gradient(stock(tokens)))


def test_a_bad_target_gets_torchs_error():
    _, model, tokens = pair()
    with pytest.raises(IndexError, match="out of bounds"):
        flat_loss(model(tokens), tokens + CLASSES)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


CHANGES = {
    "hook": lambda head: head.register_forward_hook(lambda module, args, output: 2 * output),
    "pre_hook": lambda head: head.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "parametrisation": lambda head: nn.utils.parametrize.register_parametrization(head, "weight", Doubled()),
    "forward": lambda head: setattr(head, "forward", lambda x: 2 * F.linear(x, head.weight)),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("converts_first", [False, True])
def test_a_changed_head_stays_as_it_is(name, converts_first):
    stock, model, tokens = pair()
    model = model if converts_first else copy.deepcopy(stock)
    for each in (stock, model):
        CHANGES[name](each.head)
    leanops.convert(model, lazy_logits=True)
    assert type(model(tokens)) is torch.Tensor
    assert_close(trained(model, tokens, flat_loss), trained(stock, tokens, flat_loss))


def test_a_patch_of_the_loss_applies_once(monkeypatch):
    stock, model, tokens = pair()
    original = F.cross_entropy
    monkeypatch.setattr(F, "cross_entropy", lambda *args, **kwargs: 2 * original(*args, **kwargs))
    assert_close(trained(model, tokens, flat_loss), trained(stock, tokens, flat_loss))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, merely_routed])
def test_only_a_pass_that_autograd_alone_records_is_lazy(context):
    _, model, tokens = pair()
    with context():
        assert type(model(tokens)) is torch.Tensor


def test_transforms_and_compilers_get_real_logits():
    stock, model, tokens = pair()

    def gradients_of(model):
        loss = lambda values: flat_loss(torch.func.functional_call(model, values, tokens), tokens)  # noqa: E731
        return torch.func.grad(loss)(dict(model.named_parameters()))

    assert_close(gradients_of(model), gradients_of(stock))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert type(compiled(tokens)) is torch.Tensor
    torch.testing.assert_close(compiled(tokens), stock(tokens))


@pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])
@pytest.mark.parametrize("inside", ["head", "cap", "loss"])
def test_a_checkpoint_may_end_anywhere(reentrant, inside):
    def use_of(model):
        steps = {"head": model.head, "cap": lambda z: 2 * z.tanh(), "loss": lambda z: flat_loss(z, tokens)}
        count = list(steps).index(inside) + 1

        def run(x, calls):
            for call in calls:
                x = call(x)
            return x

        def use(*_):
            x = checkpoint(run, model.embedding(tokens), list(steps.values())[:count], use_reentrant=reentrant)
            return run(x, list(steps.values())[count:])

        return use

    stock, model, tokens = pair()
    assert_close(trained(model, tokens, use_of(model)), trained(stock, tokens, use_of(stock)))


def test_a_checkpoint_around_the_head_and_the_loss_spares_the_logits():
    _, model, tokens = pair()
    with Ops() as ops:
        checkpoint(lambda: flat_loss(model(tokens), tokens), use_reentrant=False).backward()
    assert ops.has_fused_loss


def test_a_step_leaves_nothing_for_the_collector():
    _, model, tokens = pair()
    model(tokens)
    gc.collect()
    gc.disable()
    try:
        for use in (FUSED["capped"], READ["two_tanhs"]):
            logits = model(tokens)
            family, loss = weakref.ref(logits.deferred.family), use(logits, tokens)
            loss.backward()
            del logits
            assert family() is None
    finally:
        gc.enable()


class Tied(Model):
    """It has no head of its own, and its loss is inside."""

    SPELLING = staticmethod(F.linear)

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))

    def forward(self, tokens):
        logits = self.SPELLING(self.head(self.embedding(tokens)), self.embedding.weight)
        return logits, flat_loss(logits, tokens)


class TiedByMatmul(Tied):
    SPELLING = staticmethod(lambda x, weight: x @ weight.T)


@pytest.mark.parametrize("cls", [Tied, TiedByMatmul])
def test_a_gemm_by_the_embedding_table_is_a_head(cls):
    stock, model, tokens = pair(cls)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_close(*(trained(x, tokens, lambda outputs, _: outputs[1]) for x in (each, stock)))
        logits, _ = each(tokens)
        assert is_unread(logits)
        torch.testing.assert_close(logits, stock(tokens)[0])


def test_the_flag_survives_copies_and_later_calls_until_restore():
    model, tokens = leanops.convert(Model()), torch.randint(CLASSES, (3, 6))
    assert type(model(tokens)) is torch.Tensor
    leanops.convert(leanops.convert(model, lazy_logits=True))
    for each in (model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_unread(each(tokens))
        assert is_unread(each.eval()(tokens))
    assert type(leanops.restore(model)(tokens)) is torch.Tensor
    assert type(leanops.convert(model)(tokens)) is torch.Tensor


def test_a_model_without_a_head_says_so(caplog):
    with caplog.at_level(logging.WARNING, "leanops"):
        leanops.convert(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)), lazy_logits=True)
    assert "lazy_logits has no effect, because it found no head" in caplog.text


ARCHITECTURES = {
    **dict.fromkeys(["llama", "gpt2", "gemma2", "cohere", "granite"], "CausalLM"),
    **dict.fromkeys(["bert", "roberta", "modernbert"], "MaskedLM"),
    "t5": "Seq2SeqLM",
    "whisper": "SpeechSeq2Seq",
}


def without_captures(model):
    """Capturing the layers of ten architectures would take a minute, and other tests do it."""
    for module in model.modules():
        if (state := vars(module).get("_leanops")) and not state.lazy_weights:
            state.capture = None
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_trains_as_stock_without_its_logits(name, device):
    settings = {"num_mel_bins": 4, "max_source_positions": 5} if name == "whisper" else {}
    stock = build(name, ARCHITECTURES[name], **settings).to(device)
    model, inputs = without_captures(leanops.convert(copy.deepcopy(stock), lazy_logits=True)), labelled(stock, device)
    if name == "whisper":
        inputs = {"input_features": torch.randn(BATCH, 4, 10, device=device), "labels": inputs["labels"]}

    def with_a_penalty(output):
        return output.loss + 0.1 * output.logits.logsumexp(-1).square().mean()

    assert_close(results(model, inputs, with_a_penalty), results(stock, inputs, with_a_penalty))
    with Ops() as ops:
        output = model(**inputs)
    assert ops.has_fused_loss
    assert is_unread(output.logits)


@pytest.mark.slow
def test_a_later_convert_takes_the_head_out_of_its_block():
    stock = build("bert", "MaskedLM")
    model, inputs = leanops.convert(copy.deepcopy(stock)), labelled(stock)
    assert type(model(**inputs).logits) is torch.Tensor
    leanops.convert(model, lazy_logits=True)
    assert is_unread(model(**inputs).logits)
    report = leanops.explain(model, **inputs)
    assert {"BertLayer", "BertPredictionHeadTransform"} <= {line.kind for line in report.fused}
    assert "linear_cross_entropy" in {line.what for line in report.fused}, report


@pytest.mark.slow
@pytest.mark.parametrize("converts_first", [False, True])
def test_an_adapted_head_trains_its_adapter(converts_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False))

    def converted(model):
        return without_captures(leanops.convert(model, lazy_logits=True))

    stock, model = adapted(build("llama", "CausalLM")), build("llama", "CausalLM")
    model = adapted(converted(model)) if converts_first else converted(adapted(model))
    inputs = labelled(stock)
    assert_close(results(model, inputs), results(stock, inputs))
