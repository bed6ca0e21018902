"""Holds an op's outputs and gradients to its float64 reference, or to another call's bits."""

import contextlib
import functools
import math

import torch

# Room for a few roundings in the compute type, of intermediate values that unit normal inputs take to about 10.
COMPUTE_ULPS = 32


@contextlib.contextmanager
def fresh_memory_as_nan():
    """An element that a kernel fails to write could otherwise hold the right answer, from an earlier call."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def leaves(tensors):
    return tuple(tensor.detach().requires_grad_() for tensor in tensors)


def random_like(tensors):
    """Upstream gradients: the same at each call, and unrelated to a row's sample."""
    generator = torch.Generator(tensors[0].device).manual_seed(2)
    return [torch.randn(like.shape, generator=generator, device=like.device).to(like.dtype) for like in tensors]


def gradients(outputs, inputs, upstream):
    """Of each input that requires one. An upstream gradient of None leaves that output unused."""
    used = [(output, grad) for output, grad in zip(outputs, upstream, strict=True) if grad is not None]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    return torch.autograd.grad([output for output, _ in used], wanted, [grad for _, grad in used], allow_unused=True)


def step(call, inputs, upstream=None):
    """The outputs of `call`, then the gradient of every input."""
    inputs = leaves(inputs)
    outputs = call(*inputs)
    return (*outputs, *gradients(outputs, inputs, upstream or random_like(outputs)))


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_rounds_from(actual, exact, what="the result", *, compute=torch.float32, terms=1):
    """`actual` is `exact` rounded once, but for errors of the compute type, in a sum of `terms` values near 1."""
    assert actual.shape == exact.shape, what
    exact, stored = exact.detach(), torch.finfo(actual.dtype)
    slack = COMPUTE_ULPS * torch.finfo(compute).eps
    # Subnormal numbers lie as far apart as the smallest normal ones.
    allowed = exact.abs().clamp(min=stored.tiny) * (stored.eps / 2 + slack) + slack * math.sqrt(terms)
    wrong = ~((actual.detach() - exact).abs() <= allowed)
    if wrong.any():
        first, last = (tuple(index.tolist()) for index in wrong.nonzero()[[0, -1]])
        raise AssertionError(
            f"{what}, {actual.dtype} {list(actual.shape)}, is wrong at {int(wrong.sum())} places from {first} to "
            f"{last}. The first is {actual[first].item()!r}, not {exact[first].item()!r}"
        )


def is_flash_attention(query, value):
    """Whether attention on these runs on tensor cores, which round the weights to 16 bits on the way."""
    widths_fit = all(0 < width <= 128 and width % 8 == 0 for width in (query.size(-1), value.size(-1)))
    return query.is_cuda and query.element_size() == 2 and widths_fit and torch.cuda.get_device_capability() >= (8, 0)


def assert_rows_round_from(actual, exact, what="the result", *, dtype=None, roundings=4, terms=1):
    """For results of matmuls: no row is further off than a few roundings of its own size and a typical row's.

    A row may cancel, so a typical element counts as at least a small part of a sum of `terms` values near 1.
    """
    assert actual.shape == exact.shape, what
    if exact.numel() == 0:
        return
    exact, rounding = torch.atleast_1d(exact.detach()), torch.finfo(dtype or actual.dtype).eps / 2
    size = exact.norm(dim=-1)
    typical = size.square().mean().sqrt().clamp(min=math.sqrt(exact.size(-1) * terms) / 4)
    worst = (
        (actual.detach() - exact).norm(dim=-1) / (rounding * (size + typical)).clamp(min=torch.finfo(size.dtype).tiny)
    ).max()
    assert worst <= roundings, f"{what}, {actual.dtype} {list(actual.shape)}, is off by {worst:.1f} roundings"


def assert_matmul_rounds_from(actual, exact, what="the result", *, dtype, compute, longest_sum=1, terms=1):
    """For an op that rounds to `dtype` between its matmul and the rest, and sums in `compute`.

    torch's BLAS may add a matmul's terms one after another, as MKL does for thin matrices on some CPUs. The error then
    grows as the root of their number.
    """
    coarsest = max(dtype, compute, actual.dtype, key=lambda each: torch.finfo(each).eps)
    roundings = 4 if coarsest.itemsize == 2 else max(COMPUTE_ULPS, math.sqrt(longest_sum) * 2 / 3)
    assert_rows_round_from(actual, exact, what, dtype=coarsest, roundings=roundings, terms=terms)


def rounding_check(op, inputs):
    """The check above that suits the op on these inputs. It takes `actual`, `exact`, `what` and `terms`."""
    if op.endswith("attention") and is_flash_attention(inputs[0], inputs[2]):
        return functools.partial(assert_rows_round_from, dtype=inputs[0].dtype)
    all_double = all(tensor.dtype == torch.float64 for tensor in inputs)
    compute = torch.float64 if all_double else torch.float32
    if op in ("linear", "lora_linear", "linear_cross_entropy"):
        longest = max(math.prod(inputs[0].shape[:-1]), *inputs[1].shape)
        return functools.partial(assert_matmul_rounds_from, dtype=inputs[0].dtype, compute=compute, longest_sum=longest)
    return functools.partial(assert_rounds_from, compute=compute)


def assert_agrees(row, inputs, *, upstream=lambda grads: grads, needed=None, case=""):
    """Checks a row's outputs and gradients, and returns the outputs.

    `upstream` may rearrange the random upstream gradients, and `needed` names the inputs that require a gradient.
    """
    row = row if "key" in row.options else row.keyed()
    needed = [name for name in row.inputs if needed is None or name in needed]
    inputs = [tensor.detach().requires_grad_(name in needed) for name, tensor in zip(row.inputs, inputs, strict=True)]
    wide = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]
    check = rounding_check(row.op, inputs)

    with fresh_memory_as_nan():
        outputs = row(*inputs)
        grads = upstream(random_like(outputs))
        actual = gradients(outputs, inputs, grads)
    expected_outputs = row.reference(*wide, stored=outputs)
    # Where only some inputs need a gradient, an output may depend on none of them.
    wide_grads = [
        grad.double() if grad is not None and output.requires_grad else None
        for output, grad in zip(expected_outputs, grads, strict=True)
    ]
    expected = gradients(expected_outputs, wide, wide_grads)

    for position, (output, exact) in enumerate(zip(outputs, expected_outputs, strict=True)):
        check(output, exact, f"{case} output {position}")
    for name, grad, exact in zip(needed, actual, expected, strict=True):
        what = f"{case} gradient of {name}"
        assert (grad is None) == (exact is None), what
        if exact is not None:
            terms = outputs[0].numel() / max(exact.numel(), 1)
            check(grad, exact, what, terms=terms)
    return outputs
