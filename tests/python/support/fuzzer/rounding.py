"""How far rounding can move a case's results, as measured against a run in float64."""

import contextlib
import dataclasses
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuzzer import runs

_ABSORBING = 1e30
"""Stands for 1e9, so that a mask swallows the scores in float64 as it does in the narrower dtypes."""


def epsilon_of(case):
    """Returns the relative error of one op, in the narrowest dtype that the case computes in."""
    names = {case.dtype, case.autocast or case.dtype}
    names |= {"float32"} if re.search(r"\.float\(\)|float32", case.source) else set()
    names |= {"bfloat16"} if ".bfloat16()" in case.source else set()
    # A 16-bit kernel computes in float32 and rounds once. A wider one rounds at each step, and approximates exp.
    dtypes = map(runs.dtype_named, names)
    return max(torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 16) for dtype in dtypes)


def run_in_float64(case, prepare, forward_context, noise_seed=None):
    """Runs the block on the same numbers without its casts. With a seed, each op's operands get rounding errors."""
    code, inputs = case.source.split("def inputs")
    code = re.sub(r"\.(float|bfloat16)\(\)", ".double()", code).replace("-1e9", f"-{_ABSORBING}")
    code = re.sub(r"torch\.b?float(16|32)", "torch.float64", code)
    with runs.loaded(f"{code}def inputs{inputs}") as module:
        block = prepare(runs.block_of(case, module).double())
        noise = contextlib.nullcontext()
        if noise_seed is not None:
            noise = _Noise(epsilon_of(case), noise_seed)
            module.inputs = noise.sparing(module.inputs)
        # A cast to the same dtype is no copy, so an edit could break a backward pass that stock completes.
        with noise, torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            return runs.run(dataclasses.replace(case, autocast=None), module, block, forward_context, _upcast)


def _upcast(x):
    return x.double().masked_fill((x < -0.9e9) & (x > -1.1e9), -_ABSORBING)


class _Noise(TorchDispatchMode):
    """Monte Carlo arithmetic: it shows how much a result suffers from cancellation, or from a kink such as ReLU's."""

    def __init__(self, epsilon, seed):
        super().__init__()
        self.epsilon, self.generator, self.is_on = epsilon, torch.Generator().manual_seed(seed), True

    def sparing(self, function):
        def spared(*args):
            self.is_on = False
            try:
                return function(*args)
            finally:
                self.is_on = True

        return spared

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_exact = func.is_view or func._schema.is_mutable or re.search("clone|copy|view|split|cat|stack", str(func))
        return func(*(map(self._perturbed, args) if self.is_on and not is_exact else args), **(kwargs or {}))

    def _perturbed(self, x):
        if not isinstance(x, torch.Tensor) or x.dtype != torch.float64:
            return x
        error = (torch.rand(x.shape, generator=self.generator, dtype=x.dtype) - 0.5).to(x.device) * self.epsilon
        return torch.empty_like(x).copy_(torch.where(x.abs() < 1e20, x * (1 + error), x))
