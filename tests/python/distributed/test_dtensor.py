"""On DTensors the ops give what one process gives, however the operands are placed."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.checkpoint import checkpoint

import leanops
from dtensors import R, check_against_reference, mesh_of, spread, spread_inputs, whole
from op_table import KEY, PREDICTABLE, ROWS, P, named, reference_mask
from programs import run_python
from ranks import on_ranks

# Over four ranks: even shards, uneven ones, an empty one, and a width whose shards start inside a Philox block.
SHAPE = (4, 7, 5, 18)
LINES = [[R], [Shard(0)], [Shard(1)], [Shard(2)], [Shard(3)]]
SQUARES = [[Shard(0), Shard(1)], [R, Shard(2)], [Shard(2), Shard(2)], [Shard(3), Shard(1)]]
FAMILIES = ["dropout", "bias", "fused", "gelu_tanh", "layer_norm", "norm"]


def sample(name, shape=SHAPE, device="cpu"):
    (row,) = named(name)
    return row.keyed(), row.sample(shape, device=device, requires_grad=True)


# The loss needs its targets placed too, as in test_cross_entropy.py.
@pytest.mark.parametrize("name", [row.name for row in PREDICTABLE if row.elementwise and row.op != "cross_entropy"])
@on_ranks
def test_shards_join_to_the_whole(name, device):
    row, inputs = sample(name, device=device)
    for placements in LINES + SQUARES:
        # Gathering a width, or the one head of a table, is torch's work, which gloo does not do for CUDA tensors.
        gathers = ("norm" in name or row.op == "rotary") and Shard(3) in placements
        gathers |= name == "rotary_partial" and Shard(1) in placements
        if not (device == "cuda" and gathers):
            check_against_reference(row, inputs, spread_inputs(inputs, placements))


@pytest.mark.parametrize("name", ["dropout", "dropout_in_place", "fused", "layer_norm"])
@on_ranks
def test_one_seed_gives_the_bits_and_the_generator_state_of_one_process(name, device):
    (row,) = named(name)
    inputs = row.sample(SHAPE, device=device, dtype=torch.bfloat16)
    results = []
    for operands in (inputs, spread_inputs(inputs, [Shard(2)])):
        torch.manual_seed(5)
        results.append((row(*operands)[-1], row(*operands)[-1], leanops.new_key(device)))
    (first, second, next_key), (first_sharded, second_sharded, next_key_sharded) = results
    assert torch.equal(whole(first_sharded), first.cpu())
    assert torch.equal(whole(second_sharded), second.cpu())
    assert torch.equal(next_key_sharded, next_key)


@pytest.mark.parametrize("name", FAMILIES)
@on_ranks
def test_shards_stay_where_they_are_without_communication(name):
    row, inputs = sample(name)
    placements = (Shard(0), Shard(1))
    sharded = spread_inputs(inputs, placements)
    with CommDebugMode() as communication:
        output = row(*sharded)[0]
        gradients = torch.autograd.grad(output, sharded, torch.ones_like(output))
    # At most the check of keys: one reduction for each dimension of the mesh.
    assert communication.get_total_counts() <= 2
    assert set(communication.get_comm_counts()) <= {torch.ops.c10d.allreduce_}
    assert output.placements == placements
    for gradient in gradients:
        assert gradient.placements == (placements if gradient.dim() > 1 else (Partial(), Partial()))


@pytest.mark.parametrize("name", ["bias", "gelu"])
@on_ranks
def test_bias_sharded_with_the_width_gets_a_sharded_gradient(name):
    row, (x, bias) = sample(name)
    sharded = [spread(x, [Shard(0), Shard(3)]), spread(bias, [R, Shard(0)])]
    _, (_, bias_gradient) = check_against_reference(row, (x, bias), sharded)
    assert bias_gradient.placements == (Partial(), Shard(0))


@pytest.mark.parametrize("name", [*FAMILIES, "value", "linear"])
@on_ranks
def test_partial_sums_are_reduced_first(name):
    row, inputs = sample(name)
    sharded = [spread(each, [Partial(), Shard(0)]) for each in inputs]
    outputs, _ = check_against_reference(row, inputs, sharded)
    assert outputs[0].placements[0] == R


@pytest.mark.parametrize("name", ["fused", "gelu_tanh", "layer_norm"])
@on_ranks
def test_partial_input_is_scattered_to_the_residual(name):
    row, inputs = sample(name)
    sharded = [spread(inputs[0], [Partial()]), *spread_inputs(inputs, [Shard(1)])[1:]]
    outputs, _ = check_against_reference(row, inputs, sharded)
    assert all(output.placements == (Shard(1),) for output in outputs)


@pytest.mark.parametrize("name", FAMILIES)
@on_ranks
def test_upstream_gradient_may_be_placed_otherwise(name):
    row, inputs = sample(name)
    for upstream in ([R], [Shard(3)], [Partial()]):
        check_against_reference(row, inputs, spread_inputs(inputs, [Shard(1)]), upstream=upstream)


@pytest.mark.parametrize("name", ["layer_norm", "norm"])
@on_ranks
def test_norm_gathers_a_sharded_width(name):
    row, inputs = sample(name)
    sharded = [spread(each, [Shard(each.dim() - 1)]) for each in inputs]
    outputs, _ = check_against_reference(row, inputs, sharded)
    assert all(output.placements == (R,) for output in outputs)


@pytest.mark.parametrize("name", FAMILIES)
@on_ranks
def test_transposed_input_keeps_its_layout(name):
    row, inputs = sample(name)
    inputs = [each.transpose(0, 1) if each.dim() > 1 else each for each in inputs]
    sharded = spread_inputs(sample(name)[1], [Shard(1)])
    sharded = [each.transpose(0, 1) if each.dim() > 1 else each for each in sharded]
    outputs, _ = check_against_reference(row, inputs, sharded)
    assert outputs[0].stride() == row(*inputs)[0].stride()
    assert outputs[0].transpose(0, 1).to_local().is_contiguous()


@pytest.mark.parametrize("name", ["linear", "linear_gelu", "linear_relu"])
@on_ranks
def test_a_gemms_shards_of_rows_join_to_the_whole(name, device):
    # Torch's matmul takes uneven shards only of a matrix.
    # One with an empty shard it gathers, which gloo cannot do on a GPU.
    for shape in (SHAPE, (7, 18), *([(3, 18)] if device == "cpu" else [])):
        row, inputs = sample(name, shape, device)
        row = row.but(global_size=[size + 9 for size in row.mask_shape(shape)], global_offset=[3] * len(shape))
        sharded = list(map(spread, inputs, ([Shard(0)], [R], [R], [Shard(0)])))
        check_against_reference(row, inputs, sharded)


@pytest.mark.parametrize("name", ["linear", "linear_gelu"])
@on_ranks
def test_a_column_parallel_product_stays_sharded(name):
    row, inputs = sample(name)
    placements = [Shard(0), R], [R, Shard(0)], [R, Shard(0)], [Shard(0), Shard(3)]
    (output,), gradients = check_against_reference(row, inputs, list(map(spread, inputs, placements)))
    assert output.placements == (Shard(0), Shard(3))
    assert gradients[1].placements == (Partial(), Shard(0))


@pytest.mark.parametrize("name", ["linear", "linear_gelu", "linear_relu"])
@on_ranks
def test_a_row_parallel_product_is_summed_before_the_rest(name):
    row, inputs = sample(name, (4, 7, 5, 16))
    check_against_reference(row, inputs, list(map(spread, inputs, ([Shard(3)], [Shard(1)], [R], [Shard(0)]))))


@on_ranks
def test_an_adapter_follows_shards_of_rows_and_of_either_width(device):
    row, inputs = sample("lora", (4, 7, 5, 16), device)
    by_rows, by_columns = (Shard(0), R, R, R, R), (R, Shard(0), Shard(0), R, Shard(0))
    by_width = (Shard(3), Shard(1), R, Shard(1), R)
    # A sharded width has DTensor sum across the ranks, which gloo cannot do on a GPU.
    for placements in (by_rows, by_columns, by_width) if device == "cpu" else (by_rows,):
        sharded = [spread(tensor, [each]) for tensor, each in zip(inputs, placements, strict=True)]
        check_against_reference(row, inputs, sharded)


@on_ranks
def test_value_of_transposed_data_has_the_layout_that_it_claims():
    data = torch.randn(8, 6)
    for _ in range(2):  # The second call takes the shortcut.
        output = leanops.value(spread(data, [Shard(0)]).t(), [3])
        assert output.is_contiguous()
        assert output.to_local().is_contiguous()
        assert torch.equal(whole(output), data.t().expand(3, 6, 8))


@on_ranks
def test_strided_shards_get_the_right_mask():
    x, key = torch.randn(24, 6), torch.tensor(KEY)
    # As FSDP2 places a parameter that tensor parallelism has already sharded.
    rows = spread(x, [_StridedShard(0, split_factor=2), Shard(0)])
    expected = x * reference_mask(x.shape, P, key) / (1 - P)
    torch.testing.assert_close(whole(leanops.dropout(rows, P, key=key)), expected)


@pytest.mark.parametrize("name", ["dropout", "dropout_shared", "fused", "layer_norm"])
@on_ranks
def test_explicit_window_adds_to_the_shards_offset(name):
    row, inputs = sample(name)
    row = row.but(global_size=(9, 10, 11, 20), global_offset=(5, 2, 3, 1))
    check_against_reference(row, inputs, spread_inputs(inputs, [Shard(1), Shard(2)]))


@on_ranks
def test_mesh_may_reorder_ranks_and_leave_one_out():
    mesh = DeviceMesh("cpu", [3, 0, 2])
    row, inputs = sample("layer_norm")
    sharded = [
        distribute_tensor(each, mesh, [Shard(1) if each.dim() > 1 else R], src_data_rank=None) for each in inputs
    ]
    normed = row(*sharded)[0].to_local()
    if dist.get_rank() == 1:
        assert normed.numel() == 0
    else:
        torch.testing.assert_close(normed, row.reference(*inputs)[0].float().chunk(3, 1)[mesh.get_coordinate()[0]])


@on_ranks
def test_key_may_be_a_dtensor():
    x, key = torch.ones(SHAPE), torch.tensor(KEY)
    kept = reference_mask(SHAPE, P, key)
    assert torch.equal(whole(leanops.dropout(spread(x, [Shard(1)]), P, key=spread(key, [R]))) != 0, kept)
    assert torch.equal(whole(leanops.dropout_mask(SHAPE, P, spread(key, [R]))), kept)


@pytest.mark.parametrize("name", [*FAMILIES, "dropout_in_place", "value", "linear", "attention", "gated", "rotary"])
@on_ranks
def test_inference_mode_gives_the_same(name):
    row, inputs = sample(name)
    with torch.inference_mode():
        output = whole(row(*spread_inputs([each.detach() for each in inputs], [Shard(1)]))[0])
    torch.testing.assert_close(output, row.reference(*inputs)[0].float())


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks
def test_checkpoint_recomputes_the_same_mask(reentrant):
    x = spread(torch.ones(SHAPE, requires_grad=True), [Shard(2)])
    y = checkpoint(lambda x: leanops.bias_dropout_add(x, p=P, activation="relu"), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(whole(x.grad), whole(y))


@pytest.mark.parametrize("name", ["dropout", "gelu", "layer_norm", "norm", "linear_gelu"])
@on_ranks
def test_second_derivatives_match_under_implicit_replication(name):
    row, inputs = sample(name)

    def penalty_gradient(function, operands):
        (first,) = torch.autograd.grad(function(*operands)[0].pow(3).sum(), operands[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), operands[0])[0]

    inputs = [each.double() for each in inputs]
    with implicit_replication():
        second = penalty_gradient(row, spread_inputs(inputs, [Shard(0)]))
    torch.testing.assert_close(whole(second), penalty_gradient(row.reference, inputs))


@on_ranks
def test_ordinary_operand_is_refused_unless_replication_is_implicit():
    x, bias = torch.randn(8, 6), torch.randn(6)
    with pytest.raises(TypeError, match=r"leanops\.bias_add: bias must be a DTensor"):
        leanops.bias_add(spread(x, [Shard(0)]), bias)
    with pytest.raises(TypeError, match=r"leanops\.bias_dropout_add: x must be a DTensor"):
        leanops.bias_dropout_add(x, spread(bias, [R]))
    with implicit_replication():
        assert torch.equal(whole(leanops.bias_add(spread(x, [Shard(1)]), bias)), x + bias)


@on_ranks
def test_operands_on_two_meshes_are_refused():
    with pytest.raises(ValueError, match=r"leanops\.bias_add: bias must be on DeviceMesh"):
        leanops.bias_add(spread(torch.ones(8, 6), [Shard(0)]), spread(torch.ones(6), mesh=mesh_of(2)))


@on_ranks
def test_partial_sum_is_refused_in_place_and_left_as_it_was():
    x = spread(torch.ones(8, 6), [Partial()])
    with pytest.raises(ValueError, match=r"leanops\.dropout_: x must be placed by Shard and Replicate"):
        leanops.dropout_(x, P)
    torch.testing.assert_close(whole(x), torch.ones(8, 6))


@on_ranks
def test_cudnn_dropout_refuses_by_name(device):
    x = spread(torch.ones(8, 6, device=device), [Shard(0)])
    for state in (None, leanops.CudnnDropoutState(1)):
        with pytest.raises(TypeError, match=r"leanops\.cudnn_dropout: x must not be a DTensor.*use leanops\.dropout"):
            leanops.cudnn_dropout(x, P, state=state)
    assert leanops.cudnn_dropout(x, P, training=False) is x


def test_rules_arrive_with_dtensor_and_no_sooner():
    script = f"""
import sys, torch, leanops
assert "torch.distributed.tensor" not in sys.modules
import torch._dynamo
from torch.distributed.tensor import DTensor
from torch._library.simple_registry import find_torch_dispatch_rule
for op in {sorted({row.op for row in ROWS})}:
    assert find_torch_dispatch_rule(getattr(torch.ops.leanops, op).default, DTensor), op
"""
    run_python("-c", script)
