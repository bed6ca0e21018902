"""torch.compile gives eager's masks, and keeps no more for backward than eager does.

Inductor is slow to start on a CPU, so there most tests stop at `aot_eager`, which has traced and partitioned the graph.
"""

import functools
import math

import pytest
import torch
import torch._inductor.config
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import leanops
from agreement import assert_identical, assert_rounds_from, step
from module_table import batch
from op_table import ROWS, P, named
from subjects import QUICK_INDUCTOR, SPREAD, STATELESS_MODULES, SideBySide, seeded, seeded_step


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """torch's caches on disk do not notice a rebuilt library."""
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False), torch._inductor.config.patch(QUICK_INDUCTOR):
        yield


@pytest.fixture
def compiled(device):
    return functools.partial(torch.compile, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")


def saved_bytes(call, *arguments):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes(), tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call(*arguments)
    return sum(size for size, _ in sizes.values())


def assert_same_bits(actual, expected, device):
    """But for an adapter on a GPU: in eager mode cuBLAS adds it inside the base's matmul, and so rounds once less."""
    if device == "cuda":
        for ours, eagers in ((actual, expected), (actual.get("gradients", {}), expected.get("gradients", {}))):
            for name in [name for name in eagers if name.startswith("lora")]:
                assert_close(ours.pop(name), eagers.pop(name))
    assert_identical(actual, expected)


def take_out_sums(actual, expected, names, scale=1):
    """Holds to rounding the named gradients, which are sums over rows that the two forms take in different orders."""
    for name in names:
        (row,) = named(name.partition("[")[0])
        rows = math.prod(scale * size for size in row.shape[:-1])
        assert_rounds_from(actual["gradients"].pop(name), expected["gradients"].pop(name), name, terms=rows)
    return actual, expected


@pytest.mark.slow
def test_every_op_and_module_gives_eagers_bits(device):
    model = SideBySide(ROWS, STATELESS_MODULES, device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    # Where torch's matmul adds the bias, the compiled graph sums its gradient in torch's order.
    actual, expected = take_out_sums(model.step(compiled), model.step(model), ["linear_relu[2]", "lora[2]"])
    # Eager mode scales the adapter's share of this gradient as it adds it, and so rounds once less.
    assert_close(actual["gradients"].pop("lora[0]"), expected["gradients"].pop("lora[0]"))
    assert_same_bits(actual, expected, device)


@pytest.mark.slow
def test_inductor_compiles_once_for_every_size_gives_eagers_masks_and_saves_no_mask(device):
    model = SideBySide(SPREAD, device=device)
    dynamic = torch.compile(model, fullgraph=True, dynamic=True)
    by_inductor = ["lora[2]", "rotary[2]", "rotary[3]"]
    assert_close(*take_out_sums(model.step(dynamic), model.step(model), by_inductor))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(*take_out_sums(model.step(dynamic, scale=2), model.step(model, scale=2), by_inductor, scale=2))
        more = saved_bytes(model.step, dynamic) - saved_bytes(model.step, model)
    # The partitioner may keep the adapter's dropped input, as the docs say.
    assert more <= 0 or more == model.sample()["lora"][0].nbytes


def test_a_sharded_module_compiles_once_for_every_batch_size(device, compiled):
    model = SideBySide(modules=[row for row in STATELESS_MODULES if row.mask == "key"], device=device)
    leanops.distributed.shard_batch(model, 1, 3)
    dynamic = compiled(model, dynamic=True)
    assert_close(model.step(dynamic, scale=2), model.step(model, scale=2))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(model.step(dynamic, scale=3), model.step(model, scale=3))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_graph_without_backward_gives_eagers_bits(device, compiled, mode):
    model = SideBySide(SPREAD, device=device)
    with mode():
        inputs = model.sample()
        assert_same_bits(seeded(compiled(model), inputs), seeded(model, inputs), device)


def test_two_calls_on_one_input_stay_independent_and_an_unused_call_still_draws(device, compiled):
    def call(x):
        leanops.dropout(x, P)
        key = leanops.new_key(x.device)
        first, second = leanops.dropout(x, P), leanops.dropout(x, P)
        return (second - first, x * leanops.dropout_mask(x.shape, P, key))

    inputs = [batch(device)]
    assert_close(seeded_step(compiled(call), inputs), seeded_step(call, inputs))


def test_in_place_dropout_writes_to_an_input_of_the_graph(device, compiled):
    x, expected = batch(device), batch(device)
    seeded(compiled(lambda x: leanops.dropout_(x[1:], P)), x)
    seeded(leanops.dropout_, expected[1:], P)
    assert_identical(x, expected)


def test_a_key_on_the_cpu_is_an_input_and_not_a_constant(device, compiled):
    x, generator = batch(device), torch.Generator()
    call = compiled(lambda x, key: leanops.dropout(x, P, key=key))
    for key in (leanops.new_key(generator=generator) for _ in range(2)):
        assert_identical(call(x, key), leanops.dropout(x, P, key=key))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_row_count_may_depend_on_the_data(device, compiled):
    def call(x, chosen, weight):
        rows = leanops.bias_add(leanops.dropout(x[chosen], P), weight)
        rows = leanops.bias_dropout_add(rows, weight, None, P, activation="relu")
        rows = leanops.linear(leanops.norm(rows, weight), weight.diag(), weight, rows, P)
        return leanops.bias_dropout_add_norm(rows, weight, rows, weight, None, P)

    x, fast = batch(device), compiled(call)
    for chosen in (x[:, 0, 0] > -100, x[:, 0, 0] == x[1, 0, 0]):
        actual, expected = (seeded(step, lambda x, w, f=f, c=chosen: f(x, c, w), [x, x[0, 0]]) for f in (fast, call))
        assert_close(actual, expected)


class Squared(SideBySide):
    """Its backward needs each op's output, so a partitioner must save that or compute it again."""

    def forward(self, inputs):
        return {name: tuple(y * y for y in outputs) for name, outputs in super().forward(inputs).items()}


def selectively(*saved_ops):
    context_fn = functools.partial(create_selective_checkpoint_contexts, list(saved_ops))
    return {"use_reentrant": False, "context_fn": context_fn}


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non_reentrant": {"use_reentrant": False},
    "selective": selectively(torch.ops.leanops._dropout.default),
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_a_compiled_checkpoint_gives_eagers_masks(device, compiled, form):
    # torch's selective checkpointing takes no op that writes to its input.
    model = Squared([row for row in SPREAD if row.drops and not row.op.endswith("_")], device=device)
    options = CHECKPOINTS[form]
    checkpointed = compiled(lambda inputs: checkpoint(model, inputs, **options))
    assert_close(model.step(checkpointed), model.step(model))


needs_regions = pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="this torch has only a global budget"
)


@pytest.mark.parametrize("scope", ["global", pytest.param("region", marks=needs_regions)])
@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_under_a_memory_budget_each_gradient_has_its_forward_mask(device, compiled, budget, scope):
    def squares(*inputs):
        drops = (leanops.dropout, leanops.cudnn_dropout, lambda x, p: leanops.bias_dropout_add(x, p=p))
        return [drop(x, P).square() for drop, x in zip(drops * 2, inputs, strict=True)]

    def in_region(*inputs):
        with torch.autograd.graph.region_activation_memory_budget(budget):
            return squares(*inputs)

    inputs = [batch(device) for _ in range(6)]
    call = compiled(squares if scope == "global" else in_region)
    with torch._functorch.config.patch(activation_memory_budget=budget if scope == "global" else 1.0):
        for _ in range(2):
            results = step(call, inputs, inputs)
            outputs, grads = torch.stack(results).chunk(2)
            assert len(outputs.unique(dim=0)) == len(inputs)
            # y is a multiple of x squared, so x times its derivative is 2y.
            assert_close(grads, 2 * outputs)


def test_compiled_transforms_give_eagers_masks(device, compiled):
    def loss(x):
        normed, total = leanops.bias_dropout_add_norm(leanops.dropout(x, P), None, x, x[0], None, P)
        return (normed * total).sum()

    def call(x):
        per_sample = torch.func.vmap(torch.func.grad(loss), randomness="different")(x)
        return per_sample, torch.func.grad(loss)(x[0])

    x = batch(device).double()
    assert_close(seeded(compiled(call), x), seeded(call, x))


@pytest.mark.slow
def test_compiled_autograd_gives_eagers_gradients(device):
    model = SideBySide(SPREAD, device=device)
    expected = model.step(model)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        assert_identical(model.step(model), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("with_host_keys", [False, True], ids=["device_keys", "cudnn_and_portable"])
def test_reduce_overhead_draws_a_fresh_mask_each_step(with_host_keys):
    rows = [row for row in SPREAD if with_host_keys or row not in named("cudnn_dropout")]
    modules = [row for row in STATELESS_MODULES if with_host_keys and row.name == "dropout_shared_portable"]
    model = SideBySide(rows, modules, "cuda")
    graphed = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    # It warms up, records, then replays.
    for seed in range(5):
        expected = model.step(model, seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(model.step(graphed, seed=seed), expected)
    assert with_host_keys or torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
