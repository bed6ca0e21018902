"""Converted models under torch's compilers, exporters and tracers."""

import copy
import io

import pytest
import torch
import torch._inductor.config
from torch import nn

import leanops
from model_table import MODELS, assert_same, each, ops_of, output_of, results_of
from subjects import QUICK_INDUCTOR

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor", "ignore:.*torch.jit.*deprecated")


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("traced_in_training", [False, True])
def test_a_symbolic_trace_follows_train_and_eval(portable, traced_in_training):
    model, x = leanops.convert(nn.Sequential(nn.Dropout(0.25)), portable=portable), torch.randn(8, 32)
    traced = torch.fx.symbolic_trace(model.train(traced_in_training))
    assert torch.equal(traced.eval()(x), x)
    assert_same(results_of(traced.train(), {"input": x.requires_grad_()}), results_of(model.train(), {"input": x}))


@pytest.mark.slow
@each("bert", "gpt2", "vit", "t5", "pre_norm")
def test_compiles_to_one_graph_with_eagers_masks(row):
    _, converted = row.pair(0.1)
    arguments = row.arguments()
    # Without these the stock models break the graph: torch's decoder reads its mask, and T5's cache copies a config.
    arguments |= {"pre_norm": {"tgt_is_causal": True}, "t5": {"use_cache": False}}.get(row.name, {})
    # A reset would drop the blocks' graphs too.
    compiled = torch.compile(lambda **arguments: converted(**arguments), fullgraph=True, backend="aot_eager")
    actual, expected = results_of(converted, arguments, call=compiled), results_of(converted, arguments)
    torch.testing.assert_close({name: actual[name] for name in expected}, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@each("gpt2")
def test_inductor_gives_eagers_loss_and_gradients(row, device):
    _, converted = row.pair(0.1, device, torch.float32)
    arguments = row.arguments(device)
    del converted.transformer.h[1:]  # Inductor takes its time over each layer.
    converted.loss_type = "ForCausalLM"  # Without it the stock model logs a warning, which breaks the graph.
    arguments["labels"] = arguments["input_ids"]
    compiled = torch.compile(lambda **arguments: converted(**arguments), fullgraph=True)
    # torch's caches on disk do not notice a rebuilt library.
    with torch._functorch.config.patch(enable_autograd_cache=False), torch._inductor.config.patch(QUICK_INDUCTOR):
        actual = results_of(converted, arguments, call=compiled)
    torch.testing.assert_close(actual, results_of(converted, arguments), rtol=1e-4, atol=1e-4)


@each("post_norm", "pre_norm")
def test_torch_layers_script_save_and_load_with_the_fused_ops(row, device):
    _, converted = row.pair(0.1, device)
    arguments = row.arguments(device)
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(converted), file)
    script = torch.jit.load(io.BytesIO(file.getvalue()))
    ops = ops_of(script, arguments)
    assert ops.count("leanops::bias_dropout_add_norm") + ops.count("leanops::norm") == 7
    for training in (True, False):
        assert_same(*(results_of(model.train(training), arguments) for model in (script, converted)))
    with torch.no_grad():
        assert_same(output_of(script, arguments), output_of(converted, arguments))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_layer_takes_other_shapes():
    stock = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    trace = torch.jit.trace(leanops.convert(copy.deepcopy(stock)), torch.randn(3, 2, 8))
    x = torch.randn(5, 4, 8)
    assert_same(trace(x), stock(x))


def test_an_exported_model_holds_the_routed_ops():
    row = MODELS["bert"]
    _, converted = row.pair(0.1)
    program = torch.export.export(converted, (), row.arguments())
    assert "leanops.dropout" in str(program.graph)
    assert "leanops._" not in str(program.graph).replace("leanops._draw_key", "")
    assert_same(*(results_of(model, row.arguments())["output"] for model in (program.module(), converted)))


def test_a_script_calls_the_parts_that_are_not_fusible():
    layer = leanops.convert(nn.TransformerEncoderLayer(8, 2, 8, 0.1).double())
    layer.linear1 = nn.Sequential(layer.linear1, nn.Tanh())
    layer.linear1.weight, layer.linear1.bias = layer.linear1[0].parameters()  # Torch's own code reads these.
    arguments = {"src": torch.randn(3, 2, 8).double()}
    assert_same(results_of(torch.jit.script(layer), arguments), results_of(layer, arguments))
