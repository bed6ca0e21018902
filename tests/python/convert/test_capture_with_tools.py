"""torch's transforms, compilers and exporters work on a model whose blocks have graphs."""

import copy
import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import leanops
from captured_blocks import assert_as_stock, is_fused, stack, with_step
from own_models import batch, results, warnings_in
from programs import run_python


def gradient_penalty(model, x):
    return torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0]


def test_second_derivatives_go_through_a_graph():
    assert_as_stock(*stack(), call=gradient_penalty)


class AroundAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = torch.nn.LayerNorm(16), torch.nn.MultiheadAttention(16, 2)

    def forward(self, x):
        return x + self.attention(*[self.norm(x)] * 3, need_weights=False)[0]


def test_a_block_around_torchs_attention_module_is_fused():
    stock, x = AroundAttention(), torch.randn(5, 3, 16)
    model = leanops.convert(copy.deepcopy(stock))
    assert_close(model(x), stock(x))
    assert {line.kind for line in leanops.explain(model, x).fused} >= {"AroundAttention"}


def test_function_transforms_and_forward_derivatives_give_the_stock_results(caplog):
    def derivatives(model):
        x, weights = batch(), dict(model.named_parameters())
        model(x)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent

        def loss(weights, x):
            return torch.func.functional_call(model, weights, x).sin().sum()

        halves = {name: weight / 2 for name, weight in weights.items()}
        return tangent, torch.vmap(torch.func.grad(loss), (None, 0))(weights, x), loss(halves, x), model(x)

    assert_close(*(derivatives(model.eval()) for model in stack()))
    assert not warnings_in(caplog)


def scripted(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


TOOLS = {
    "compile": lambda model, x: torch.compile(lambda x: model(x), backend="eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict_export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "make_fx": lambda model, x: make_fx(model)(x.requires_grad_()),
    "script": scripted,
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.parametrize("name", TOOLS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_users_own_tools_get_the_routed_code_after_a_first_call(name, captures, caplog):
    _, model = stack()
    for layer in model if name in ("script", "symbolic_trace") else ():
        layer.p = 0.0  # These record torch's function.
    expected = results(model, batch())
    captures.reset_mock()
    program = TOOLS[name](model, batch())
    assert_close(results(model, batch(), program)[:2], expected[:2])
    assert "linear_then_norm" not in str(getattr(program, "graph", ""))
    assert not (captures.called or warnings_in(caplog))
    assert is_fused(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_block_exports_to_onnx_after_a_first_call():
    pytest.importorskip("onnxscript", reason="torch's exporter needs onnxscript")
    stock, model = (each.float().eval() for each in stack())
    x = batch().float()
    model(x)
    graph = torch.onnx.export(model, (x,), verbose=False).model_proto
    (output,) = pytest.importorskip("onnx.reference").ReferenceEvaluator(graph).run(None, {"input": x.numpy()})
    assert_close(torch.from_numpy(output), stock(x), atol=1e-4, rtol=1e-4)


def test_a_stance_of_the_users_stops_captures_only_while_it_lasts(caplog):
    stock, model = stack(with_step(lambda self, x: x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_stock(stock, model)
    assert is_fused(model)
    assert not warnings_in(caplog)


UNNOTICED = """
import logging, threading, torch, leanops
from leanops._convert.capture import runner
from torch.utils.checkpoint import checkpoint

logging.getLogger("leanops").addFilter(lambda record: 1 / (record.levelno < logging.WARNING))
runner.MOST_CAPTURES = 2
model = leanops.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()))
x, settings = torch.ones(3, 4), torch._dynamo.config.get_config_copy()
first = threading.Thread(target=model, args=(x,))
first.start()
first.join()
for _ in range(3):
    y = checkpoint(model, x, use_reentrant=False)
    assert "leanops" in y.grad_fn.name(), y.grad_fn
    torch.compiler.reset()
    y.sum().backward()
assert torch._dynamo.config.get_config_copy() == settings
assert torch.distributions.Distribution._validate_args
torch.compile(lambda x: x + 1, backend="eager")(x)
assert not torch.distributions.Distribution._validate_args
"""


@pytest.mark.slow
def test_capturing_leaves_torch_as_it_was_and_outlives_its_thread_and_a_reset():
    run_python("-c", UNNOTICED)
