"""torch's tools that watch ops see ours as they see its own."""

import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import flop_counter
from torch.utils.flop_counter import FlopCounterMode

import leanops
from agreement import step
from op_table import KEY, ONE_OF_EACH, ROWS, P, each


def flops_of(function, *args):
    """The count, and the function's result."""
    with FlopCounterMode(display=False) as counter:
        result = function(*args)
    return counter.get_total_flops(), result


@pytest.mark.parametrize("key_heads", [6, 2, 1])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_counts_as_torchs_fused_kernels_do(key_heads, is_causal, device):
    query, key, value = (2, 6, 5, 8), (2, 6, 7, 8), (2, 6, 7, 4)
    shapes = query, (2, key_heads, 7, 8), (2, key_heads, 7, 4)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    options = {"enable_gqa": True, "dropout_key": torch.tensor(KEY)}
    forward, output = flops_of(lambda: leanops.scaled_dot_product_attention(*inputs, None, P, is_causal, **options))
    assert forward == flop_counter.sdpa_flop_count(query, key, value)
    backward, _ = flops_of(output.sum().backward)
    assert backward == flop_counter.sdpa_backward_flop_count(output.shape, query, key, value)


@pytest.mark.parametrize("batch", [(), (3,), (2, 3, 4)], ids=str)
def test_attention_of_any_rank_counts_as_its_two_matmuls(batch):
    x = torch.randn(*batch, 5, 8)
    assert flops_of(leanops.scaled_dot_product_attention, x, x, x, None, P)[0] == flops_of(lambda: x @ x.mT @ x)[0]


@each([row for row in ONE_OF_EACH if not row.factors])
def test_ops_without_a_matmul_count_nothing(row):
    inputs = row.sample(requires_grad=True)
    assert flops_of(lambda: row(*inputs)[0].sum().backward())[0] == 0


@each([row for row in ROWS if row.op in ("linear", "lora_linear")])
def test_linear_counts_as_torchs_does(row, device):
    inputs = row.sample(device=device)
    assert flops_of(step, row, inputs)[0] == flops_of(step, row.keyed().stock, inputs)[0] > 0


def test_a_converted_layer_counts_as_the_stock_one():
    stock = torch.nn.TransformerEncoderLayer(16, 2, 32, P, batch_first=True)
    converted, x = leanops.convert(copy.deepcopy(stock)), torch.randn(3, 5, 16)
    with sdpa_kernel(SDPBackend.MATH):
        assert flops_of(converted, x)[0] == flops_of(stock, x)[0] > 0


def test_the_compilers_estimates_count_attention():
    from torch._functorch.partitioners import estimate_runtime
    from torch._inductor.fx_utils import count_flops_fx
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.randn(2, 3, 5, 8)
    graph = make_fx(lambda x: leanops.scaled_dot_product_attention(x, x, x, None, P), tracing_mode="fake")(x).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.leanops._scaled_dot_product_attention.default)
    expected = flop_counter.sdpa_flop_count(x.shape, x.shape, x.shape)
    with torch._inductor.virtualized.V.set_fake_mode(node.args[0].meta["val"].fake_mode):
        assert count_flops_fx(node) == expected
    assert estimate_runtime(node) == expected


@each(ONE_OF_EACH)
def test_the_memory_tracker_sees_every_result_on_fake_tensors(row):
    with FakeTensorMode(), MemTracker() as tracker:
        inputs = [torch.empty(shape_of(row.shape)) for shape_of in row.inputs.values()]
        outputs = row(*inputs)
        total = tracker.get_tracker_snapshot()[torch.device("cpu")]["Total"]
    assert total == sum(tensor.numel() * tensor.element_size() for tensor in (*inputs, *outputs))
