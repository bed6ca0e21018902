"""`leanops.fused_tracing`: traces and exports that hold the fused ops, and serve whatever the stock model's serve."""

import copy
import itertools
import threading
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import leanops
from leanops._convert.patterns import joined_gemms
from leanops._ops import scaled_dot_product_attention as attention
from model_table import MODELS, VOCABULARY, WIDTH, Model, assert_same, results_of, text, transformers
from programs import run_python

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
each_tracer = pytest.mark.parametrize("tracer", ["trace", "export"])


def decoder(family, **others):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "head_dim": 8, "num_hidden_layers": 2} | others
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return lambda p: transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes, **heads, attention_dropout=p)
    )


ROWS = MODELS | {name: Model(name, decoder(name), text) for name in ("llama", "qwen3", "phi")}
ROWS["gpt_neox"] = Model("gpt_neox", decoder("gpt_neox", hidden_size=64, head_dim=16), text)


class Positional(nn.Module):
    """Takes and returns tensors alone, as a traced model must."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]

    def inputs(self, batch, length):
        tensors = {
            "input_ids": torch.randint(3, VOCABULARY, (batch, length)),
            "attention_mask": (torch.arange(length) < length - torch.arange(batch)[:, None]).long(),
            "decoder_input_ids": torch.randint(3, VOCABULARY, (batch, length + 2)),
            "pixel_values": torch.randn(batch, 3, 8, 8, dtype=self.model.dtype),
        }
        return tuple(tensors[name].to(self.model.device) for name in self.names)


def pair(name, *left_out, p=0.0, device="cpu", dtype=torch.float64, **options):
    names = [each for each in ROWS[name].inputs() if each not in left_out]
    return [Positional(model, names).eval() for model in ROWS[name].pair(p, device, dtype, **options)]


def recorded(tracer, model, *inputs, **options):
    """The program, which takes any batch size and length, and how often it calls each op."""
    if tracer == "trace":
        program = torch.jit.trace(model, inputs, **options)
        return program, Counter(node.kind() for node in program.inlined_graph.nodes())
    shapes = torch.export.ShapesCollection()
    for x in inputs:
        shapes[x] = {0: Dim.DYNAMIC} | ({} if x.dim() == 4 else {1: Dim.DYNAMIC})
    program = torch.export.export(model, inputs, dynamic_shapes=shapes.dynamic_shapes(model, inputs))
    return program.module(), Counter("::".join(str(node.target).split(".")[:2]) for node in program.graph.nodes)


def fused(tracer, model, *inputs, **options):
    with leanops.fused_tracing():
        program, ops = recorded(tracer, model, *inputs, **options)
    assert ours(ops) <= set(leanops.__all__)
    assert "prim::PythonOp" not in ops
    return program, ops


def ours(ops):
    return {op.removeprefix("leanops::") for op in ops if op.startswith("leanops::")}


def assert_serves_other_shapes(program, stock):
    for shape in (3, 11), (1, 4), (1, 1):
        inputs = stock.inputs(*shape)
        assert_same(program(*inputs), stock(*inputs))


@each_tracer
@pytest.mark.parametrize("name", ["bert", "llama", "gpt2", "vit", pytest.param("t5", marks=pytest.mark.slow)])
def test_a_model_holds_the_fused_ops_and_takes_other_shapes(tracer, name, report):
    stock, converted = pair(name)
    program, ops = fused(tracer, converted, *stock.inputs(2, 7), check_trace=name != "t5")
    assert ours(ops) >= {"linear", "bias_dropout_add_norm", "scaled_dot_product_attention"}
    assert name != "llama" or ours(ops) >= {"rotary", "gated", "norm"}
    assert not ops.keys() & {"aten::linear", "aten::addmm", "aten::layer_norm", "aten::rsqrt", "aten::gelu"}
    assert "aten::broadcast_tensors" not in ops
    assert "WARNING" not in report()
    assert_serves_other_shapes(program, stock)


@each_tracer
@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_a_model_without_a_mask_takes_other_shapes(tracer, name):
    stock, converted = pair(name, "attention_mask")
    program, ops = fused(tracer, converted, *stock.inputs(2, 7), check_trace=False)
    assert ops["leanops::scaled_dot_product_attention"] == 2
    assert_serves_other_shapes(program, stock)


@pytest.mark.parametrize("name", ["bert", "phi", "gpt_neox"])
def test_a_trace_of_one_sample_takes_any_batch(name):
    stock, converted = pair(name)
    program, ops = fused("trace", converted, *stock.inputs(1, WIDTH), check_trace=False)
    assert ops["leanops::scaled_dot_product_attention"] == 2
    assert_serves_other_shapes(program, stock)


def test_a_layer_reads_no_size_and_shares_its_capture(captures):
    stock, converted = pair("bert", skip_padding=True)
    layers = converted.model.encoder.layer
    with leanops.fused_tracing(), torch.no_grad():
        programs = [recorded("trace", each, torch.randn(2, 7, WIDTH).double(), check_trace=False) for each in layers]
    assert captures.call_count == 3  # The first finds the width, and the second that no other will do.
    assert {op: count for op, count in programs[1][1].items() if not op.startswith("prim::")} == {
        "leanops::linear": 6,
        "leanops::scaled_dot_product_attention": 1,
        "leanops::bias_dropout_add_norm": 2,
        "aten::unflatten": 3,
        "aten::transpose": 4,
        "aten::flatten": 1,
    }
    x = torch.randn(3, 4, WIDTH).double()
    assert_same(programs[1][0](x), stock.model.encoder.layer[1](x))


@each_tracer
@pytest.mark.parametrize("portable", [False, True])
def test_a_program_trains_with_the_masks_of_the_converted_model(tracer, portable):
    _, converted = pair("bert", p=0.1, portable=portable)
    program, ops = fused(tracer, converted.train(), *converted.inputs(2, 7), check_trace=False)
    assert ops["leanops::bias_dropout_add_norm"] == 4
    inputs = converted.inputs(3, 5)
    actual, expected = (results_of(each, {}, call=lambda each=each: each(*inputs)) for each in (program, converted))
    assert_same(actual, expected)


def assert_frozen_without_joins(program):
    ops = Counter(node.kind() for node in torch.jit.freeze(program).graph.nodes())
    assert (ops["aten::linear"], ops["aten::cat"]) == (2, 0)


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_the_graphs_of_a_gpu_compute_the_same(name, monkeypatch):
    monkeypatch.setattr(attention, "device_facts", lambda _: attention.DeviceFacts(False, True))
    monkeypatch.setattr(joined_gemms, "_is_worth_joining", lambda *_: True)
    model = ROWS[name].stock(dtype=torch.bfloat16).eval()
    stock = Positional(model.encoder if name == "t5" else model, ["input_ids", "attention_mask"]).eval()
    program, _ = fused("trace", leanops.convert(copy.deepcopy(stock)), *stock.inputs(2, 7), check_trace=False)
    assert_frozen_without_joins(program)
    assert_as_accurate(program, stock, stock.inputs(3, 11))


def assert_as_accurate(program, stock, inputs):
    exact = copy.deepcopy(stock).double()(*inputs)
    assert (program(*inputs) - exact).norm() <= 2 * (stock(*inputs) - exact).norm()


@pytest.mark.cuda
@each_tracer
@pytest.mark.parametrize("name", ["bert", "llama", "gpt2", "vit", "t5"])
def test_a_model_on_a_gpu_holds_the_fused_ops(tracer, name, report):
    stock, converted = pair(name, device="cuda", dtype=torch.bfloat16)
    program, ops = fused(tracer, converted, *stock.inputs(2, 8), check_trace=False)
    assert ours(ops) >= {"linear", "bias_dropout_add_norm"}
    assert "WARNING" not in report()
    for shape in (3, 11), (2, 16):
        assert_as_accurate(program, stock, stock.inputs(*shape))
    if (tracer, name) == ("trace", "bert"):
        assert_frozen_without_joins(program)


@each_tracer
def test_adapters_are_recorded(tracer):
    peft = pytest.importorskip("peft")
    stock = ROWS["bert"].stock()
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False), stock)
    stock = Positional(stock, ["input_ids"]).eval()
    program, ops = fused(tracer, leanops.convert(copy.deepcopy(stock)), *stock.inputs(2, 7), check_trace=False)
    assert ops["leanops::lora_linear"] == 2
    assert_serves_other_shapes(program, stock)


class Block(nn.Module):
    """`code` may change the input first."""

    def __init__(self, code=lambda self, x: x):
        super().__init__()
        self.code, self.linear, self.norm = code, nn.Linear(8, 8), nn.LayerNorm(8)
        self.table = nn.Parameter(torch.randn(16, 8))

    def forward(self, x, *others):
        x = self.code(self, x, *others)
        return self.norm(x + self.linear(x)).view(x.size(0), x.size(1), 2, 4)


def blocks(*code):
    stock = Block(*code).eval()
    return stock, leanops.convert(copy.deepcopy(stock))


def without_gradients(self, x):
    with torch.no_grad():
        return x * 2


CODE = {
    "takes rows of a table": (lambda self, x: x + self.table[: x.size(1)], True),
    "computes sizes": (lambda self, x: x.reshape(x.size(0) * x.size(1), 1, 8).expand(-1, 2, -1), True),
    "cuts its input": (lambda self, x: x[:, :6], False),
    "cuts its input to a table": (lambda self, x: x[:, :16] + self.table[: x[:, :16].size(1)], False),
    "takes a size's root": (lambda self, x: x / x.size(1) ** 0.5, False),
    "compares a size": (lambda self, x: x if x.size(1) != 5 else x.clone(), False),
    "asks for the tracer": (lambda self, x: x + 1 if torch.jit.is_tracing() else x + 2 - 1, False),
    "switches gradients": (without_gradients, False),
}


@pytest.mark.parametrize("case", CODE)
def test_a_block_is_fused_only_if_it_serves_the_shapes_of_the_stock_trace(case, report):
    code, is_fused = CODE[case]
    stock, converted = blocks(code)
    program, ops = fused("trace", converted, torch.randn(2, 5, 8))
    assert bool(ours(ops)) == is_fused
    assert is_fused or "the tracer records its stock code" in report()
    for length in 3, 16 if is_fused else 20:
        x = torch.randn(3, length, 8)
        assert_same(program(x), stock(x))


def test_a_sum_that_is_an_inputs_size_is_not_computed():
    _, converted = blocks(lambda self, x: x + self.table[: x.size(1) + 0])
    assert fused("trace", converted, torch.randn(2, 5, 8))[1]["aten::add"] == 1


def test_a_trace_of_one_token_takes_other_lengths():
    stock, converted = blocks()
    program, x = fused("trace", converted, torch.randn(2, 1, 8))[0], torch.randn(3, 4, 8)
    assert_same(program(x), stock(x))


def test_beside_one_sample_an_input_may_be_a_batch_or_broadcast():
    stock, converted = blocks(lambda self, x, shift: self.norm(shift + self.linear(x)))
    program, ops = fused("trace", converted, torch.randn(1, 5, 8), torch.randn(1, 5, 8))
    assert ops["leanops::bias_dropout_add_norm"] == 2
    for batch in 1, 3:
        inputs = torch.randn(3, 4, 8), torch.randn(batch, 4, 8)
        assert_same(program(*inputs), stock(*inputs))


def attend(query, key, value):
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


def with_rope(self, x, angles):
    cos, sin = angles[:, None, :, :4].cos(), angles[:, None, :, :4].sin()
    query, key = (y * cos + torch.cat([-y[..., 2:], y[..., :2]], -1) * sin for y in (heads(x), heads(self.linear(x))))
    return attend(query, key, heads(x))


# The code, and an op that it must keep.
BROADCASTING = {
    "a residual": (lambda self, x, y: y + F.gelu(self.linear(x)), "linear"),
    "a residual before a norm": (lambda self, x, y: self.norm(y + F.dropout(self.linear(x), 0.2)), "linear"),
    "a residual after dropout": (lambda self, x, y: y + F.dropout(x, 0.2), "bias_dropout_add"),
    "a gate": (lambda self, x, y: F.silu(self.linear(x)) * y, "gated"),
    "sizes": (lambda self, x, y: (x + y) / (x + y).size(0) + y.size(1) * x.size(0) + y.numel(), "linear"),
    "attention": (lambda self, x, y: x + self.linear(attend(heads(x), heads(y), heads(y))), "linear"),
    "angles": (with_rope, "rotary"),
}


@pytest.mark.parametrize("case", BROADCASTING)
def test_sizes_that_are_equal_in_the_example_may_later_broadcast(case, report):
    code, op = BROADCASTING[case]
    converted = blocks(code)[1]
    program, ops = fused("trace", converted, torch.randn(2, 5, 8), torch.randn(2, 5, 8), check_trace=False)
    assert op in ours(ops)
    assert "WARNING" not in report()
    expected = recorded("trace", converted, torch.randn(2, 5, 8), torch.randn(2, 5, 8), check_trace=False)[0]
    for shape in (3, 4), (1, 4), *([] if case == "angles" else [(3, 1), (1, 1)]):
        for inputs in itertools.permutations([torch.randn(3, 4, 8), torch.randn(*shape, 8)]):
            assert_same(*(results_of(each, {}, call=partial(each, *inputs)) for each in (program, expected)))


def test_an_input_that_broadcasts_in_the_example_may_later_be_a_batch():
    stock, converted = blocks(lambda self, x, y: x + y.reshape(y.size(0), -1).mean(1)[:, None, None])
    program, ops = fused("trace", converted, torch.randn(2, 5, 8), torch.randn(1, 5, 8))
    inputs = torch.randn(3, 4, 8), torch.randn(3, 4, 8)
    assert "linear" in ours(ops)
    assert_same(program(*inputs), stock(*inputs))


def at_positions(self, x, weights):
    return x + weights[:, :8].sum() + torch.ones(weights.size(-1)).sum()


# The code, the example's batch size, and the sizes of a further input for a batch size and a length.
UNGUARDED = {
    "a branch on one sample": (lambda self, x: x if x.size(0) == 1 else x - x.mean(0), 1, None),
    "a constant for one sample": (lambda self, x: x * (2 if len(x) > 1 else 3), 1, None),
    "an operand for one sample": (lambda self, x: x + (self.norm.bias, self.table[0])[len(x) > 1], 1, None),
    "a squeezed batch": (lambda self, x: x + x.squeeze(0).size(0), 2, None),
    "the first two samples": (lambda self, x: x / x[:2].size(0), 3, None),
    "the last two samples": (lambda self, x: x / x[-2:].size(0), 3, None),
    "a sum over what broadcasts": (lambda self, x, y: x + y.sum(0), 1, lambda _, length: (1, length, 8)),
    "a further sample": (lambda self, x, y: torch.cat([x, y]), 1, lambda _, length: (1, length, 8)),
    "a length where a width may be": (at_positions, 2, lambda batch, length: (batch, length)),
}


@pytest.mark.parametrize("case", UNGUARDED)
def test_a_trace_is_right_where_no_guard_on_a_size_would_tell(case):
    code, examples, further = UNGUARDED[case]
    stock, converted = blocks(code)

    def inputs(*shape):
        return [torch.randn(*shape, 8), *([torch.randn(further(*shape))] if further else [])]

    program = fused("trace", converted, *inputs(examples, 5), check_trace=False)[0]
    expected = recorded("trace", stock, *inputs(examples, 5), check_trace=False)[0]
    for given in inputs(1, 4), inputs(3, 11):
        assert_same(program(*given), expected(*given))


# The code, and whether the block is fused.
WITH_A_MASK = {
    "its size": (lambda self, x, mask: x / mask.size(2), False),
    "its shape": (lambda self, x, mask: x + mask.sum((1, 2))[..., None] / mask.shape[-2], False),
    "its count": (lambda self, x, mask: x / mask.numel(), False),
    "the size of a product with it": (lambda self, x, mask: x / (mask * x[:, None, None, :, 0]).size(2), False),
    "the size of a part": (lambda self, x, mask: x / mask.unbind(1)[0].size(1), False),
    "a size that it is a factor of": (lambda self, x, mask: x / mask.flatten(1).size(1), False),
    "the size of the scores": (lambda self, x, mask: x / (heads(x) @ heads(x).mT + mask).size(2), True),
    "the size of another 1": (lambda self, x, mask: x / x[:, None].size(1) + mask.mean(), True),
}


@pytest.mark.parametrize("case", WITH_A_MASK)
def test_a_mask_on_the_keys_may_later_be_one_on_each_query(case, report):
    code, is_fused = WITH_A_MASK[case]
    stock, converted = blocks(code)
    program, ops = fused("trace", converted, torch.randn(2, 5, 8), torch.randn(2, 1, 1, 5))
    for queries in 1, 4:
        inputs = torch.randn(3, 4, 8), torch.randn(3, 1, queries, 4)
        assert_same(program(*inputs), stock(*inputs))
    assert bool(ours(ops)) == is_fused
    assert is_fused or "reads a size that is 1 in the example" in report()


def test_an_export_keeps_a_length_that_a_capture_would_fix():
    stock, converted = blocks(lambda self, x: x + x[:, x.size(1) - 1, None])
    program, x = fused("export", converted, torch.randn(2, 5, 8))[0], torch.randn(3, 9, 8)
    assert_same(program(x), stock(x))


@each_tracer
def test_an_adapter_beside_another_layer_is_recorded(tracer):
    stock, converted = blocks(
        lambda self, x: self.norm(x) + 3 * F.linear(F.linear(x, self.table[:2]), self.table[2:4].T)
    )
    (program, ops), x = fused(tracer, converted, torch.randn(2, 5, 8)), torch.randn(3, 4, 8)
    assert (ops["leanops::linear"], ops["aten::mul"]) == (3, 0)
    assert_same(program(x), stock(x))


class Sharing(nn.Module):
    """The first layer leaves a tensor in a list, and the second takes it."""

    def __init__(self):
        super().__init__()

        def share(self, x, shared):
            shared.append(x.sin())
            return x + shared[0].view(shared[0].size(0), shared[0].size(1), 8)

        self.layers = nn.ModuleList([Block(share), Block(share)])

    def forward(self, x):
        shared = []
        for layer in self.layers:
            x = layer(x, shared).flatten(2)
        return x


@each_tracer
def test_a_key_value_cache_is_filled(tracer):
    class Keys(Positional):
        def forward(self, tokens):
            return self.model(tokens).past_key_values.layers[1].keys

    stock, converted = (Keys(model, ["input_ids"]).eval() for model in ROWS["llama"].pair())
    program, ops = fused(tracer, converted, *stock.inputs(2, 7), check_trace=False)
    assert ops["leanops::rotary"] == 2
    assert_serves_other_shapes(program, stock)


@each_tracer
def test_layers_may_share_tensors_in_a_list(tracer):
    stock, x = Sharing().eval(), torch.randn(3, 4, 8)
    program, ops = fused(tracer, leanops.convert(copy.deepcopy(stock)), torch.randn(2, 5, 8))
    assert (ops["leanops::linear"], ops["aten::linear"]) == (1, 1)
    assert_same(program(x), stock(x))


def test_an_export_guards_a_branch_on_a_size():
    stock, converted = blocks(lambda self, x: x if x.size(1) < 10 else -x)
    program, ops = fused("export", converted, torch.randn(2, 5, 8))
    x = torch.randn(3, 9, 8)
    assert "linear" in ours(ops)
    assert_same(program(x), stock(x))
    with pytest.raises((AssertionError, RuntimeError), match="<= 9"):
        program(torch.randn(3, 12, 8))


@each_tracer
def test_a_hook_is_recorded_with_the_stock_code(tracer, report):
    stock, converted = blocks()
    for model in stock, converted:
        model.linear.register_forward_hook(lambda module, args, output: 2 * output)
    program, ops = fused(tracer, converted, torch.randn(2, 5, 8))
    x = torch.randn(3, 4, 8)
    assert not ours(ops)
    assert "has hooks" in report()
    assert_same(program(x), stock(x))


def test_autocast_is_recorded_with_the_stock_code():
    example, x = torch.randn(2, 5, 8), torch.randn(3, 4, 8)
    with torch.autocast("cpu", cache_enabled=False):
        expected, actual = (fused("trace", model, example, check_trace=False)[0] for model in blocks())
    assert_same(actual(x), expected(x))


@each_tracer
def test_the_context_nests_ends_with_an_error_and_keeps_to_its_thread(tracer):
    (stock, converted), x, seen = blocks(), torch.randn(2, 5, 8), []
    parameters = list(converted.parameters())

    def look():
        seen.append(bool(ours(recorded(tracer, converted, x)[1])))

    def fail():
        with leanops.fused_tracing():
            with leanops.fused_tracing():
                look()
            look()
            other = threading.Thread(target=look)
            other.start()
            other.join()
            assert_same(converted(x), stock(x))
            recorded(tracer, converted, torch.randn(2, 5, 9))

    with pytest.raises(RuntimeError, match="9"):
        fail()
    look()
    assert seen == [True, True, False, False]
    assert all(now is before for now, before in zip(converted.parameters(), parameters, strict=True))
    assert_same(converted(x), stock(x))


LOAD = """
import torch, leanops, torchscript_names
torchscript_names.restore()
inputs, expected = torch.load("call.pt")
for program in torch.jit.load("traced.pt"), torch.export.load("exported.pt2").module():
    torch.testing.assert_close(program(*inputs), expected)
"""


@pytest.mark.slow
def test_saved_programs_run_in_a_new_process(tmp_path):
    stock, converted = pair("bert")
    example, inputs = stock.inputs(2, 7), stock.inputs(3, 11)
    shapes = [[{0: Dim("batch"), 1: Dim("length", max=512)}] * 2]
    with leanops.fused_tracing():
        torch.jit.trace(converted, example, check_trace=False).save(tmp_path / "traced.pt")
        exported = torch.export.export(converted, example, dynamic_shapes=tuple(map(tuple, shapes)))
    assert "leanops.bias_dropout_add_norm" in str(exported.graph)
    torch.export.save(exported, tmp_path / "exported.pt2")
    torch.save((inputs, stock(*inputs).detach()), tmp_path / "call.pt")
    run_python("-c", LOAD, cwd=tmp_path)
