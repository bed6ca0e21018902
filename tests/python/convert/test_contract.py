"""What `convert` keeps, what it leaves, and what it says."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn

import leanops
from model_table import MODELS, assert_same, each, each_family, ops_of, output_of, results_of
from own_models import FusedResidual, Residual
from programs import run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


def anatomy(model):
    return [(name, id(module), type(module), dict(vars(module)).keys()) for name, module in model.named_modules()]


def test_any_model_gets_its_dropouts_converted_in_place(report):
    shared = nn.Dropout(0.25, inplace=True)
    model = nn.Sequential(nn.Linear(3, 3), shared, nn.Sequential(shared, nn.Dropout(0).eval(), nn.Dropout2d(0.5)))
    assert leanops.convert(model, portable=True) is model
    assert model[1] is model[2][0] is shared
    assert [type(module) for module in model[2]] == [nn.Dropout, nn.Dropout, nn.Dropout2d]
    assert "leanops::_dropout_" in ops_of(shared, {"input": torch.ones(3)})
    assert "INFO leanops.convert: routed the dropout of Dropout2d (model.2.2)" in report()
    assert (shared.p, shared.inplace, shared.portable, shared.training) == (0.25, True, True, True)
    assert not model[2][1].training
    assert "INFO leanops.convert: swapped Dropout (model.1 and 1 more)" in report()
    assert "leanops::_dropout" in ops_of(leanops.convert(nn.Dropout()), {"input": torch.ones(3)})
    assert report().count("found no block to fuse") == 1


def test_it_reports_each_kind_of_block_once_at_its_first_call(report):
    row = MODELS["bert"]
    _, model = row.pair(0.1)
    assert "fused" not in report()
    for _ in range(2):
        output_of(model, row.arguments())
    fused = re.findall(r"INFO leanops.convert: fused (\w+): (.*) \((.*)\)", report())
    assert [kind for kind, _, _ in fused] == ["BertEmbeddings", "BertLayer", "BertPooler"]
    assert "GEMM + bias + dropout + residual + layer norm" in fused[1][1]
    assert fused[1][2] == "model.encoder.layer.0 and 1 more"
    assert "WARNING" not in report()


@each_family
def test_parameters_and_modules_stay_the_same_objects_under_the_same_names(row):
    model = row.stock(0.1).eval()
    parameters, modules, keys = list(model.named_parameters()), dict(model.named_modules()), list(model.state_dict())
    names = [type(module).__name__ for module in modules.values()]
    leanops.convert(model)
    assert [(name, id(x)) for name, x in model.named_parameters()] == [(name, id(x)) for name, x in parameters]
    assert list(model.state_dict()) == keys
    assert all(model.get_submodule(name) is module for name, module in modules.items())
    assert [type(module).__name__ for module in modules.values()] == names
    assert not any(module.training for module in model.modules())


@each("gpt2", "post_norm")
def test_an_optimiser_made_earlier_trains_the_converted_model(row):
    stock = row.stock()
    model = copy.deepcopy(stock)
    optimisers = [torch.optim.SGD(each.parameters(), 0.01, momentum=0.9) for each in (stock, model)]
    for step in range(3):
        if step == 1:
            leanops.convert(model)
        for trained, optimiser in zip((stock, model), optimisers, strict=True):
            results_of(trained, row.arguments())
            optimiser.step()
    assert_same(model.state_dict(), stock.state_dict())


@each("bert", "roberta", "distilbert", "gpt2", "vit", "t5")
def test_checkpoints_go_both_ways(row, tmp_path):
    stock, converted = (model.eval() for model in row.pair(0.1, dtype=torch.float32))
    for model, name in ((stock, "stock"), (converted, "converted")):
        model.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "converted" / file).read_bytes() == (tmp_path / "stock" / file).read_bytes()
    loaded = type(stock).from_pretrained(tmp_path / "converted")
    other = leanops.convert(row.stock(dtype=torch.float32)).eval()
    other.load_state_dict(loaded.state_dict())
    assert_same(other.state_dict(), stock.state_dict())


def test_a_model_that_shares_the_config_is_not_affected():
    row = MODELS["bert"]
    model = row.stock(0.1)
    other = type(model)(model.config).double()
    before, expected = anatomy(other), results_of(other, row.arguments())
    leanops.convert(model)
    assert (anatomy(other), other.config._attn_implementation) == (before, "sdpa")
    assert not [op for op in ops_of(other, row.arguments()) if op.startswith("leanops")]
    torch.testing.assert_close(results_of(other, row.arguments()), expected, rtol=0, atol=0)


@each_family
def test_converting_twice_changes_nothing(row, report):
    _, converted = row.pair(0.1)
    before = anatomy(converted)
    leanops.convert(converted)
    assert anatomy(converted) == before
    assert report().endswith("found nothing to convert")


@each_family
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_converted_and_has_its_own_parameters(row, duplicate):
    _, converted = row.pair(0.1)
    twin, expected = duplicate(converted), results_of(converted, row.arguments())
    for parameter in converted.parameters():
        nn.init.zeros_(parameter)
    torch.testing.assert_close(results_of(twin, row.arguments()), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_importing_and_converting_do_without_transformers():
    run_python(
        "-c",
        "import sys, torch, leanops\n"
        "leanops.convert(torch.nn.TransformerDecoderLayer(8, 2))\n"
        "assert 'transformers' not in sys.modules",
    )


@each("gpt2", "post_norm", "pre_norm")
def test_a_hook_on_any_module_sees_and_changes_what_it_does_in_the_stock_model(row):
    """One kind of module at a time, so that its neighbours are still fused."""
    stock, converted = row.pair()
    kinds = {re.sub(r"(layer|layers|h|block)\.\d", r"\1", name, count=1): name for name, _ in stock.named_modules()}

    def hooked(model, name):
        seen = []

        def hook(module, inputs, output):
            first = output[0] if isinstance(output, tuple) else output
            if not isinstance(first, torch.Tensor):
                return None
            seen.append(first)
            return (first * 2, *output[1:]) if isinstance(output, tuple) else first * 2

        with model.get_submodule(name).register_forward_hook(hook):
            return output_of(model, row.arguments()), seen

    for name in kinds.values():
        assert_same({name: hooked(converted, name)}, {name: hooked(stock, name)})


def test_hooks_on_every_module_leave_the_masks_as_they_were():
    for row in (MODELS["gpt2"], MODELS["t5"], MODELS["pre_norm"]):
        _, converted = row.pair(0.1)
        expected, called = results_of(converted, row.arguments()), set()
        with nn.modules.module.register_module_forward_pre_hook(lambda module, _, called=called: called.add(module)):
            assert_same(results_of(converted, row.arguments()), expected)
        assert {module for module in converted.modules() if type(module) in (nn.Linear, nn.LayerNorm)} <= called


class Rounded(torch.Tensor):
    """A weight that is quantised as torchao does it, by a tensor subclass."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            x, weight, bias = args
            return function(x, weight.as_subclass(torch.Tensor).round(decimals=1), bias.round(decimals=1))
        return super().__torch_function__(function, types, args, kwargs)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def quantise(linear):
    linear.weight = nn.Parameter(linear.weight.detach().as_subclass(Rounded), requires_grad=False)


