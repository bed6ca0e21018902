"""`skip_padding` on a user's own layers and on torch's: what counts as padding, and what is refused."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import leanops
from architectures import assert_close
from leanops._convert.padding.packings import Packing
from padded_batches import assert_same_with_the_flag, converted_pair, real_positions, real_results, skipping_layers

pytestmark = pytest.mark.usefixtures("_skipping_at_any_size")

WIDTH, HEADS = 16, 2


class Block(nn.Module):
    def __init__(self, between=None, p=0.2):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(p)
        self.between = between

    def forward(self, x, mask):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        y = F.scaled_dot_product_attention(*heads, mask, self.dropout.p * self.training).transpose(1, 2).flatten(2)
        return x + self.dropout(self.out(y if self.between is None else self.between(y)))


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers or [Block(), Block()])

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x, mask)
        return x


def batch(lengths=(24, 7, 12), device="cpu", side="right"):
    real = real_positions(lengths, side).to(device)
    return {"x": torch.randn(*real.shape, WIDTH).to(device), "mask": real[:, None, None]}, real


def additive(mask, fill):
    return torch.zeros(mask.shape, device=mask.device).masked_fill(~mask, fill)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("fill", [None, -torch.inf, -1e4, torch.finfo().min])
def test_bool_and_additive_masks(fill, side, device):
    inputs, real = batch(device=device, side=side)
    inputs["mask"] = inputs["mask"] if fill is None else additive(inputs["mask"], fill)
    assert_same_with_the_flag(Stack().to(device), inputs, real, portable=True)


def test_a_mild_bias_hides_nothing():
    inputs, real = batch()
    inputs["mask"] = additive(inputs["mask"], -20.0)
    assert_same_with_the_flag(Stack(), inputs, torch.ones_like(real), layers=0)


class Spelled(Block):
    """`attend` takes query, key, value, the mask and a learned bias."""

    def __init__(self, attend):
        super().__init__()
        self.attend, self.bias = attend, nn.Parameter(torch.randn(1, HEADS, 24, 24))

    def forward(self, x, mask):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return x + self.out(self.attend(*heads, mask, self.bias).transpose(1, 2).flatten(2))


@pytest.mark.parametrize(("fill", "layers"), [(-3.0, 0), (0.0, 0), (-1e4, 2)])
def test_a_fill_in_handwritten_attention_hides_a_key_only_if_that_gets_no_weight(fill, layers):
    def attend(query, key, value, mask, _):
        return F.dropout((query @ key.mT).masked_fill(~mask, fill).softmax(-1), 0.2) @ value

    assert_same_with_the_flag(Stack(Spelled(attend), Spelled(attend)), *batch(), layers=layers)


def with_a_filled_bias(query, key, value, mask, bias):
    return F.scaled_dot_product_attention(query, key, value, bias.masked_fill(mask == 0, -torch.inf), 0.2)


def with_rope_by_pairs(query, key, value, mask, _):
    angles = torch.arange(24.0)[:, None] * torch.logspace(0, -2, WIDTH // HEADS // 2)
    cos, sin = angles.cos(), angles.sin()
    halves = (each.chunk(2, -1) for each in (query, key))
    query, key = (torch.cat([a * cos - b * sin, a * sin + b * cos], -1) for a, b in halves)
    return F.scaled_dot_product_attention(query, key, value, mask, 0.2)


@pytest.mark.parametrize("attend", [with_a_filled_bias, with_rope_by_pairs])
def test_other_spellings_of_attention_skip(attend):
    assert_same_with_the_flag(Stack(Spelled(attend), Spelled(attend)), *batch())


@pytest.mark.parametrize("need_weights", [True, False])
def test_a_block_around_torchs_attention_skips(need_weights):
    class Around(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.out = (
                nn.MultiheadAttention(WIDTH, HEADS, 0.2, batch_first=True),
                nn.Linear(WIDTH, WIDTH),
            )

        def forward(self, x, mask):
            return x + self.out(self.attention(x, x, x, ~mask[:, 0, 0], need_weights)[0])

    assert_same_with_the_flag(Stack(Around(), Around()), *batch())


def test_holes_and_an_empty_text_stay():
    inputs, real = batch((24, 9, 0, 3))
    inputs["mask"] = inputs["mask"].clone()
    inputs["mask"][1, ..., 3:5] = False
    real[2] = True
    assert_same_with_the_flag(Stack(), inputs, real)


@pytest.mark.parametrize("lengths", [(24,), (3, 1, 2), (1, 1, 1)])
def test_one_text_and_short_ones(lengths):
    real = real_positions(lengths, length=32 if len(lengths) == 1 else 3)
    assert_same_with_the_flag(Stack(), {"x": torch.randn(*real.shape, WIDTH), "mask": real[:, None, None]}, real)


def test_gemms_see_only_the_real_rows():
    class Rows(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.addmm.out):
                rows.add(result.size(0))
            return result

    model, (inputs, real), rows = leanops.convert(Stack(), skip_padding=True), batch(), set()
    with Rows():
        model(**inputs)
    assert rows == {int(real.sum())}


ROW_WISE = {
    "pointwise": lambda y: torch.tanh(y) * y.abs().clamp(max=1),
    "statistics of each token": lambda y: y / y.std(-1, keepdim=True).add(1) + y.softmax(-1),
    "halves": lambda y: torch.cat([y[..., WIDTH // 2 :], -y[:, :, : WIDTH // 2]], -1),
    "flattened": lambda y: F.normalize(y.reshape(-1, WIDTH), dim=1).view(y.shape),
    "length first": lambda y: y.transpose(0, 1).sin().transpose(0, 1),
    "by position": lambda y: y * torch.arange(y.size(1))[:, None],
    "by sample": lambda y: y * torch.rand(y.size(0), 1, 1),
    "by the length": lambda y: y / y.size(1),
}
MIXING = {
    "mean over tokens": lambda y: y - y.mean(1, keepdim=True),
    "mean over the batch": lambda y: y - y.mean(0),
    "mean of all": lambda y: y - y.mean(),
    "cumsum": lambda y: y.flip(1).cumsum(1),
    "roll": lambda y: y.roll(-1, 1),
    "shift": lambda y: torch.cat([y[:, 1:], y[:, :1]], 1),
    "the last token": lambda y: y + y[:, -1:],
    "a reshape across tokens": lambda y: y.reshape(y.size(0), 8, -1).softmax(-1).reshape(y.shape),
    "a norm over tokens": lambda y: F.layer_norm(y, y.shape[1:]),
    "tokens for features": lambda y: y @ (y.transpose(1, 2) @ y),
    "convolution": lambda y: F.conv1d(y.transpose(1, 2), torch.ones(WIDTH, WIDTH, 3), padding=1).transpose(1, 2),
}


@pytest.mark.parametrize("between", ROW_WISE.values(), ids=ROW_WISE)
def test_other_calls_that_keep_tokens_apart_run_packed(between):
    padded, skipping = assert_same_with_the_flag(Stack(Block(between), Block(between)), *batch((WIDTH, 7, 9)))
    inputs, real = batch((5, 11, 2, 7))
    assert_close(real_results(skipping, inputs, real), real_results(padded, inputs, real))
    assert skipping_layers(skipping, inputs) == 2


@pytest.mark.parametrize("between", MIXING.values(), ids=MIXING)
def test_a_later_layer_that_mixes_tokens_keeps_the_stack_padded(between, report):
    """The length is the width, so that no size tells the two apart."""
    padded, skipping = converted_pair(Stack(Block(), Block(between)))
    inputs, real = batch((WIDTH, 7, 9))
    for _ in range(2):
        everywhere = torch.ones_like(real)
        assert_close(real_results(skipping, inputs, everywhere), real_results(padded, inputs, everywhere))
    assert "did not skip the padding, because model.layers.1 (Block) may mix tokens in a call of" in report()


def test_unlike_layers_skip_once_each_has_run():
    model = leanops.convert(Stack(Block(), Block(torch.tanh)), skip_padding=True)
    inputs, real = batch()
    assert model.layers[0](**inputs)[~real].all()
    model(**inputs)
    assert not model.layers[0](**inputs)[~real].any()


class Shifted(Block):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, x, mask):
        return x + super().forward(x.roll(self.shift, 1) if self.shift else x, mask)


class Convolution(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x, mask=None):
        return super().forward(x.mT).mT


class Pairs(nn.Module):
    """Its layers are in a list of lists, or in two lists. The loop adds the residual."""

    def __init__(self, pairs, is_nested):
        super().__init__()
        first, second = map(nn.ModuleList, pairs if is_nested else zip(*pairs, strict=True))
        self.lists = nn.ModuleList([first, second]) if is_nested else None
        self.first, self.second = (None, None) if is_nested else (first, second)

    def forward(self, x, mask):
        for pair in self.lists or zip(self.first, self.second, strict=True):
            for layer in pair:
                x = x + layer(x, mask)
        return x


class Torchs(Stack):
    def __init__(self, masked=2, batch_first=True):
        super().__init__(*[nn.TransformerEncoderLayer(WIDTH, HEADS, WIDTH, batch_first=batch_first) for _ in range(2)])
        self.masked, self.batch_dim = masked, 0 if batch_first else 1

    def forward(self, x, mask):
        x = x.movedim(0, self.batch_dim).contiguous()
        for index, layer in enumerate(self.layers):
            x = layer(x, src_key_padding_mask=~mask[:, 0, 0] if index < self.masked else None)
        return x.movedim(self.batch_dim, 0)


def with_a_convolution_in_torchs_layer():
    model = Torchs()
    model.layers[1].linear1 = Convolution()
    return model


HIDDEN_MIXING = {
    "nested lists": lambda: Pairs([(Block(), Block()), (Block(), Convolution())], is_nested=True),
    "zipped lists": lambda: Pairs([(Block(), Convolution()), (Block(), Convolution())], is_nested=False),
    "a number": lambda: Stack(Shifted(0), Shifted(-1)),
    "a tuple": lambda: Stack(Shifted(()), Shifted((-1,))),
    "torch's layer": with_a_convolution_in_torchs_layer,
}


@pytest.mark.parametrize("make", HIDDEN_MIXING.values(), ids=HIDDEN_MIXING)
def test_mixing_anywhere_in_the_loop_keeps_the_stack_padded_from_its_first_pass(make, report):
    padded, skipping = converted_pair(make())
    inputs, real = batch()
    for _ in range(2):
        assert_close(real_results(skipping, inputs, real), real_results(padded, inputs, real))
    assert "did not skip the padding, because" in report()


@pytest.mark.parametrize("is_nested", [True, False])
def test_nested_and_zipped_lists_skip(is_nested):
    assert_same_with_the_flag(Pairs([(Block(), Block()), (Block(), Block())], is_nested), *batch(), layers=4)


def test_a_stack_runs_padded_while_a_layer_is_not_fused():
    model, (inputs, real) = leanops.convert(Stack(), skip_padding=True), batch()
    with model.layers[1].out.register_forward_hook(lambda *_: None):
        model(**inputs)
        assert model.layers[0](**inputs)[~real].all()
    model(**inputs)
    assert skipping_layers(model, inputs) == 2


class HalfMasked(Stack):
    def forward(self, x, mask):
        return self.layers[1](self.layers[0](x, mask), None)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "make",
    [HalfMasked, lambda: Torchs(1), lambda: Torchs(1, batch_first=False)],
    ids=["own", "torch's", "length first"],
)
def test_a_layer_that_reads_what_was_skipped_raises_once(make, training):
    padded, skipping = converted_pair(make().train(training))
    inputs, real = batch()
    with pytest.raises(RuntimeError, match=r"skip_padding has skipped .* model.layers.1 \(\w+\) reads positions"):
        real_results(skipping, inputs, real)
    assert_close(real_results(skipping, inputs, real), real_results(padded, inputs, real))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [1e-4, -0.0, torch.inf, torch.nan])
def test_a_gradient_at_a_pad_raises_unless_it_is_zero_or_an_overflow(value, dtype, device):
    model = leanops.convert(Stack().to(device, dtype), skip_padding=True)
    inputs, real = batch(device=device)
    output = model(inputs["x"].to(dtype), inputs["mask"])
    upstream = torch.randn_like(output) * real[..., None]
    upstream[1, -1, -1] = value
    if value == 1e-4:
        with pytest.raises(RuntimeError, match="skip_padding has skipped the padded positions"):
            output.backward(upstream)
    else:
        output.backward(upstream)
        assert all(each.grad.isfinite().all() for each in model.parameters()) == (value == 0)


def test_a_loss_on_an_inner_layers_pads_raises():
    model = leanops.convert(Stack(), skip_padding=True)
    inputs, real = batch()
    hidden = model.layers[0](**inputs)
    with pytest.raises(RuntimeError, match="skip_padding"):
        (model.layers[1](hidden, inputs["mask"])[real].sum() + hidden.sum()).backward()


def test_the_inputs_gradient_and_second_derivatives():
    inputs, real = batch()
    results = []
    for model in converted_pair(Stack().double()):
        torch.manual_seed(1)
        x = inputs["x"].double().requires_grad_()
        (first,) = torch.autograd.grad(model(x, inputs["mask"])[real].square().sum(), x, create_graph=True)
        results.append([first, *torch.autograd.grad(first.square().sum(), [x, *model.parameters()])])
    torch.testing.assert_close(*results)


def test_a_mask_that_is_refilled_behind_torchs_back_is_read_again():
    padded, skipping = converted_pair(Stack())
    inputs, _ = batch()
    for lengths in [(24, 7, 12), (3, 24, 20)]:
        real = real_positions(lengths)
        inputs["mask"].numpy()[:, 0, 0] = real
        assert_close(real_results(skipping, inputs, real), real_results(padded, inputs, real))


def test_a_mask_that_is_refilled_for_another_stack_under_inference_mode_is_read_again():
    padded, skipping = converted_pair(nn.ModuleDict({"query": Stack(), "document": Stack()}).eval())
    with torch.inference_mode():
        (inputs, _), real = batch(), real_positions((3, 24, 20))
        skipping.query(**inputs)
        inputs["mask"][:, 0, 0] = real
        torch.testing.assert_close(skipping.document(**inputs)[real], padded.document(**inputs)[real])


def test_two_passes_before_one_backward_under_checkpoints():
    batches, gradients = [batch(), batch((4, 9, 17))], []
    for model in converted_pair(Stack()):
        torch.manual_seed(1)
        outputs = [checkpoint(model, *inputs.values(), use_reentrant=False)[real] for inputs, real in batches]
        torch.cat(outputs).square().sum().backward()
        gradients.append({name: each.grad for name, each in model.named_parameters()})
    assert_close(*gradients)


class ZeroingPads(Block):
    def forward(self, x, mask):
        return super().forward(x, mask) * mask[:, 0, 0, :, None]


@pytest.mark.parametrize("layer", [Block, ZeroingPads])
def test_nothing_outlives_a_step(layer):
    model = leanops.convert(Stack(layer(), layer()), skip_padding=True)
    real_results(model, *batch((23, 7, 12)))
    gc.collect()  # In torch 2.16, Dynamo's capture of `super()` leaves a cycle.
    for _ in range(3):
        real_results(model, *batch((23, 7, 12)))
    assert not model(**batch((23, 7, 12))[0])[1, -1].any()
    assert not [each for each in gc.get_objects() if type(each) is Packing and each.length == 23 and each.batch == 3]
    alive = weakref.ref(model.layers[0])
    del model
    assert alive() is None


def test_the_flag_comes_later_survives_copies_and_goes_with_restore():
    model, (inputs, _) = leanops.convert(Stack()), batch()
    model(**inputs)
    assert str(leanops.explain(model, **inputs)).endswith(
        "Padding:\n  2 x Block: 40% of the batch is padding, which skip_padding=True would skip "
        "(model.layers.0 and 1 more)"
    )
    leanops.convert(leanops.convert(model, skip_padding=True))
    torch.save(model, file := io.BytesIO())
    for each in (model, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert skipping_layers(each, inputs) == 2
    assert skipping_layers(leanops.convert(leanops.restore(model)), inputs) == 0


@pytest.mark.cuda
def test_a_step_waits_for_the_gpu_only_to_read_the_mask():
    model = leanops.convert(Stack(*[Block() for _ in range(4)]).cuda().half(), skip_padding=True)
    inputs, real = batch(device="cuda")
    x, weights = inputs["x"].half(), real[..., None].half()
    for _ in range(3):
        with torch.profiler.profile(acc_events=True) as profile:
            (model(x, inputs["mask"]) * weights).sum().backward()
    waits = [each for each in profile.events() if each.name == "cudaStreamSynchronize"]
    assert 1 <= len(waits) <= 2  # One copy each way.


@pytest.mark.cuda
def test_a_gpu_skips_only_what_pays_for_the_hosts_time(monkeypatch):
    monkeypatch.undo()
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, device="cuda", dtype=torch.float16)
    leanops.convert(layer, skip_padding=True)
    for count, layers in [(2, 0), (128, 1)]:
        real = real_positions([256] + [32] * count).cuda()
        inputs = {"src": torch.randn(*real.shape, 768).cuda().half(), "src_key_padding_mask": ~real}
        assert skipping_layers(layer, inputs) == layers


@pytest.mark.cuda
def test_under_a_cuda_graph_it_runs_padded():
    padded, skipping = converted_pair(Stack().cuda().half().eval())
    inputs, _ = batch(device="cuda")
    x, mask, graph = inputs["x"].half(), inputs["mask"].clone(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        skipping(x, mask)
        with torch.cuda.graph(graph):
            output = skipping(x, mask)
        mask.fill_(True)
        graph.replay()
        torch.testing.assert_close(output, padded(x, mask))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_torchs_own_layers(training, norm_first, batch_first, device):
    options = {"batch_first": batch_first, "norm_first": norm_first, "dropout": 0.2}
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, HEADS, 24, **options), 2, None, False)
    model = nn.Transformer(WIDTH, HEADS, 2, 2, 24, custom_encoder=encoder, **options).to(device).train(training)
    (source, has_source), (target, real) = batch(device=device), batch((5, 20, 9), device)
    in_order = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1).contiguous())
    inputs = {
        "src": in_order(source["x"]),
        "tgt": in_order(target["x"]),
        "tgt_mask": torch.ones(20, 20, dtype=torch.bool, device=device).triu(1),
        "src_key_padding_mask": ~has_source,
        "memory_key_padding_mask": ~has_source,
        "tgt_key_padding_mask": ~real,
    }
    assert_same_with_the_flag(model, inputs, in_order(real), layers=4, portable=True)


def test_torchs_layer_in_a_module_that_may_mix_tokens_runs_padded(report):
    class Smoothed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, batch_first=True)

        def forward(self, x, mask):
            return self.layer(x, src_key_padding_mask=~mask[:, 0, 0]).roll(-1, 1)

    inputs, real = batch()
    assert_same_with_the_flag(Stack(Smoothed(), Smoothed()), inputs, torch.ones_like(real), layers=0)
    assert "did not skip the padding, because its layers are fused only in parts" in report()
