"""The loss keeps its own copy of the logits, and turns that into their gradient when nobody else can hold it."""

import contextlib

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import leanops
from agreement import assert_identical, fresh_memory_as_nan
from op_table import each_dtype

pytestmark = pytest.mark.cpu_kernel

ODD = 1027
"""Wide enough that `linear` pads its rows."""


def sample(shape, device, dtype=torch.float32):
    target = torch.randint(shape[-1], shape[:-1], device=device)
    target.view(-1)[1::3] = -100
    return (3 * torch.randn(shape, device=device)).to(dtype).requires_grad_(), target


def stock_gradient(logits, target):
    wide = logits.detach().double().requires_grad_()
    loss = F.cross_entropy(wide.flatten(0, -2), target.flatten(), reduction="sum")
    return torch.autograd.grad(loss, wide)[0].to(logits.dtype)


@pytest.mark.parametrize("edit", [lambda x: x.mul_(-2), lambda x: x.data.mul_(-2)], ids=["in_place", "data"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)], ids=["", "watched"])
def test_the_logits_may_be_edited_before_backward(edit, mode, device):
    leaf, target = sample((4, 9, 50), device)
    logits = leaf.clone()
    with mode():
        loss = leanops.cross_entropy(logits, target, reduction="sum")
    edit(logits)
    torch.testing.assert_close(torch.autograd.grad(loss, leaf)[0], stock_gradient(leaf, target))


@each_dtype
@pytest.mark.parametrize("classes", [1, 7, 64, 1001, 4099, 20001])
@pytest.mark.parametrize("start", [0, 1, 3])
def test_the_copy_is_exact_at_any_alignment(classes, start, dtype, device):
    leaf, target = sample((3, 6, classes + start), device, dtype)
    logits, target, saved = leaf[:, 1:, start:], target[:, 1:].clamp(max=classes - 1), []
    with fresh_memory_as_nan(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        leanops.cross_entropy(logits, target)
    assert_identical(saved[0].detach(), logits.detach().masked_fill((target == -100)[..., None], 0))
    loss = leanops.cross_entropy(logits, target, reduction="sum")
    torch.testing.assert_close(torch.autograd.grad(loss, logits)[0], stock_gradient(logits, target))


def bytes_allocated_by(call, device):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profile:
        call()
    usage = "self_cpu_memory_usage" if device == "cpu" else "self_device_memory_usage"
    return sum(max(getattr(event, usage), 0) for event in profile.events())


@pytest.mark.parametrize("retained", [False, True])
def test_backward_needs_memory_only_if_the_graph_is_retained(retained, device):
    logits, target = sample((64, 1000), device)
    loss = leanops.cross_entropy(logits, target)
    taken = bytes_allocated_by(lambda: torch.autograd.grad(loss, logits, retain_graph=retained), device)
    assert (taken >= logits.nbytes) == retained


def test_a_retained_graph_gives_its_gradient_again(device):
    logits, target = sample((8, 50), device)
    loss = leanops.cross_entropy(logits, target, reduction="sum")
    gradients = [torch.autograd.grad(loss, logits, retain_graph=retained)[0] for retained in (True, True, False)]
    torch.testing.assert_close(gradients, [stock_gradient(logits, target)] * 3)
    assert len({gradient.data_ptr() for gradient in gradients}) == 3


def test_what_a_saved_tensor_hook_holds_is_not_overwritten(device):
    (logits, target), held = sample((8, 50), device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x.detach()) or held[-1], lambda x: x):
        loss = leanops.cross_entropy(logits, target, reduction="sum")
    before = [each.clone() for each in held]
    torch.testing.assert_close(torch.autograd.grad(loss, logits)[0], stock_gradient(logits, target))
    assert_identical(held, before)


def by_grad(loss, logits, head, residual):
    return torch.autograd.grad(loss, [logits, head])[0]


def by_inputs(loss, logits, head, residual):
    loss.backward(inputs=[logits])
    return logits.grad


def by_residual(loss, logits, head, residual):
    return torch.autograd.grad(loss, residual)[0]


def by_hook(register):
    def look(loss, logits, head, residual):
        seen = []
        register(loss, logits, seen.append)
        loss.backward()
        return seen[0]

    return look


WAYS_TO_LOOK = {
    "grad": by_grad,
    "inputs": by_inputs,
    "residual": by_residual,
    "tensor_hook": by_hook(lambda loss, logits, see: logits.register_hook(see)),
    "hook_on_the_loss": by_hook(lambda loss, logits, see: loss.grad_fn.register_hook(lambda ins, _: see(ins[0]))),
    "hook_on_the_head": by_hook(lambda loss, logits, see: logits.grad_fn.register_hook(lambda _, outs: see(outs[0]))),
    "prehook": by_hook(lambda loss, logits, see: logits.grad_fn.register_prehook(lambda outs: see(outs[0]))),
}


def odd_head(device):
    shapes = (2, 64, 16), (ODD, 16), (2, 64, ODD)
    x, head, residual = (torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in shapes)
    return x, head, residual, sample((128, ODD), device)[1]


@pytest.mark.parametrize("look", WAYS_TO_LOOK.values(), ids=WAYS_TO_LOOK)
def test_a_gradient_that_the_user_sees_has_no_row_padding(look, device):
    x, head, residual, target = odd_head(device)
    logits = leanops.linear(x, head, None, residual)
    gradient = look(leanops.cross_entropy(logits.view(-1, ODD), target, reduction="sum"), logits, head, residual)
    torch.testing.assert_close(gradient.view(-1), stock_gradient(logits, target).view(-1))


@pytest.mark.parametrize("retained", [False, True])
def test_an_odd_head_gets_its_gradient(retained, device):
    x, head, _, target = odd_head(device)
    logits = leanops.linear(x, head)
    with fresh_memory_as_nan():
        leanops.cross_entropy(logits.view(-1, ODD), target, reduction="sum").backward(retain_graph=retained)
    upstream = stock_gradient(logits, target).double()
    for actual, exact in (
        (x.grad, upstream @ head.double()),
        (head.grad, upstream.flatten(0, 1).T @ x.double().flatten(0, 1)),
    ):
        assert (actual - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("bad", [-1, 6])
def test_a_converted_loss_raises_torchs_error_for_a_bad_label(bad):
    class Classifier(torch.nn.Linear):
        def forward(self, x, target):
            return F.cross_entropy(super().forward(x), target)

    model, x = leanops.convert(Classifier(4, 6)), torch.randn(3, 4)
    for _ in range(2):
        model(x, torch.tensor([0, -100, 5]))
        with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
            model(x, torch.tensor([0, -100, bad]))
