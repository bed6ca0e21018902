"""Converted `torch.nn.Transformer` layers: one autograd node in eager mode, and only public ops in a graph."""

import contextlib
import copy
import io
import math
import re

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import leanops
from agreement import assert_identical
from own_models import give_torch_our_masks
from plans import nodes_behind

BATCH, LENGTH, MEMORY_LENGTH, WIDTH, HEADS, HIDDEN = 3, 7, 5, 16, 2, 24
LATER = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
PADDING = torch.arange(LENGTH) >= LENGTH - torch.arange(BATCH)[:, None]
SCORES = torch.linspace(-9, 9, BATCH * HEADS * LENGTH**2).sin().view(-1, LENGTH, LENGTH)
MASKS = {
    "none": {},
    "bool": {"src_mask": LATER},
    "causal": {"src_mask": LATER, "is_causal": True},
    "padding": {"src_key_padding_mask": PADDING},
    "bool_and_padding": {"src_mask": LATER, "src_key_padding_mask": PADDING, "is_causal": True},
    "added_and_padding": {"src_mask": SCORES, "src_key_padding_mask": PADDING},
    "bool_and_added_padding": {"src_mask": LATER, "src_key_padding_mask": SCORES[:BATCH, 0]},
    "both_added": {"src_mask": SCORES[0], "src_key_padding_mask": SCORES[:BATCH, 0]},
}

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched")
each_kind = pytest.mark.parametrize("cls", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
each_order = pytest.mark.parametrize("norm_first", [False, True], ids=["post_norm", "pre_norm"])


def pair(cls=nn.TransformerEncoderLayer, device="cpu", dtype=torch.float64, p=0.2, **options):
    stock = cls(WIDTH, HEADS, HIDDEN, p, **options)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    stock.to(device, dtype)
    return stock, leanops.convert(copy.deepcopy(stock), portable=True)


def inputs_for(layer, batch=(BATCH,)):
    lengths = [LENGTH, MEMORY_LENGTH] if isinstance(layer, nn.TransformerDecoderLayer) else [LENGTH]
    shapes = [(*batch, length) if layer.self_attn.batch_first else (length, *batch) for length in lengths]
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(*shape, WIDTH, generator=generator).to(layer.linear1.weight) for shape in shapes]


def placed(masks, like):
    """On the device of `like`, and the floating ones in its dtype."""
    tensors = {name: mask for name, mask in masks.items() if isinstance(mask, torch.Tensor)}
    return masks | {name: x.to(like if x.is_floating_point() else like.device) for name, x in tensors.items()}


