"""Where a call's key comes from, and what that does to the generators."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import leanops
from agreement import assert_identical, gradients, random_like, step
from op_table import KEYED, RANDOM, ROWS, each, named
from programs import run_python
from random_state import generator_states, set_generator_states, untouched_generators
from subjects import seeded_step


@each(KEYED)
@pytest.mark.parametrize("seed", [0, 2**63 + 12345])
def test_a_call_draws_the_key_that_new_key_would_and_moves_the_generator_as_far(row, seed, device):
    inputs, runs = row.sample(device=device), []
    for keyed in (lambda: row, lambda: row.keyed(leanops.new_key(device))):
        torch.manual_seed(seed)
        run = []
        for other_draws in (0, 1, 100_000):
            torch.rand(other_draws, device=device)
            run.append((step(keyed(), inputs), generator_states(device)))
        runs.append(run)
    assert_identical(*runs)


@each(KEYED)
def test_a_generator_gives_the_keys_that_new_key_draws_from_it(row, device):
    inputs = row.sample(device=device)
    for generator_device in sorted({"cpu", device}):
        ours, twin = (torch.Generator(generator_device).manual_seed(7) for _ in range(2))
        for _ in range(3):
            torch.rand(5, device=device)
            with untouched_generators(device):
                actual = step(row.but(generator=ours), inputs)
            assert_identical(actual, step(row.keyed(leanops.new_key(generator=twin)), inputs))
            assert_identical(ours.get_state(), twin.get_state())


@pytest.mark.cuda
def test_a_call_draws_new_keys_key_far_into_the_generators_stream():
    (row,) = named("dropout")
    inputs = row.sample(device="cuda")
    ours, twin = (torch.Generator("cuda").manual_seed(7) for _ in range(2))
    for offset in (2**32 - 4, 2**34 + 8, 2**62):
        ours.set_offset(offset)
        twin.set_offset(offset)
        assert_identical(row.but(generator=ours)(*inputs), row.keyed(leanops.new_key(generator=twin))(*inputs))
        assert ours.get_offset() == twin.get_offset() > offset


@each(RANDOM)
def test_calls_differ_and_repeat_after_a_reseed_or_a_restored_state(row, device):
    inputs = row.sample(device=device)
    torch.manual_seed(3)
    first, between, second = step(row, inputs), generator_states(device), step(row, inputs)
    assert not torch.equal(first[0], second[0])
    torch.manual_seed(3)
    assert_identical(step(row, inputs), first)
    torch.manual_seed(4)
    assert not torch.equal(step(row, inputs)[0], first[0])
    set_generator_states(between)
    assert_identical(step(row, inputs), second)


@pytest.mark.slow
def test_a_seed_gives_the_same_masks_in_another_process(device):
    program = f"""
import torch, leanops
torch.manual_seed(3)
x = torch.ones(64, device="{device}")
masks = [drop(x).bool().tolist() for drop in (leanops.dropout, leanops.cudnn_dropout, leanops.dropout)]
"""
    here = {}
    exec(program, here)
    assert run_python("-c", program + "print(masks)").splitlines()[-1] == str(here["masks"])


@pytest.mark.cuda
@pytest.mark.parametrize("new_key", ["leanops.new_key", "torch.ops.leanops.new_key"])
def test_the_first_key_follows_a_seed_that_was_set_before_cuda_started(new_key):
    program = f"""
import torch, leanops
torch.manual_seed(3)
assert not torch.cuda.is_initialized()
print([{new_key}(torch.device("cuda")).tolist() for _ in range(2)])
"""
    torch.cuda.init()
    torch.manual_seed(3)
    expected = [leanops.new_key("cuda").tolist() for _ in range(2)]
    assert str(expected) in run_python("-c", program).splitlines()


@each(RANDOM)
def test_a_dispatch_mode_changes_no_key(row, device):
    inputs = row.sample(device=device)
    expected = seeded_step(row, inputs)
    with FlopCounterMode(display=False):
        actual = seeded_step(row, inputs)
    assert_identical(actual, expected)


@each(RANDOM)
def test_each_backward_has_the_mask_and_rate_of_its_own_forward(row, device):
    def forward(p, shape):
        inputs = row.sample(shape, device=device, requires_grad=True)
        return row.but(p=p)(*inputs), inputs

    def backward(outputs, inputs):
        with untouched_generators(device):
            return gradients(outputs, inputs, random_like(outputs))

    calls = [(0.2, (3, 40)), (0.6, (9, 7)), (0.2, (3, 40))]
    torch.manual_seed(3)
    one_at_a_time = [backward(*forward(*call)) for call in calls]
    torch.manual_seed(3)
    pending = [forward(*call) for call in calls]
    assert_identical([backward(*call) for call in pending], one_at_a_time)


@each(ROWS)
def test_a_call_with_nothing_to_decide_draws_nothing(row, device):
    inputs, quiet = row.sample(device=device), []
    if "p" in row.options:
        quiet += [row.but(training=False), row.but(p=0.0)]
    if row.takes_key:
        quiet += [row.keyed(), row.but(p=1.0)]
    with untouched_generators(device):
        row(*row.sample((0, 3, 8), device=device))
        for call in quiet or [row]:
            step(call, inputs)


@pytest.mark.parametrize("drop", [leanops.dropout, leanops.dropout_, leanops.cudnn_dropout])
def test_dropout_that_does_nothing_returns_its_input(drop, device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    empty = torch.empty(0, 4, device=device)
    assert drop(x, 0.3, False) is x
    assert drop(x, 0.0) is x
    assert drop(empty, 0.3) is empty


@each([row for row in KEYED if row.takes_window])
def test_an_empty_shard_stays_in_step_with_the_others(row, device):
    states = []
    for rows in (0, 2):
        torch.manual_seed(3)
        row.but(global_size=(2, 12), global_offset=(0, 0))(*row.sample((rows, 8), device=device))
        states.append(generator_states(device))
    assert_identical(*states)


def test_new_key_lands_on_the_device_asked_for_else_on_the_generators(device):
    keys = [
        leanops.new_key(device),
        leanops.new_key(generator=torch.Generator(device)),
        leanops.new_key(device, generator=torch.Generator()),
    ]
    assert {(key.shape, key.dtype, key.device.type) for key in keys} == {((2,), torch.int64, device)}
    assert_identical(keys[2].cpu(), leanops.new_key(generator=torch.Generator()))
    assert leanops.new_key().is_cpu


def test_every_bit_of_a_new_key_varies(device):
    keys = torch.stack([leanops.new_key(device) for _ in range(400)]).cpu()
    ones = (keys[..., None] >> torch.arange(64) & 1).sum(0)
    assert ((ones - 200).abs() <= 5 * 10).all()


@each(named("dropout", "fused", "layer_norm", "linear"))
def test_a_key_changed_before_backward_is_refused_rather_than_used(row, device):
    key, inputs = leanops.new_key(device), row.sample(device=device, requires_grad=True)
    outputs = row.keyed(key)(*inputs)
    key.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs[0].sum().backward()
