"""`distributed.shard_batch` on every module that drops, within one process."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import leanops
from agreement import assert_identical
from leanops import nn
from leanops.distributed import shard_batch
from module_forms import FORMS, keyed_rows, output_and_gradients, reloaded, seeded_calls
from module_table import MODULES, Caller, batch


@pytest.mark.parametrize(
    ("row", "dim", "count"),
    [
        pytest.param(row, dim, count, id=f"{row.name}-{dim}")
        for row in MODULES
        for dim, count in [(0, 4), (1, 2), (-2, 3)]
        if row.mask == "key" and dim in row.shard_dims
    ],
)
@pytest.mark.parametrize("form", ["eager", "scripted_after", "scripted_before"])
def test_shards_join_to_the_whole(row, device, form, dim, count):
    x, outputs = batch(device), []
    for index, part in enumerate(x.chunk(count, dim)):
        model = reloaded(torch.jit.script(row.build(device))) if form == "scripted_before" else row.build(device)
        shard_batch(model, index, count, dim=dim)
        outputs.append(seeded_calls(torch.jit.script(model) if form == "scripted_after" else model, part))
    assert_close([torch.cat(parts, dim) for parts in zip(*outputs, strict=True)], seeded_calls(row.build(device), x))


@keyed_rows
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_keeps_the_shard(row):
    model, x = row.build(), batch()
    shard_batch(model, 1, 2)
    assert_identical(seeded_calls(torch.jit.trace(model, x, check_trace=False), x), seeded_calls(model, x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_shape_serves_as_the_size_of_a_mask():
    x, key = batch(), leanops.new_key()
    trace = torch.jit.trace(lambda x: x * leanops.dropout_mask(x.shape, 0.5, key) * 2, x)
    assert_identical(trace(x), leanops.dropout(x, 0.5, key=key))


@keyed_rows
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_sees_the_shard(row, device, reentrant):
    model, x, results = row.build(device), batch(device), []
    shard_batch(model, 2, 3)
    for forward in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(5)
        results.append(output_and_gradients(model, x, forward))
    assert_identical(*results)


@keyed_rows
def test_shard_is_not_in_the_state_dict_and_one_part_undoes_it(row):
    model = row.build()
    shard_batch(model, 1, 2)
    assert_identical(model.state_dict(), row.build().state_dict())
    shard_batch(model, 0, 1)
    assert_identical(seeded_calls(model, batch()), seeded_calls(row.build(), batch()))


@pytest.mark.parametrize("form", ["deepcopy", "script_file"])
def test_shard_batch_refuses_cudnn_dropout_and_changes_nothing(form):
    model = FORMS[form](torch.nn.Sequential(nn.Dropout(0.3), nn.CudnnDropout(0.3)), batch())
    before = seeded_calls(model, batch())
    with pytest.raises(ValueError, match=r"shard_batch: model\.1 is a CudnnDropout"):
        shard_batch(model, 1, 2)
    assert_identical(seeded_calls(model, batch()), before)


@pytest.mark.parametrize("form", ["trace", "trace_file", "freeze", "freeze_file"])
def test_shard_batch_refuses_a_model_whose_shard_is_baked_in(form):
    with pytest.raises(ValueError, match=r"shard_batch: model.* is traced or frozen"):
        shard_batch(FORMS[form](Caller(nn.Dropout(0.3)), batch()), 1, 2)


def test_shard_dim_outside_the_input_is_refused():
    model = nn.Dropout()
    shard_batch(model, 0, 2, dim=3)
    with pytest.raises(ValueError, match="shard_batch: dim is 3, but x has 3 dimensions"):
        model(batch())
