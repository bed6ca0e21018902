"""Builds a case's block, calls it, and records all that its caller can see."""

import contextlib
import itertools
import linecache
import random
import sys
import types
from typing import NamedTuple

import torch
from torch.autograd import forward_ad

_numbers = itertools.count()


class Seen(NamedTuple):
    """A tensor as it was at one moment."""

    values: torch.Tensor
    properties: dict
    is_gradient: bool = False
    is_dense: bool = False


class Record(NamedTuple):
    """What one call showed, by name, up to the error that ended it."""

    seen: dict
    error: Exception | None


@contextlib.contextmanager
def loaded(source):
    """Yields the source as a module with a name of its own, so that no two blocks share captures."""
    module = types.ModuleType(f"fuzzed_block_{next(_numbers)}")
    path = f"{module.__name__}.py"
    sys.modules[module.__name__] = module
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    try:
        exec(compile(source, path, "exec"), vars(module))
        yield module
    finally:
        del sys.modules[module.__name__]
        linecache.cache.pop(path, None)


def dtype_named(name):
    return getattr(torch, name.removeprefix("torch."))


def block_of(case, module):
    torch.manual_seed(case.seed)
    block, rng = module.Block(), random.Random(case.seed)
    for parameter in block.parameters():
        is_matrix = parameter.dim() == 2
        torch.nn.init.normal_(parameter, *((0, max(parameter.shape) ** -0.5) if is_matrix else (0.3, 0.5)))
        parameter.requires_grad_(rng.random() >= case.frozen_share)
    return block.to(case.device, dtype_named(case.dtype)).train(case.training)


def run(case, module, block, forward_context=contextlib.nullcontext, upcast=None):
    """Returns a record for each of the case's calls. `upcast` takes the floating inputs to another dtype."""
    records = []
    for index, call in enumerate(case.calls):
        torch.manual_seed(case.seed + index + 1)
        rng, seen, error = random.Random(case.seed + index), {}, None
        inputs = _inputs(case, module, index, upcast)
        leaves = {f"leaf of {name}": x.leaf for name, x in inputs.items() if hasattr(x, "leaf")}
        block.zero_grad()
        try:
            if call.forward_ad:
                _forward_ad(case, call, block, inputs, forward_context, seen)
            else:
                outputs = _forward(case, call, block, inputs, forward_context, seen)
                _backward(call, block, inputs | leaves, outputs, rng, seen)
        except Exception as raised:
            error = raised
        records.append(Record(seen, error))
    return records


def _inputs(case, module, index, upcast):
    call, rng = case.calls[index], random.Random(case.seed)
    inputs = module.inputs(call.batch, call.length, index)
    if call.bad_input:
        _spoil(inputs, case.device, rng)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            moved = upcast(value) if upcast and value.is_floating_point() else value
            value = moved.new_empty_strided(value.shape, value.stride(), device=case.device).copy_(moved)
            share = case.input_needs_grad if name == "x" else 0.1 if name.startswith(("cos", "sin")) else 0.5
            if random.Random(f"{case.seed} {name}").random() < share and not name.startswith(("mask", "labels")):
                # As in a model, it is the result of an earlier op, and may be edited in place.
                leaf, value = value, _Earlier.apply(value.requires_grad_())
                value.leaf = leaf  # Backward goes on to it, even if an edit gives the input another history.
            inputs[name] = value
    return inputs