def replace_forward(linear):
    linear.forward = lambda x: 2 * nn.Linear.forward(linear, x)


CHANGES = {
    "pre_hook": (lambda linear: linear.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2), "it has hooks"),
    "backward_hook": (lambda linear: linear.register_full_backward_hook(lambda _, x, __: (x[0] * 2,)), "it has hooks"),
    "forward": (replace_forward, "it has hooks"),
    "quantised": (quantise, "its weight is a Rounded"),
    "subclass": (lambda linear: setattr(linear, "__class__", Doubling), "it is a test_contract.Doubling"),
    "parametrised": (nn.utils.parametrizations.weight_norm, "it is a torch.nn.utils.parametrize"),
}


@pytest.mark.parametrize(("change", "reason"), CHANGES.values(), ids=CHANGES)
def test_a_linear_that_is_not_fusible_is_left_working_and_reported(change, reason, report):
    row, name = MODELS["post_norm"], "decoder.layers.0.linear2"
    stock = row.stock()
    model = copy.deepcopy(stock)
    for changed in (stock, model):
        change(changed.get_submodule(name))
    leanops.convert(model)
    block, _, part = name.rpartition(".")
    assert re.search(rf"WARNING .*{part}.* {reason}.*\(model.{block}\)", report())
    assert_same(results_of(model, row.arguments()), results_of(stock, row.arguments()))


@pytest.mark.parametrize("name", CHANGES)
def test_such_a_linear_in_a_captured_block_works_and_is_reported_unless_it_is_fused(name, report):
    row = MODELS["bert"]
    stock, model = row.pair()
    for changed in (stock, model):
        CHANGES[name][0](changed.encoder.layer[1].output.dense)
    assert_same(results_of(model, row.arguments()), results_of(stock, row.arguments()))
    warned = re.findall(r"WARNING .* did not fuse BertLayer as a whole, because its output\.dense", report())
    assert len(warned) == report().count("WARNING") == (name not in ("subclass", "parametrised"))


def test_an_activation_that_has_no_kernel_is_left_working_and_explained():
    row = MODELS["gpt2"]
    stock = row.stock()
    stock.transformer.h[0].mlp.act = nn.Mish()
    converted = leanops.convert(copy.deepcopy(stock))
    assert "1 x GPT2Block: activation, because it is not ReLU" in str(leanops.explain(converted, **row.arguments()))
    assert_same(results_of(converted, row.arguments()), results_of(stock, row.arguments()))


def test_eager_attention_stays_eager_and_is_fused_while_nobody_reads_its_weights():
    row = MODELS["gpt2"]
    model = row.stock(0.1)
    model.set_attn_implementation("eager")
    report = leanops.explain(leanops.convert(model), **row.arguments())
    assert model.config._attn_implementation == "eager"
    assert [line.calls for line in report.fused if line.what == "attention"] == [2]


@pytest.mark.parametrize(
    ("rule", "p", "error"),
    [
        (lambda _: 1 / 0, 0.5, ZeroDivisionError),
        (lambda _: nn.Linear, 0.5, TypeError),
        (lambda _: FusedResidual, 1.5, ValueError),
    ],
    ids=["rule_raises", "wrong_class", "bad_rate"],
)
def test_a_failure_leaves_the_model_untouched(rule, p, error):
    leanops.register_rule(Residual, rule)
    model = nn.ModuleList([MODELS["bert"].stock(0.1), Residual()])
    model[1].dropout.p = p
    before = anatomy(model)
    with pytest.raises(error):
        leanops.convert(model)
    assert anatomy(model) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: leanops.convert({}), "convert: model must be a torch.nn.Module, but got dict"),
        (lambda: leanops.register_rule(Residual(), print), "register_rule: cls must be a subclass of torch.nn.Module"),
        (lambda: leanops.register_rule(Residual, "fuse"), "register_rule: rule must be callable, but got 'fuse'"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()