def step(layer, inputs, masks=None, *, autocast=False, penalty=False, call=None):
    """The output, and the gradient of all that has one. A penalty makes those second derivatives."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    masks = placed(masks or {}, inputs[0])
    added = [name for name, mask in masks.items() if isinstance(mask, torch.Tensor) and mask.is_floating_point()]
    masks |= {name: masks[name].clone().requires_grad_() for name in added}
    tuned = [*inputs, *(masks[name] for name in added), *(x for x in layer.parameters() if x.requires_grad)]
    torch.manual_seed(2)
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
        output = (call or layer)(*inputs, **masks)
    loss = (output * torch.randn(output.shape, generator=torch.Generator().manual_seed(3)).to(output)).sin().sum()
    if penalty:
        loss = sum(grad.square().sum() for grad in torch.autograd.grad(loss, tuned, create_graph=True))
    layer.zero_grad()
    loss.backward()
    return [output.detach(), *(x.grad for x in tuned)]


def stock_step(*arguments, **options):
    with pytest.MonkeyPatch.context() as patches:
        give_torch_our_masks(patches)
        return step(*arguments, **options)


def assert_as_close_as_stock_under_autocast(stock, converted, inputs, masks, penalty=False):
    exact = stock_step(copy.deepcopy(stock).double(), [x.double() for x in inputs], masks, penalty=penalty)
    expected = stock_step(stock, inputs, masks, autocast=True, penalty=penalty)
    actual = step(converted, inputs, masks, autocast=True, penalty=penalty)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]

    def error(results):
        return math.hypot(*((x - truth).norm() / truth.norm() for x, truth in zip(results, exact, strict=True)))

    assert error(actual) < 2 * error(expected)


@each_order
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("masks", ["none", "causal", "added_and_padding"])
def test_an_encoder_layer_is_one_node(norm_first, batch_first, masks, device):
    _, layer = pair(device=device, dtype=torch.float32, norm_first=norm_first, batch_first=batch_first)
    (x,) = inputs_for(layer)
    with torch.autocast(device, torch.bfloat16):
        nodes = nodes_behind(layer(x.requires_grad_(), **placed(MASKS[masks], x)))
    assert len(nodes) == 1, nodes


@each_kind
@each_order
@pytest.mark.parametrize(
    ("options", "batch"),
    [({}, [BATCH]), ({"batch_first": True, "activation": "gelu", "bias": False}, [BATCH]), ({}, [])],
    ids=["length_first", "batch_first", "no_batch"],
)
@pytest.mark.parametrize("penalty", [False, True], ids=["first_derivatives", "second_derivatives"])
def test_with_dropout_a_layer_equals_the_stock_code_on_our_masks(cls, norm_first, options, batch, penalty, device):
    stock, converted = pair(cls, device, norm_first=norm_first, **options)
    inputs = inputs_for(stock, batch)
    torch.testing.assert_close(step(converted, inputs, penalty=penalty), stock_step(stock, inputs, penalty=penalty))


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
def test_each_kind_of_mask_means_what_it_does_to_torch(masks, device):
    stock, converted = pair(device=device)
    inputs = inputs_for(stock)
    torch.testing.assert_close(step(converted, inputs, masks), stock_step(stock, inputs, masks))


@each_order
@pytest.mark.parametrize(
    ("cls", "masks", "penalty"),
    [
        *((nn.TransformerEncoderLayer, name, False) for name in MASKS if name not in ("none", "bool")),
        (nn.TransformerEncoderLayer, "none", True),
        (nn.TransformerDecoderLayer, "none", False),
    ],
)
def test_under_autocast_dtypes_are_stocks_and_the_error_is_at_most_twice_stocks(
    cls, norm_first, masks, penalty, device
):
    stock, converted = pair(cls, device, torch.float32, norm_first=norm_first, activation="gelu")
    assert_as_close_as_stock_under_autocast(stock, converted, inputs_for(stock), MASKS[masks], penalty)


def test_a_long_decoder_with_every_mask_is_as_close_as_stock_under_autocast(device):
    stock, converted = pair(nn.TransformerDecoderLayer, device, torch.float32, batch_first=True, activation="gelu")
    inputs = [torch.randn(2, length, WIDTH, device=device) for length in (150, 70)]
    masks = {
        "tgt_mask": torch.ones(150, 150, dtype=torch.bool).triu(1),
        "tgt_key_padding_mask": torch.arange(150) >= torch.tensor([[150], [60]]),
        "memory_mask": torch.randn(150, 70),
        "memory_key_padding_mask": torch.arange(70) >= torch.tensor([[9], [70]]),
    }
    assert_as_close_as_stock_under_autocast(stock, converted, inputs, masks)


def test_like_torch_a_causal_layer_does_not_look_at_its_mask(device):
    stock, converted = pair(device=device)
    (x,) = inputs_for(stock)
    too_long_and_on_the_cpu = nn.Transformer.generate_square_subsequent_mask(LENGTH + 2)
    torch.testing.assert_close(*(layer.eval()(x, too_long_and_on_the_cpu, None, True) for layer in (converted, stock)))


def test_each_attention_has_its_own_layout():
    stock, converted = pair(nn.TransformerDecoderLayer)
    stock.multihead_attn.batch_first = converted.multihead_attn.batch_first = True
    inputs = list(torch.randn(2, BATCH, BATCH, WIDTH, dtype=torch.float64))
    torch.testing.assert_close(step(converted, inputs), stock_step(stock, inputs))


@each_order
@pytest.mark.parametrize("autocast", [False, True])
def test_any_one_parameter_may_be_the_only_one_that_is_tuned(norm_first, autocast, device):
    _, layer = pair(device=device, dtype=torch.float32, norm_first=norm_first)
    (x,) = inputs_for(layer)

    def gradients(tuned):
        for parameter in layer.parameters():
            parameter.requires_grad_(any(parameter is each for each in tuned))
        torch.manual_seed(2)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return torch.autograd.grad(layer(x).sin().sum(), tuned)

    parameters = list(layer.parameters())
    alone = [gradients([parameter])[0] for parameter in parameters]
    torch.testing.assert_close(alone, list(gradients(parameters)))


def test_a_weight_that_changes_inside_one_autocast_region_is_cast_again(device):
    _, layer = pair(device=device, dtype=torch.float32)
    other, (x,) = pair(device=device, dtype=torch.float32)[1].eval(), inputs_for(layer)
    with torch.autocast(device, torch.bfloat16):
        layer.eval()(x)
        for parameter, value in zip(layer.parameters(), other.parameters(), strict=True):
            parameter.data.copy_(value)
        assert_identical(layer(x), other(x))


@each_kind
@each_order
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(cls, norm_first, reentrant, device):
    _, layer = pair(cls, device, torch.float32, norm_first=norm_first)
    inputs = inputs_for(layer)
    recomputed = step(layer, inputs, autocast=True, call=lambda *x: checkpoint(layer, *x, use_reentrant=reentrant))
    assert_identical(recomputed, step(layer, inputs, autocast=True))


@each_order
def test_batched_gradients_equal_those_taken_one_by_one(norm_first):
    _, layer = pair(norm_first=norm_first)
    (x,) = inputs_for(layer)
    output, tuned = layer(x.requires_grad_()), [x, *layer.parameters()]
    upstream = torch.randn(2, *output.shape, dtype=output.dtype)
    together = torch.autograd.grad(output, tuned, upstream, retain_graph=True, is_grads_batched=True)
    for position, one in enumerate(upstream):
        apart = torch.autograd.grad(output, tuned, one, retain_graph=True)
        torch.testing.assert_close([grad[position] for grad in together], list(apart))


@each_order
def test_torch_func_and_forward_mode_agree_with_backward(norm_first):
    _, layer = pair(norm_first=norm_first)
    (x,) = inputs_for(layer)

    def loss(x):
        torch.manual_seed(2)
        return layer(x).sin().sum()

    (expected,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    torch.testing.assert_close(torch.func.grad(loss)(x), expected)
    direction = torch.randn_like(x)
    with torch.autograd.forward_ad.dual_level():
        slope = torch.autograd.forward_ad.unpack_dual(loss(torch.autograd.forward_ad.make_dual(x, direction))).tangent
    torch.testing.assert_close(slope, (expected * direction).sum())


def scripted(layer, _):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(layer), file)
    script = torch.jit.load(io.BytesIO(file.getvalue()))
    return script, str(script.inlined_graph)


def traced(layer, inputs):
    trace = torch.jit.trace(layer, tuple(inputs), check_trace=False)
    return trace, str(trace.inlined_graph)


def exported(layer, inputs):
    program = torch.export.export(layer, tuple(inputs))
    return program.module(), str(program.graph)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("cls", "norm_first"), [(nn.TransformerEncoderLayer, True), (nn.TransformerDecoderLayer, False)]
)
@pytest.mark.parametrize("record", [scripted, traced, exported])
def test_a_graph_names_only_public_ops_and_drops_what_the_eager_layer_does(cls, norm_first, record):
    _, layer = pair(cls, norm_first=norm_first)
    leanops.distributed.shard_batch(layer, 1, 2, dim=1)
    inputs = inputs_for(layer)
    form, graph = record(layer, inputs)
    ops = set(re.findall(r"(?:leanops::|ops\.leanops\.)(\w+)", graph))
    assert {"linear", "bias_dropout_add_norm", "scaled_dot_product_attention"} <= ops <= set(leanops.__all__)
    assert ("norm" in ops) == norm_first
    torch.testing.assert_close(step(form, inputs), step(layer, inputs))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tgt": torch.ones(LENGTH, BATCH, 5)}, ValueError, r"the input must .* a width of 16, but got \[7, 3, 5\]"),
        ({"tgt": torch.ones(LENGTH, BATCH, WIDTH).half()}, TypeError, "memory must be float16 like the input"),
        ({"memory": torch.ones(LENGTH, 1, WIDTH)}, ValueError, "memory must have the batch of the input"),
        ({"memory_mask": LATER}, ValueError, r"attn_mask must have shape \[7, 5\], but got \[7, 7\]"),
        ({"tgt_key_padding_mask": PADDING.long()}, TypeError, "key_padding_mask must be bool or floating"),
        ({"memory_is_causal": True}, ValueError, "is_causal is a hint"),
    ],
)
def test_a_bad_input_is_refused_before_a_key_is_drawn(arguments, error, message):
    _, layer = pair(nn.TransformerDecoderLayer, dtype=torch.float32)
    arguments = dict(zip(["tgt", "memory"], inputs_for(layer), strict=True)) | arguments
    state = torch.get_rng_state()
    with pytest.raises(error, match=rf"leanops\.convert: {message}"):
        layer(**arguments)
    assert torch.equal(torch.get_rng_state(), state)


@each_kind
def test_an_empty_batch_gives_an_empty_output_and_zero_gradients(cls, device):
    _, layer = pair(cls, device)
    output, *gradients = step(layer, inputs_for(layer, [0]))
    assert output.shape == (LENGTH, 0, WIDTH)
    assert not any(gradient.any() for gradient in gradients)


@each_kind
@each_order
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("frozen", [False, True], ids=["tuned", "frozen"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("edited", [0, 1, -1], ids=["output", "input", "last_input"])
def test_a_tensor_may_be_edited_in_place_wherever_stock_allows_it(
    cls, norm_first, batch_first, frozen, autocast, edited, device
):
    def gradients(layer, edits):
        leaves = [x.requires_grad_() for x in inputs_for(layer)]
        inputs = [x.clone() for x in leaves]
        torch.manual_seed(2)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            output = layer.requires_grad_(not frozen)(*inputs)
        loss = output.clone().sin().sum()
        if edits:
            (output, *inputs)[edited].mul_(2)
        return torch.autograd.grad(loss, [*leaves, *(x for x in layer.parameters() if x.requires_grad)])

    stock, layer = pair(cls, device, torch.float32, norm_first=norm_first, batch_first=batch_first)
    try:
        gradients(stock, True)
    except RuntimeError:
        return  # Stock saves that tensor itself.
    assert_identical(gradients(layer, True), gradients(layer, False))


@each_kind
@each_order
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_output_has_stocks_strides(cls, norm_first, batch_first, transposed, device):
    stock, layer = pair(cls, device, norm_first=norm_first, batch_first=batch_first)
    inputs = [x.transpose(0, 1).contiguous().transpose(0, 1) if transposed else x for x in inputs_for(stock)]
    assert layer(*inputs).stride() == stock(*inputs).stride()
    torch.testing.assert_close(step(layer, inputs), stock_step(stock, inputs))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_alone_has_stocks_strides_and_lets_a_batch_first_input_be_edited(batch_first, need_weights, device):
    layers = pair(device=device, batch_first=batch_first)
    strides = []
    for layer in layers:
        x = inputs_for(layer)[0].requires_grad_().clone()
        outputs = [each for each in layer.self_attn(x, x, x, need_weights=need_weights) if each is not None]
        strides.append([each.stride() for each in outputs])
        if batch_first:
            x.mul_(2)
        outputs[0].mul_(2).sum().backward()
    assert strides[0] == strides[1]


@pytest.mark.parametrize("p", [0.0, 1e-9])
def test_a_float32_mask_is_not_rounded_to_the_layers_dtype(p, device):
    stock, layer = pair(device=device, dtype=torch.bfloat16, p=p)
    (x,) = inputs_for(stock)
    mask = torch.zeros(LENGTH, LENGTH, device=device)
    mask[0] = torch.finfo(torch.float32).min
    with sdpa_kernel(SDPBackend.MATH):  # torch's cuDNN kernel reads such a mask as if it had the query's dtype.
        expected = stock(x, mask)
    runs_torchs_gpu_kernel = x.is_cuda and p == 0
    with sdpa_kernel(SDPBackend.MATH) if runs_torchs_gpu_kernel else contextlib.nullcontext():
        torch.testing.assert_close(layer(x, mask), expected, atol=0.06, rtol=0.06)


@pytest.mark.parametrize("training", [False, True])
def test_the_users_own_attention_runs_inside_a_layer(training):
    class Mixer(nn.Linear):
        def forward(self, query, key, value, **options):
            return super().forward(value), None

    stock = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN).double()
    stock.self_attn = Mixer(WIDTH, WIDTH).double()
    layer, inputs = leanops.convert(copy.deepcopy(stock)), [torch.randn(LENGTH, BATCH, WIDTH).double()]
    stock.self_attn.batch_first = False
    if not training:
        layer.self_attn.batch_first = False  # Torch's own code asks for it in eval.
    torch.testing.assert_close(step(layer.train(training), inputs), stock_step(stock.train(training), inputs))


@pytest.mark.parametrize("name", ["linear1", "linear2.weight"])
def test_a_part_that_is_shadowed_in_a_dict_is_the_one_that_runs(name):
    stock, layer = pair()
    owner, _, last = name.rpartition(".")
    other = nn.Linear(WIDTH, HIDDEN).double() if name == "linear1" else torch.randn(WIDTH, HIDDEN).double()
    inputs = inputs_for(stock)
    for each in (stock, layer):
        each(*inputs)
        vars(each.get_submodule(owner))[last] = other
    torch.testing.assert_close(step(layer, inputs)[:2], stock_step(stock, inputs)[:2])
