"""A patch, hook or flag that changes a stock model changes the converted one in the same way, whenever it comes."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import leanops
import own_models
from model_table import MODELS, assert_same, each, output_of, results_of
from own_models import halved

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


@pytest.mark.slow
@each("gpt2", "post_norm", "pre_norm")
def test_a_later_patch_of_any_class_or_function_takes_effect(row):
    stock, converted = row.pair()
    arguments = row.arguments()
    classes = {type(module) for module in stock.modules() if type(module).forward is not nn.Module.forward}
    patches = [*((cls, "forward") for cls in classes), (nn.TransformerEncoderLayer, "_sa_block")]
    patches += [(F, name) for name in ("linear", "layer_norm", "dropout", "scaled_dot_product_attention")]
    for owner, name in patches:
        with halved(owner, name):
            assert_same(*({f"{owner.__name__}.{name}": output_of(model, arguments)} for model in (converted, stock)))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "patch",
    [
        lambda layer: halved(layer, "_ff_block"),
        lambda _: halved(nn.MultiheadAttention, "forward"),
        lambda _: halved(nn.Dropout, "forward"),
        lambda _: halved(F, "dropout"),
        lambda _: halved(F, "layer_norm"),
    ],
    ids=["instance", "attention", "Dropout", "F.dropout", "F.layer_norm"],
)
def test_patched_code_runs_once_and_still_drops_by_our_masks(patch, when, monkeypatch):
    class Model(own_models.Net):
        def forward(self, x):
            return F.layer_norm(super().forward(x), x.shape[-1:])

    stock = Model().double()
    stock.blocks[0] = nn.TransformerEncoderLayer(own_models.WIDTH, 2, 8, 0.25, batch_first=True).double()
    model = copy.deepcopy(stock)
    if when == "after":
        leanops.convert(model)
    with patch(model.blocks[0]):
        actual = own_models.results(leanops.convert(model) if when == "before" else model, own_models.batch())
    own_models.give_torch_our_masks(monkeypatch)
    with patch(stock.blocks[0]):
        assert_close(actual, own_models.results(stock, own_models.batch()))


@each("bert", "post_norm")
def test_the_training_flag_of_one_attention_module_takes_effect(row, device, monkeypatch):
    stock, converted = (model.eval() for model in row.pair(0.1, device, portable=device == "cuda"))
    name = next(name for name, module in converted.named_modules() if hasattr(module, "sdpa"))
    for model in (stock, converted):
        model.get_submodule(name).training = True
    actual = results_of(converted, row.arguments(device))
    own_models.give_torch_our_masks(monkeypatch)
    assert_same(actual, results_of(stock, row.arguments(device)))


def test_eager_attention_in_a_fused_block_drops_by_our_mask():
    row = MODELS["gpt2"]
    _, converted = row.pair(0.1)
    expected = results_of(converted, row.arguments())
    converted.set_attn_implementation("eager")
    assert_same(results_of(converted, row.arguments()), expected)


@each("bert", "gpt2", "pre_norm")
@pytest.mark.parametrize("hooked", ["forward", "backward"])
def test_hooks_may_come_or_go_between_a_checkpoints_forward_and_backward(row, hooked):
    _, model = row.pair(0.1)
    arguments = row.arguments() | ({} if row.name == "pre_norm" else {"use_cache": False})
    expected = results_of(model, arguments)
    with contextlib.ExitStack() as hooks:

        def hook_all():
            for module in model.modules():
                hooks.enter_context(module.register_forward_hook(lambda *_: None))

        def call(**arguments):
            if hooked == "forward":
                hook_all()
            output = torch.utils.checkpoint.checkpoint(output_of, model, arguments, use_reentrant=False)
            hooks.close() if hooked == "forward" else hook_all()
            return output

        assert_same(results_of(model, arguments, call), expected)
