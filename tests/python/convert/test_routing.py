"""After `convert`, the dropout functions that a module's own code calls are leanops'."""

import copy
import functools
import inspect
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import has_torch_function
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import leanops
from leanops._convert.capture import runner
from own_models import BATCH, LENGTH, WIDTH, Block, Calls, Net, batch, give_torch_our_masks, pair, results, warnings_in


def is_under_a_mode():
    return has_torch_function((torch.empty(0),))


def test_functions_drop_at_the_same_places_and_rates(device, monkeypatch, caplog):
    stock, converted = pair(Net(), device, portable=True)
    assert not warnings_in(caplog)
    for model in (stock, converted):
        model.blocks[1].dropout = 0.4
    actual = results(converted, batch(device))
    assert_close(results(converted.eval(), batch(device)), results(stock.eval(), batch(device)))
    give_torch_our_masks(monkeypatch)
    assert_close(actual, results(stock.train(), batch(device)))


def test_the_model_keeps_its_modules_names_and_signature():
    stock, converted = pair(Net())
    assert (repr(converted), str(type(converted))) == (repr(stock), str(type(stock)))
    assert isinstance(converted, Net)
    assert inspect.signature(converted.forward) == inspect.signature(stock.forward)
    assert list(converted.state_dict()) == list(stock.state_dict())


def imports_late(x):
    from torch.nn.functional import dropout

    return dropout(x, 0.25)


class Processor:
    def __call__(self, x):
        return self.finish(x)

    def finish(self, x):
        return F.dropout(x, 0.25)


TABLE = {"drop": lambda x: F.dropout(x, 0.25)}
SPELLINGS = {
    "partial": functools.partial(F.dropout, p=0.25),
    "builtin": lambda x: torch.dropout(x, 0.25, True),
    "in_place": lambda x: F.dropout(x.clone(), 0.25, inplace=True),
    "builtin_in_place": lambda x: torch.dropout_(x.clone(), p=0.25, train=True),
    "late_import": imports_late,
    "table": lambda x: TABLE["drop"](x),
    "default": lambda x, drop=F.dropout: drop(x, 0.25),
    "object": Processor(),
    "fresh_module": lambda x: nn.Dropout(0.25)(x),
}


