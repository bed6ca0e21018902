"""A tensor that leaves a block keeps its place in autograd, its aliases and its strides, and may be edited."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import leanops
from formula_blocks import BATCH, HEADS, LENGTH, WIDTH, Formula
from model_table import transformers
from plans import calls_of, copies_in, joined_gemms_in


def each(**table):
    return pytest.mark.parametrize("function", table.values(), ids=table)


def assert_same(block, use, device, dtype=torch.float32):
    """Holds what `use` makes of the converted block and an input to what it makes of the stock one, for three steps."""
    stock = block.to(device, dtype)
    converted, tolerance = leanops.convert(copy.deepcopy(stock)), 1e-4 if dtype == torch.float32 else 0.05
    for _ in range(3):
        x, results = torch.randn(BATCH, LENGTH, WIDTH).to(device, dtype), []
        for model in (converted, stock):
            model.zero_grad()
            leaf = x.clone().requires_grad_()
            seen = use(model, leaf.clone()) or ()
            results.append([*seen, leaf.grad, *(parameter.grad for parameter in model.parameters())])
        floor = max((each.norm().item() for each in results[1] if isinstance(each, torch.Tensor)), default=0) / 50
        for ours, theirs in zip(*results, strict=True):
            if isinstance(theirs, torch.Tensor):
                assert (ours.double() - theirs.double()).norm() <= tolerance * (theirs.double().norm() + floor)
            else:
                assert ours == theirs
    return converted


def loss_of(*outputs):
    return sum((y.float() * torch.arange(y.numel(), device=y.device).sin().view(y.shape)).sum() for y in outputs)


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def rotated(m, x):
    first, second = x.chunk(2, -1)
    return x * m.cos + torch.cat([-second, first], -1) * m.sin


def attended(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def rms_norm(m, x):
    wide = x.float()
    return m.w * (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


def with_rotated_key(m, x):
    q, k, v = (heads(f(x)) for f in (m.a, m.b, m.c))
    q, k = rotated(m, q), rotated(m, k)
    return attended(q, k, v), k


def with_gate_half(m, x):
    gate, up = m.wide(x).chunk(2, -1)
    return F.silu(gate) * up, gate


def with_flattened_rows(m, x):
    rows = m.b(x).view(-1, WIDTH)
    return torch.addmm(m.w, rows, m.a.weight).view(x.shape), rows


def with_views(m, x):
    y = m.a(x) * m.b(x) + m.c(x)
    return y, y[:, 1:], y.mT


def under_enable_grad(m, x):
    with torch.enable_grad():
        return m.a(x), m.b(x).mT, m.c(x) * m.wide(x)[..., :WIDTH]


each_block = each(
    two_heads=lambda m, x: (m.a(x), m.b(x)),
    heads_with_epilogues=lambda m, x: (m.a(x).tanh(), m.b(x).sin()),
    one_used_twice=lambda m, x: ((y := m.a(x)).sin() * m.b(x), y),
    residual_stream=lambda m, x: ((total := x + m.a(x)) + m.b(m.norm(total)), total),
    sum_beside_its_norm=lambda m, x: (m.norm(total := x + x.roll(1, 0)), total * 2),
    residual_beside_a_norm=lambda m, x: (m.a(m.norm(x)), x + F.gelu(m.b(x * 2))),
    normed=lambda m, x: (m.b(y := m.norm(x + m.a(x))) + y, y),
    query_and_key=lambda m, x: (rotated(m, heads(m.a(x))), rotated(m, heads(m.b(x)))),
    rotated_key=with_rotated_key,
    attention=lambda m, x: (attended(*(heads(f(x)) for f in (m.a, m.b, m.c))),),
    gate_half=with_gate_half,
    flattened_rows=with_flattened_rows,
    views=with_views,
    rms_norm_of_a_transpose=lambda m, x: (F.rms_norm(x.transpose(0, 1), [WIDTH], m.w),),
    filled_in_place=lambda m, x: ((m.a(x).mT * 2).masked_fill_(m.later[0], 0),),
    sum_of_transposes=lambda m, x: (x.transpose(0, 1).sin() + m.a(x.transpose(0, 1)),),
)


def look_at(outputs):
    storages = [y.untyped_storage().data_ptr() for y in outputs]
    return [(y.stride(), y.requires_grad, storages.index(at)) for y, at in zip(outputs, storages, strict=True)]


def attempt(action):
    """Stock refuses some of these programs, and then nothing is asked of us."""
    try:
        action()
    except RuntimeError:
        return False
    return True


@each_block
def test_outputs_keep_their_gradients_strides_and_aliases(function, device):
    def use(model, x):
        outputs = model(x)
        for y in outputs:
            y.retain_grad()
        loss_of(outputs[0]).backward()
        return *outputs, *(y.grad for y in outputs), look_at(outputs)

    block = assert_same(Formula(function), use, device)
    assert leanops.explain(block, torch.randn(BATCH, LENGTH, WIDTH, device=device, requires_grad=True)).fused


def backward_from_each(model, x):
    for y in model(x):
        loss_of(y).backward()


def backward_from_last(model, x):
    loss_of(model(x)[-1]).backward()


def edit_output(model, x):
    outputs = model(x)
    outputs[0].mul_(2)
    loss_of(*outputs).backward()
    return outputs


@each_block
def test_a_caller_may_do_what_it_may_with_the_stock_block(function, device):
    for use in (backward_from_each, backward_from_last, edit_output):
        block, x = Formula(function).to(device), torch.randn(BATCH, LENGTH, WIDTH, device=device, requires_grad=True)
        if attempt(lambda: use(block, x.clone())):  # noqa: B023
            assert_same(block, use, device)


@pytest.mark.parametrize("frozen", ["a", "b", "a.bias", "a b c"])
@each(rope=lambda m, x: [rotated(m, heads(f(x))) for f in (m.a, m.b)], sum=lambda m, x: [m.norm(y := x + m.a(x)), -y])
def test_only_stocks_outputs_require_a_gradient(function, frozen, device):
    block = Formula(function)
    for name, parameter in block.named_parameters():
        parameter.requires_grad_(not name.startswith(tuple(frozen.split())))
    assert_same(block, lambda model, x: [look_at(model(x.detach()))], device)


@each(
    attention=lambda m, x: attended(*map(heads, m.wide(x).chunk(3, -1))),
    merged_heads=lambda m, x: attended(*map(heads, m.wide(x).chunk(3, -1))).transpose(1, 2).contiguous(),
)
def test_an_output_is_no_view_unless_stocks_is(function, device):
    assert_same(Formula(function), lambda model, x: [model(x).clone(), attempt(model(x).detach_)], device)


def test_an_edited_output_is_no_ancestor_of_its_views_where_stocks_is_none(device):
    def use(model, x):
        y, transposed = model(x)
        y.mul_(0.5).retain_grad()
        loss_of(transposed).backward()
        return [y.grad is None]

    assert_same(Formula(lambda m, x: (y := m.b(F.gelu(m.a(x))), y.transpose(0, 1))), use, device)


def test_a_block_may_turn_gradients_on_under_inference_mode(device):
    def block(m, x):
        with torch.enable_grad():
            return F.rms_norm(F.relu(m.a(x)) + x, [WIDTH], m.w)

    assert_same(Formula(block), lambda model, x: [torch.inference_mode()(model)(x.detach())], device)


def test_gradients_that_a_block_turns_on_stay_on(device):
    def use(model, x):
        with torch.no_grad():
            outputs = model(x)
        loss_of(*outputs).backward()
        return [look_at(outputs)]

    assert_same(Formula(under_enable_grad), use, device)


def test_a_round_trip_that_is_returned_is_still_a_copy(device):
    block = Formula(lambda m, x: (y := m.a(x), y.float().to(x.dtype), x.float().to(x.dtype), x))
    assert_same(block, lambda model, x: [look_at(model(x))], device, torch.bfloat16)


@each(
    rms_norm=lambda m, x: x + m.a(rms_norm(m, x)),
    lone_norm=rms_norm,
    offset_weight=lambda m, x: F.rms_norm(x.float(), [WIDTH], 1 + m.w.float()).to(x.dtype),
    transposed_rows=lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1),
    relu_gate=lambda m, x: F.relu(x) * m.w.expand(x.shape) + m.a(x * 2),
    upcast_activation=lambda m, x: ((z := x.float()) * z.sigmoid()).to(x.dtype),
)
def test_an_input_that_stock_does_not_save_may_be_edited(function, device):
    def use(model, x):
        x += model(x)
        loss_of(x).backward()
        return [x]

    assert_same(Formula(function), use, device, torch.bfloat16)


@pytest.mark.parametrize("autocast", [False, True])
@each(
    gemm=lambda m, x: m.norm(x + m.drop(m.a(x))),
    layer_norm=lambda m, x: x + m.b(F.gelu(m.a(m.norm(x)))),
    rms_norm=lambda m, x: x + m.a(rms_norm(m, x)),
)
def test_usual_blocks_launch_no_copy_of_their_input(function, autocast, device, plans):
    dtype = torch.float32 if autocast else torch.bfloat16
    block, x = leanops.convert(Formula(function).to(device, dtype)), torch.randn(BATCH, LENGTH, WIDTH).to(device, dtype)
    with torch.autocast(device, torch.bfloat16, autocast):
        assert not copies_in(calls_of(lambda: block(x.requires_grad_()), plans))


def test_an_optimiser_may_step_before_backward_where_autocast_has_copied_every_parameter(device):
    def use(model, x):
        with torch.autocast(device, torch.bfloat16):
            y = model(x)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.neg_()
        loss_of(y).backward()

    stock = Formula(lambda m, x: m.b(F.gelu(m.a(x)))).to(device)
    converted, x = leanops.convert(copy.deepcopy(stock)), torch.randn(BATCH, LENGTH, WIDTH, device=device)
    use(stock, x), use(converted, x)
    assert (converted.a.bias.grad - stock.a.bias.grad).norm() < 0.05 * stock.a.bias.grad.norm()


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, mask):
        q, k, v = map(heads, self.qkv(x).chunk(3, -1))
        return x + ((q @ k.mT + mask).softmax(-1) @ v).transpose(1, 2).flatten(2)


class Stack(nn.ModuleList):
    def forward(self, x, mask, call=lambda layer, *inputs: layer(*inputs)):
        for layer in self:
            x = call(layer, x, mask)
        return x


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("is_expanded", [False, True])
def test_one_mask_may_be_refilled_between_two_forward_passes(through_data, is_expanded):
    def use(model, x):
        rows, loss = torch.zeros(BATCH, 1, 1, LENGTH), 0
        mask = rows.expand(BATCH, HEADS, LENGTH, LENGTH) if is_expanded else rows
        for hidden in (0, 1):
            (rows.data if through_data else rows)[..., hidden] = -1e4
            loss += loss_of(model(x, mask))
        loss.backward()
        return [loss]

    assert_same(Stack(Masked() for _ in range(2)), use, "cpu")


def test_layers_share_one_copy_of_their_mask_and_a_checkpoint_needs_none(plans):
    model, x = leanops.convert(Stack(Masked() for _ in range(3))), torch.randn(BATCH, LENGTH, WIDTH)
    inputs = x.requires_grad_(), torch.randn(BATCH, 1, LENGTH, LENGTH)
    assert copies_in(calls_of(lambda: model(*inputs), plans)) == 1
    checkpointed = calls_of(lambda: model(*inputs, lambda *call: checkpoint(*call, use_reentrant=False)), plans)
    assert not copies_in(checkpointed)


class Caching(Formula):
    def forward(self, x, cache):
        q, k, v = (heads(f(x)) for f in (self.a, self.b, self.c))
        return attended(rotated(self, q), *cache.update(rotated(self, k), v, 0))


@pytest.mark.parametrize("part", ["keys", "values"])
def test_a_loss_on_the_cache_alone_reaches_only_its_own_weights(part, device, plans):
    def use(model, x):
        model(x, cache := transformers.DynamicCache())
        loss_of(getattr(cache.layers[0], part)).backward()

    block = Caching(None)
    block.layer_idx = 0
    converted = assert_same(block, use, device)
    plans.clear()
    converted(torch.randn(BATCH, LENGTH, WIDTH, device=device, requires_grad=True), transformers.DynamicCache())
    assert joined_gemms_in(plans)


def test_gradients_of_joined_gemms_may_be_edited_apart(device):
    def use(model, x):
        parameters = [*model.a.parameters(), *model.b.parameters()]
        gradients = torch.autograd.grad(loss_of(model(x)), parameters, create_graph=True)
        for index, gradient in enumerate(gradients):
            gradient.mul_(index)
        loss_of(*gradients).backward()
        return gradients

    assert_same(Formula(lambda m, x: m.a(x) * m.b(x)), use, device)
