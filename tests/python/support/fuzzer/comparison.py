"""Finds where a converted block differs from the stock one."""

import contextlib
import functools
import logging
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

import leanops
from fuzzer import rounding, runs
from leanops._ops import scaled_dot_product_attention as attention

_ERROR_RATIO = 4
"""Our error may be this many times stock's."""
_NOISY_RUNS = 16


class Outcome(NamedTuple):
    differences: list[str]
    is_fused: bool
    stock_ran: bool


class Unfused(TorchFunctionMode):
    """Under any function mode, a converted block runs its stock code with leanops' masks."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def compare(case, convert=None):
    """Returns the case's outcome. A test may give another `convert`, to plant a difference."""
    # On a GPU, only a portable model's attention draws the same masks in float64.
    is_portable = case.drops and case.device != "cpu" and "dropout_p" in case.source
    own_convert = functools.partial(leanops.convert, portable=is_portable)
    baseline = (own_convert, Unfused) if case.drops else (lambda block: block, contextlib.nullcontext)
    with warnings.catch_warnings(), _log() as messages:
        warnings.simplefilter("ignore")
        with runs.loaded(case.source) as module:
            stock = runs.run(case, module, baseline[0](runs.block_of(case, module)), baseline[1])
        with (
            runs.loaded(case.source) as module,
            _with_gpu_graphs() if case.has_gpu_graphs else contextlib.nullcontext(),
        ):
            # On a GPU a plan's second pass is recorded, and its third replayed.
            for _ in range(3 if case.device != "cpu" and case.seed % 2 else 1):
                ours = runs.run(case, module, (convert or own_convert)(runs.block_of(case, module)))
        bounds, differences = _Bounds(case, baseline), []
        for index, records in enumerate(zip(stock, ours, strict=True)):
            differences += [f"call {index}: {each}" for each in _differences(case, index, *records, bounds)]
    return Outcome(differences, any(": fused " in each for each in messages), bool(stock[0].seen))


def _with_gpu_graphs():
    return mock.patch.object(attention, "device_facts", lambda _: attention.DeviceFacts(False, True))


@contextlib.contextmanager
def _log():
    logger, handler, messages = logging.getLogger("leanops"), logging.Handler(), []
    handler.emit = lambda record: messages.append(record.getMessage())
    level, propagates, logger.propagate = logger.level, logger.propagate, False
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates


def _differences(case, index, stock, ours, bounds):
    if not stock.seen:
        # A block that is wrong in itself, as by mixing dtypes, may come to work. Bad input must not.
        if case.calls[index].bad_input and not isinstance(ours.error, type(stock.error)):
            yield f"stock raises {stock.error!r}, but ours gives {ours.error!r}"
        return
    if ours.error and (not stock.error or stock.seen.keys() - ours.seen.keys()):
        yield f"ours raises {ours.error!r}"
    # The gradients of a loss that is not finite mean nothing.
    is_finite = {"gradient": _are_finite(stock, "output"), "second": _are_finite(stock, ("output", "gradient"))}
    for name, expected in stock.seen.items():
        if name not in ours.seen:
            continue
        actual = ours.seen[name]
        if not (isinstance(expected, runs.Seen) and isinstance(actual, runs.Seen)):
            if type(actual) is not type(expected) or actual != expected:
                yield f"{name} is {_in_words(actual)}, but stock's is {_in_words(expected)}"
        elif wrong := [key for key, value in expected.properties.items() if actual.properties[key] != value]:
            for key in wrong:
                yield f"{name} has {key} {actual.properties[key]}, but stock's has {expected.properties[key]}"
        elif expected.is_gradient and not is_finite.get(name.split()[0], is_finite["gradient"]):
            continue
        elif expected.is_gradient and expected.is_dense and not actual.is_dense:
            yield f"{name} has gaps between its elements, but stock's has none"
        elif how := _value_difference(index, name, expected, actual, bounds):
            yield f"{name} {how}"
        elif not case.autocast and _is_rounded(expected) and ".bfloat16()" in case.source and not _is_rounded(actual):
            yield f"{name} is not rounded to bfloat16, but stock's is"


def _are_finite(record, prefixes):
    return all(each.values.isfinite().all() for name, each in record.seen.items() if each and name.startswith(prefixes))


def _in_words(seen):
    return "a tensor" if isinstance(seen, runs.Seen) else repr(seen)


def _is_rounded(seen):
    x = seen.values
    is_wide = x.dtype in (torch.float32, torch.float64) and not seen.is_gradient
    return is_wide and x.unique().numel() > 4 and torch.equal(x, x.bfloat16().to(x))


def _value_difference(index, name, expected, actual, bounds):
    stock, ours = expected.values.double(), actual.values.double()
    is_same = (stock == ours) | (stock.isnan() & ours.isnan())
    if is_same.all():
        return None
    if (exact := bounds.exact(index, name)) is None:  # Without its casts, the block edits a view that forbids it.
        exact = stock
    finite = stock.isfinite()
    if not expected.is_gradient and not torch.equal(finite, exact.isfinite()):
        return None  # Stock has overflowed, which ours need not.
    if not expected.is_gradient and not is_same[~finite].all():
        return "lacks NaNs or infinities that stock's has"
    if not ours[finite].isfinite().all():
        return "has NaNs or infinities that stock's lacks"
    finite &= exact.isfinite() & (exact.abs() < 1e20)
    if not finite.any():
        return None
    error, stock_error = ((each - exact)[finite].abs().max().item() for each in (ours, stock))
    # The blocks' numbers are about 1, so that is the least size of the terms whose sum a result is.
    bound = _ERROR_RATIO * max(stock_error, bounds.epsilon * max(exact[finite].abs().max().item(), 1))
    # One run's error can be small by luck.
    noises = ((each - exact)[finite].nan_to_num(0).abs().max().item() for each in bounds.noisy(index, name))
    if error <= bound or any(error <= 2 * noise for noise in noises):
        return None
    return f"is {error:.3g} from float64's, but stock's is {stock_error:.3g} from it"


class _Bounds:
    """The runs in float64, each made when it is first needed."""

    def __init__(self, case, baseline):
        self.case, self.baseline, self.epsilon, self._records = case, baseline, rounding.epsilon_of(case), {}

    def exact(self, index, name):
        return self._values(None, index, name)

    def noisy(self, index, name):
        return (each for seed in range(_NOISY_RUNS) if (each := self._values(seed, index, name)) is not None)

    def _values(self, seed, index, name):
        if seed not in self._records:
            self._records[seed] = rounding.run_in_float64(self.case, *self.baseline, seed)
        seen = self._records[seed][index].seen.get(name)
        return None if seen is None else seen.values.double()