@pytest.mark.parametrize("function", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("training", [True, False])
def test_each_way_to_reach_a_function_is_routed_and_one_that_always_drops_in_eval_too(function, training):
    model = leanops.convert(Calls(function)).train(training)
    assert_close(results(model, batch()), results(model, batch(), lambda x: leanops.dropout(x, 0.25)))


def test_a_base_classs_code_and_a_method_that_is_called_directly_are_routed(monkeypatch):
    class Derived(Block):
        def forward(self, x):
            return super().forward(x) + super().mix(x)

    stock, converted = pair(Derived())
    actual = [results(converted, batch(), call) for call in (converted, converted.forward, converted.mix)]
    give_torch_our_masks(monkeypatch)
    assert_close(actual, [results(stock, batch(), call) for call in (stock, stock.forward, stock.mix)])


@pytest.mark.parametrize(
    ("cls", "shape", "shared"),
    [
        (nn.Dropout1d, (4, 9, 3), (2,)),
        (nn.Dropout1d, (9, 3), (1,)),
        (nn.Dropout2d, (4, 9, 3, 2), (2, 3)),
        (nn.Dropout3d, (4, 9, 3, 2, 2), (2, 3, 4)),
        (nn.Dropout3d, (9, 3, 2, 2), (1, 2, 3)),
        (nn.AlphaDropout, (4, 9, 3), ()),
        (nn.FeatureAlphaDropout, (4, 9, 3), (2,)),
    ],
)
def test_other_dropouts_give_torchs_values_under_our_mask(cls, shape, shared, device):
    stock, converted = pair(cls(0.3), device, portable=True)
    x = torch.randn(shape, dtype=torch.float64, device=device)
    # Torch gives an element one of two values, of which the dropped one does not depend on it.
    samples = torch.stack([stock(x) for _ in range(60)])
    dropped = stock(torch.full((20, 20, *shape[2:]), 99.0).double()).min()
    kept = samples.gather(0, (samples - dropped).abs().argmax(0, keepdim=True))[0]
    torch.manual_seed(2)
    mask = leanops.dropout_mask(shape, 0.3, leanops.new_key(), shared_dims=shared).to(device)
    assert_close(results(converted, x)[0], kept.where(mask, dropped.item()))
    assert torch.equal(converted.eval()(x), x)


def test_a_call_that_the_ops_do_not_support_is_torchs_and_a_portable_model_says_so_once(caplog):
    stock, converted = pair(Calls(lambda x: F.dropout(x, torch.tensor(0.5))), portable=True)
    for _ in range(2):
        assert_close(results(converted, batch()), results(stock, batch()))
    assert ["Calls calls dropout with arguments that" in each for each in warnings_in(caplog)] == [True]
    with pytest.raises(ValueError, match="dropout probability has to be between"):
        leanops.convert(Calls(lambda x: F.dropout(x, 1.5)))(batch())


PADDING = torch.arange(5) >= 5 - torch.arange(BATCH)[:, None]
HIDDEN = torch.ones(LENGTH, 5, dtype=torch.bool).triu(1)
FORMS = {
    "packed": {},
    "kdim": {"kdim": 3, "vdim": 5, "batch_first": True},
    "extra_keys": {"add_bias_kv": True, "add_zero_attn": True},
}
CALLS = {
    "weights": {"key_padding_mask": PADDING, "attn_mask": HIDDEN},
    "weights_by_head": {"average_attn_weights": False, "attn_mask": HIDDEN, "is_causal": True},
    "no_weights": {"need_weights": False, "key_padding_mask": PADDING},
    "causal": {"need_weights": False, "attn_mask": HIDDEN, "is_causal": True},
    "unbatched": {},
}


class OwnAttention(nn.MultiheadAttention):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


@pytest.mark.parametrize("options", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("kind", ["stock", "subclass", "scripted"])
def test_multihead_attention_drops_by_our_mask_in_every_form(options, kind, device, monkeypatch):
    monkeypatch.setattr(runner, "MOST_CAPTURES", 1)  # The subclass is a block, and its other calls are only routed.
    stock = (OwnAttention if kind == "subclass" else nn.MultiheadAttention)(WIDTH, 2, 0.25, **options)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    stock, converted = pair(stock, device, portable=True)
    converted = torch.jit.script(converted) if kind == "scripted" else converted
    key, value = (torch.randn(BATCH, 5, width).to(device, torch.float64) for width in (stock.kdim, stock.vdim))

    def call(model, name, x):
        inputs = [
            each[0] if name == "unbatched" else each.movedim(0, 1 - stock.batch_first) for each in (x, key, value)
        ]
        given = {name: each.to(device) if torch.is_tensor(each) else each for name, each in CALLS[name].items()}
        return torch.cat([each.flatten() for each in model(*inputs, **given) if each is not None])

    def all_results(model):
        return {name: results(model, batch(device), functools.partial(call, model, name)) for name in CALLS}

    actual = all_results(converted)
    give_torch_our_masks(monkeypatch)
    assert_close(actual, all_results(stock))


class Checkpointed(nn.Module):
    """Calls dropout in closures that `wrap` may checkpoint, one inside the other."""

    def __init__(self, finish=lambda x: x):
        super().__init__()
        self.block, self.finish, self.checkpoint = Block(), finish, lambda function, x: function(x)

    def forward(self, x):
        def inner(x):
            return self.finish(F.dropout(x.sin(), 0.25, self.training).sin())

        def outer(x):
            return F.dropout(self.checkpoint(inner, self.block(x)), 0.5, self.training).sin()

        return self.checkpoint(outer, x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_recomputation_of_a_closure_gets_the_same_masks(reentrant, device):
    _, model = pair(Checkpointed(), device)
    leanops.distributed.shard_batch(model, 1, 2)
    expected = results(model, batch(device))
    model.checkpoint = functools.partial(checkpoint, use_reentrant=reentrant)
    assert_close(results(model, batch(device)), expected)
    assert_close(results(model, batch(device), lambda x: checkpoint(model, x, use_reentrant=reentrant)), expected)


class OwnCheckpoint(torch.autograd.Function):
    """As other libraries write it."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x, ctx.state = function, x.detach().requires_grad_(), torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            return None, *torch.autograd.grad(ctx.function(ctx.x), ctx.x, grad)


def test_a_checkpoint_that_cannot_be_followed_keeps_torchs_mask_both_times(caplog):
    model = leanops.convert(Calls(lambda x: OwnCheckpoint.apply(lambda x: F.dropout(x), x)), portable=True)
    output, gradient = results(model, batch())
    assert torch.equal(output == 0, gradient == 0)
    assert "checkpoint or an autograd Function that leanops cannot follow" in warnings_in(caplog)[0]


def test_a_compiled_function_inside_an_eager_checkpoint_gets_one_mask():
    compiled = torch.compile(lambda x: F.dropout(x), backend="eager")

    class Model(nn.Module):
        def forward(self, x):
            return checkpoint(compiled, x, use_reentrant=True)

    output, gradient = results(leanops.convert(Model()), batch())
    assert torch.equal(output == 0, gradient == 0)


@pytest.mark.slow
@pytest.mark.parametrize("breaks", [False, True])
def test_compiling_keeps_eagers_masks_and_adds_no_graph_break(breaks):
    def finish(x):
        if breaks:
            torch._dynamo.graph_break()
        return x

    class Model(Net):
        def forward(self, x):
            x = checkpoint(lambda x: F.dropout(x.sin(), 0.25, self.training), x, use_reentrant=False)
            x = x * torch.rand(x.size(0), 1, 1, dtype=x.dtype)
            return super().forward(finish(x))

    class Stack(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    _, model = pair(Stack(Model()) if not breaks else Model())
    leanops.distributed.shard_batch(model, 1, 2)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=not breaks, backend="aot_eager")
    assert_close(results(model, batch(), compiled), results(model, batch()))
    assert not is_under_a_mode()


@pytest.mark.parametrize("form", ["export", "strict_export", "trace"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_an_export_or_a_trace_has_eagers_masks(form):
    _, model = pair(Block())
    if form == "trace":
        program = torch.jit.trace(model, batch(), check_trace=False)
    else:
        program = torch.export.export(model, (batch(),), strict=form == "strict_export").module()
    assert_close(results(program, batch())[:2], results(model, batch())[:2])


def test_a_routed_model_still_scripts_and_says_that_its_masks_are_then_torchs(caplog):
    drop = F.dropout

    class Model(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x)
            return drop(x, 0.5, self.training)

    stock, converted = pair(Model(nn.Dropout1d(0.25), nn.Linear(WIDTH, WIDTH)), portable=True)
    expected, file = results(converted, batch()), io.BytesIO()
    torch.jit.save(torch.jit.script(converted), file)
    script = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_close(results(script, batch()), results(stock, batch()))
    assert "in TorchScript, Model drops with torch's masks" in caplog.text
    assert_close(results(converted, batch()), expected)
    leanops.distributed.shard_batch(script, 0, 2)
    assert "Model may call dropout in TorchScript" in caplog.text


def test_a_routed_model_still_traces_symbolically_and_a_graph_is_reported(caplog):
    stock, converted = pair(nn.Sequential(Calls(lambda x: F.dropout(x, 0.25)), nn.Dropout1d(0.0)))
    graph = torch.fx.symbolic_trace(converted)
    assert_close(results(graph, batch()), results(stock, batch()))
    leanops.convert(graph)
    assert "because it is a torch.fx graph" in warnings_in(caplog)[0]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_routed_and_has_its_own_part_of_the_batch(duplicate):
    _, model = pair(Net())
    leanops.distributed.shard_batch(model, 1, 2)
    twin, expected = duplicate(model), results(model, batch())
    leanops.distributed.shard_batch(model, 0, 1)
    assert_close(results(twin, batch()), expected)
    assert not torch.equal(results(model, batch())[0], expected[0])


def test_a_parametrised_module_is_routed_and_its_parametrisation_can_be_removed():
    _, converted = pair(Block())
    model = leanops.restore(copy.deepcopy(converted))
    model.scale = nn.Parameter(torch.ones(2, 2))
    nn.utils.parametrize.register_parametrization(model, "scale", nn.Identity())
    assert_close(results(leanops.convert(model), batch()), results(converted, batch()))
    nn.utils.parametrize.remove_parametrizations(model, "scale")
    assert_close(results(model, batch()), results(converted, batch()))


def test_the_mode_is_on_only_where_and_while_a_modules_own_code_may_drop():
    seen = {}

    def note(name):
        return Calls(lambda x: (seen.__setitem__(name, is_under_a_mode()), x)[1])

    model = Net()
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, activation=note("fused block"))
    model.blocks = nn.Sequential(layer, Block())
    model.blocks[1].linear = note("routed block")
    _, model = pair(nn.Sequential(note("outside"), model))
    model(batch())
    assert seen == {"outside": False, "fused block": False, "routed block": True}
    model.eval()(batch())
    assert not any(seen.values())
    model[1].dropout = model[1].blocks[1].dropout = 0.0
    model.train()(batch())
    assert not any(seen.values())


def test_one_rate_of_zero_does_not_switch_off_another():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout, self.ratio = 0.0, 0.25

        def forward(self, x):
            if self.dropout > 0:
                x = F.dropout(x, self.dropout, self.training)
            return F.dropout(x, self.ratio, self.training)

    model = leanops.convert(Model())
    assert_close(results(model, batch()), results(model, batch(), lambda x: leanops.dropout(x, 0.25)))


def test_an_exception_leaves_no_mode_behind():
    _, model = pair(Net())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(batch()[..., :4])
    assert not is_under_a_mode()


def test_threads_do_not_see_each_others_mode():
    inside, checked = threading.Event(), threading.Event()

    def wait(x):
        inside.set()
        assert checked.wait(30)
        return F.dropout(x)

    model = leanops.convert(Calls(wait))
    with ThreadPoolExecutor(1) as pool:
        torch.manual_seed(2)
        output = pool.submit(model, batch())
        assert inside.wait(30)
        is_clean = not is_under_a_mode()
        checked.set()
    assert is_clean
    torch.manual_seed(2)
    assert torch.equal(output.result(), leanops.dropout(batch()))


@pytest.mark.parametrize("cls", [nn.MultiheadAttention, OwnAttention])
def test_multihead_attention_with_weights_compiles_with_eagers_masks(cls):
    _, model = pair(cls(WIDTH, 2, 0.25, add_bias_kv=True))
    torch.compiler.reset()
    calls = [lambda x: model(x, x, x)[1]]
    calls.append(torch.compile(calls[0], fullgraph=True, backend="eager"))
    assert_close(*(results(model, batch(), call) for call in calls))