class _Earlier(torch.autograd.Function):
    """A copy that keeps its input's strides."""

    @staticmethod
    def forward(ctx, x):
        return x.new_empty_strided(x.shape, x.stride()).copy_(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def _spoil(inputs, device, rng):
    names = [name for name, value in inputs.items() if isinstance(value, torch.Tensor)]
    name = names[-1] if names[-1].startswith("labels") else rng.choice(names)
    if name.startswith("labels") and device == "cpu":  # On a GPU, a label out of range ends the process's use of it.
        inputs[name] = inputs[name].abs() + 1000
    else:
        inputs[name] = torch.cat([inputs[name]] * 2, -1)


def _forward(case, call, block, inputs, context, seen):
    autocast = torch.autocast(case.device, dtype_named(case.autocast)) if case.autocast else contextlib.nullcontext()
    with getattr(torch, call.grad_mode)(), autocast, context():
        outputs = {f"output {index}": each for index, each in enumerate(block(*inputs.values()))}
        seen["grad mode"] = torch.is_grad_enabled()
    if "stored" in vars(block):
        outputs["stored"] = vars(block).pop("stored")
    tensors = {name: each for name, each in {**outputs, **inputs}.items() if isinstance(each, torch.Tensor)}
    tensors |= dict(block.named_buffers())
    seen |= {name: _seen(each) for name, each in tensors.items()}
    pairs = itertools.combinations(tensors.items(), 2)
    seen["aliases"] = [(first, second) for (first, a), (second, b) in pairs if _overlap(a, b)]
    return outputs


def _forward_ad(case, call, block, inputs, context, seen):
    with forward_ad.dual_level():
        inputs["x"] = forward_ad.make_dual(inputs["x"], inputs["x"].detach().flip(-1))
        for name, output in _forward(case, call, block, inputs, context, seen).items():
            tangent = forward_ad.unpack_dual(output).tangent
            seen[f"tangent of {name}"] = None if tangent is None else _derivative(tangent)


def _backward(call, block, inputs, outputs, rng, seen):
    if call.grad_mode == "inference_mode":
        return
    if call.edit == "others":
        for name, each in inputs.items():
            if isinstance(each, torch.Tensor) and name != "x" and not name.startswith("leaf"):
                each.copy_(each.detach().flip(-1))
    elif call.edit:
        edited = inputs["x"] if call.edit == "input" else rng.choice(list(outputs.values()))
        edited.mul_(0.5)
        seen |= {f"{name} after the edit": _seen(each) for name, each in outputs.items()}
    wanted = {**outputs, **inputs, **dict(block.named_parameters())}
    wanted = {name: each for name, each in wanted.items() if getattr(each, "requires_grad", False)}
    terms = [name for name in outputs if name in wanted]
    if call.partial_loss and len(terms) > 1:
        terms = rng.sample(terms, rng.randrange(1, len(terms)))
    losses = [_loss(outputs[name]) for name in terms]
    if not losses:
        return
    if call.backward in ("together", "separately"):
        for each in wanted.values():
            each.retain_grad()
        for loss in losses if call.backward == "separately" else [sum(losses)]:
            loss.backward()
        gradients = [each.grad for each in wanted.values()]
    else:
        gradients = _gradients(sum(losses), wanted, create_graph=call.backward == "twice")
    seen |= {f"gradient of {name}": _seen_gradient(each) for name, each in zip(wanted, gradients, strict=True)}
    if call.backward == "twice":
        penalty = sum(_loss(each) for each in gradients if each is not None)
        # With respect to an output, it depends on whether a backward formula reads its op's input or result.
        sources = {name: each for name, each in wanted.items() if name not in outputs}
        # One that is zero everywhere may be None or zeros, as torch's own formulas differ on that.
        seconds = _gradients(penalty, sources, materialize_grads=True)
        seen |= {f"second gradient of {name}": _derivative(each) for name, each in zip(sources, seconds, strict=True)}
        for name, gradient in zip(wanted, gradients, strict=True):
            if gradient is not None and isinstance(wanted[name], torch.nn.Parameter):
                gradient.mul_(0.5)  # As clipping does, in meta-learning.


def _gradients(loss, wanted, **options):
    return torch.autograd.grad(loss + _zero_of(loss), list(wanted.values()), allow_unused=True, **options)


def _zero_of(loss):
    """Lets a loss that is constant be differentiated."""
    return loss.new_zeros((), requires_grad=True)


def _loss(x):
    """A sum with fixed irregular weights, which every floating dtype holds exactly."""
    weights = torch.randint(-16, 17, x.shape, generator=torch.Generator().manual_seed(x.numel())) / 16
    return (x * weights.to(x)).sum()


def _seen(x):
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]
    properties = {"dtype": x.dtype, "shape": tuple(x.shape), "strides": strides, "requires_grad": x.requires_grad}
    return Seen(x.detach().clone(), properties)


def _derivative(x):
    return Seen(x.detach().clone(), {"shape": tuple(x.shape)}, is_gradient=True)


def _seen_gradient(x):
    """Torch's own kernels differ in the order of a gradient's strides, so only gaps count."""
    if x is None:
        return None
    is_dense = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous()
    return Seen(x.detach().clone(), {"dtype": x.dtype, "shape": tuple(x.shape)}, True, is_dense)


def _overlap(a, b):
    if not (a.numel() and b.numel()) or a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    places = torch.arange(a.untyped_storage().nbytes() // a.element_size())
    first, second = (places.as_strided(x.shape, x.stride(), x.storage_offset()).contiguous() for x in (a, b))
    return bool(torch.isin(first, second).any())
