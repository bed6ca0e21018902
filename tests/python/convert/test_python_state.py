"""A graph follows every Python value that its block reads, or the block is not captured and `explain` says why."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import operator
import os
import random
import sys
import threading
import time
import types
import typing
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import leanops
from leanops._convert import patterns
from own_models import WIDTH, batch, pair

THIS = sys.modules[__name__]


def blocks(step, prepare=lambda block: None):
    """A stock block and a converted one, of a class with graphs of its own, that end in `step(self, x)`."""

    class Block(nn.Module):
        scale, scales = 2.0, [2.0]

        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return step(self, F.gelu(self.linear(x)))

        def twice(self, x, factor=2):
            return x * factor

        def thrice(self, x):
            return x * 3

        @property
        def gain(self):
            return 2.0

        @classmethod
        def scaled(cls, x):
            return x * cls.scale

    models = pair(Block())
    for model in models:
        prepare(model)
    return models


def is_fused(model):
    return bool(leanops.explain(model, batch()).fused)


class Settings:
    scale = 2.0
    table = {"scale": 2.0}  # noqa: RUF012

    def __init__(self):
        self.own = 2.0


class Inherits(Settings):
    pass


class Mode(enum.Enum):
    DOUBLE, TRIPLE = 2, 3


class Child(nn.Module):
    def forward(self, x, factor=2.0, *, shift=0.0):
        return x * factor + shift


def helper(x, factor=2.0):
    return x * factor


def closing_over(options):
    class Closing(nn.Module):
        def forward(self, x):
            return x * options["gain"]

    return Closing()


SCALE, MODE, SETTINGS, OPTIONS, ACTIVATIONS = 2.0, Mode.DOUBLE, Inherits(), {"gain": 2.0}, {"chosen": torch.sin}
flags = types.ModuleType("flags")
flags.scale = 2.0


def patched(owner, name, value):
    return mock.patch.object(owner, name, value, create=True)


@contextlib.contextmanager
def assigned(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


def calls_child(self, x):
    return self.child(x)


class Meta(type):
    scale = 2.0


class WithMeta(metaclass=Meta):
    pass


class Slotted:
    __slots__ = ("scale",)


class Three:
    scale = 3.0


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    scale: float = 2.0
    extras: list = dataclasses.field(default_factory=list)


class Pair(typing.NamedTuple):
    value: torch.Tensor
    scale: float = 2.0


def scaling_by(settings):
    return lambda x: x * settings.scale


def holding(name, make):
    return lambda block: setattr(block, name, make())


def slotted():
    (settings := Slotted()).scale = 2.0
    return settings


def reads_settings(self, x):
    return x * self.settings.scale


def new_scale(block):
    return assigned(block.settings, "scale", 3.0)


helper.scale = 2.0

# The step, the change, and how the block is prepared.
FOLLOWED = {
    "class_attribute": (lambda self, x: x * Settings.scale, lambda _: patched(Settings, "scale", 3.0)),
    "by_type": (lambda self, x: x * type(self).scale, lambda m: patched(type(m), "scale", 3.0)),
    "by_getattr": (lambda self, x: x * getattr(Settings, "late", 2), lambda _: patched(Settings, "late", 3)),
    "by_dunder_class": (lambda self, x: x * self.__class__.scale, lambda m: patched(type(m), "scale", 3.0)),
    "by_attrgetter": (
        lambda self, x: x * operator.attrgetter("scale")(Settings),
        lambda _: patched(Settings, "scale", 3.0),
    ),
    "metaclass": (lambda self, x: x * WithMeta.scale, lambda _: patched(Meta, "scale", 3.0)),
    "new_instance": (lambda self, x: x * Inherits().scale, lambda _: patched(Settings, "scale", 3.0)),
    "new_dataclass": (lambda self, x: Result(x).value * Pair(x).scale * SCALE, lambda _: patched(THIS, "SCALE", 3.0)),
    "function_attribute": (lambda self, x: x * helper.scale, lambda _: patched(helper, "scale", 3.0)),
    "namespace": (reads_settings, new_scale, holding("settings", lambda: argparse.Namespace(scale=2.0))),
    "slots": (reads_settings, new_scale, holding("settings", slotted)),
    "class_in_closure": (
        lambda self, x: self.function(x),
        lambda m: assigned(m, "function", scaling_by(Three)),
        holding("function", lambda: scaling_by(Settings)),
    ),
    "partial": (
        lambda self, x: self.function(x),
        lambda m: mock.patch.dict(m.function.keywords, factor=3.0),
        holding("function", lambda: functools.partial(helper, factor=2.0)),
    ),
    "classmethod": (lambda self, x: self.scaled(x), lambda m: patched(type(m), "scale", 3.0)),
    "hidden_by_subclass": (lambda self, x: x * SETTINGS.scale, lambda _: patched(Inherits, "scale", 3.0)),
    "hidden_by_instance": (lambda self, x: x * SETTINGS.scale, lambda _: patched(SETTINGS, "scale", 3.0)),
    "hidden_by_property": (lambda self, x: x * SETTINGS.own, lambda _: patched(Inherits, "own", property(lambda _: 3))),
    "property": (lambda self, x: x * self.gain, lambda m: patched(type(m), "gain", property(lambda _: 3))),
    "class_list": (lambda self, x: x * self.scales[0], lambda m: patched(type(m), "scales", [3.0])),
    "global": (lambda self, x: x * SCALE, lambda _: patched(THIS, "SCALE", 3.0)),
    "global_enum": (lambda self, x: x * MODE.value, lambda _: patched(THIS, "MODE", Mode.TRIPLE)),
    "global_dict": (lambda self, x: x * OPTIONS["gain"], lambda _: mock.patch.dict(OPTIONS, gain=3.0)),
    "global_table": (
        lambda self, x: ACTIVATIONS["chosen"](x),
        lambda _: mock.patch.dict(ACTIVATIONS, chosen=torch.cos),
    ),
    "hidden_builtin": (lambda self, x: x * abs(-2), lambda _: patched(THIS, "abs", lambda _: 3)),
    "module_attribute": (lambda self, x: x * flags.scale, lambda _: patched(flags, "scale", 3.0)),
    "default": (lambda self, x: helper(x), lambda _: assigned(helper, "__defaults__", (3.0,))),
    "method_default": (lambda self, x: self.twice(x), lambda m: assigned(type(m).twice, "__defaults__", (3,))),
    "child_default": (calls_child, lambda _: assigned(Child.forward, "__defaults__", (3.0,)), holding("child", Child)),
    "keyword": (calls_child, lambda _: mock.patch.dict(Child.forward.__kwdefaults__, shift=1), holding("child", Child)),
    "torch_default": (
        lambda self, x: F.layer_norm(x, (WIDTH,)),
        lambda _: assigned(F.layer_norm, "__defaults__", (None, None, 1.0)),
    ),
    "reloaded_code": (
        calls_child,
        lambda _: assigned(Child.forward, "__code__", (lambda self, x, factor, *, shift: -x).__code__),
        holding("child", Child),
    ),
    "child_closure": (
        calls_child,
        lambda _: mock.patch.dict(OPTIONS, gain=3.0),
        holding("child", lambda: closing_over(OPTIONS)),
    ),
    "bound_method": (
        lambda self, x: self.mix(x),
        lambda m: assigned(m, "mix", m.thrice),
        lambda m: setattr(m, "mix", m.twice),
    ),
    "bound_elsewhere": (
        lambda self, x: self.again(x),
        lambda m: assigned(m, "again", nn.Linear.forward.__get__(m.other)),
        lambda m: (
            setattr(m, "other", copy.deepcopy(m.linear).requires_grad_(False)),
            m.other.weight.neg_(),
            setattr(m, "again", m.linear.forward),
        ),
    ),
    "same_code_other_default": (
        lambda self, x: self.function(x),
        lambda m: assigned(m, "function", types.FunctionType(helper.__code__, globals(), argdefs=(3.0,))),
        lambda m: setattr(m, "function", helper),
    ),
    "hidden_weight": (lambda self, x: x, lambda m: mock.patch.dict(vars(m.linear), weight=2 * m.linear.weight)),
    "hidden_child": (lambda self, x: x, lambda m: mock.patch.dict(vars(m), linear=torch.sin)),
    "tensor_method": (lambda self, x: x.sin(), lambda _: patched(torch.Tensor, "sin", lambda x: torch.cos(x))),
    "tensor_operator": (
        lambda self, x: x + x,
        lambda _: patched(torch.Tensor, "__add__", lambda x, y: torch.mul(x, y)),
    ),
    "default_dtype": (lambda self, x: x * torch.get_default_dtype().itemsize, lambda _: default_dtype(torch.float64)),
}


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_graph_follows_a_change_and_its_undoing(name):
    step, change, *prepare = FOLLOWED[name]
    stock, model = blocks(step, *prepare)
    x = batch()
    assert is_fused(model)
    before = model(x)
    assert_close(before, stock(x))
    with change(stock):
        expected = stock(x)
    with change(model):
        actual = [model(x), model(x)]
    assert not torch.allclose(expected, before)
    assert_close(actual, [expected, expected])
    assert_close(model(x), before)
    assert is_fused(model)


def test_layers_that_hold_different_methods_each_run_their_own():
    stock, _ = blocks(lambda self, x: self.mix(x))
    layers = [copy.deepcopy(stock) for _ in range(4)]
    for index, layer in enumerate(layers):
        layer.mix = layer.twice if index % 2 else layer.thrice
    stock, model = pair(nn.Sequential(*layers))
    assert_close(model(batch()), stock(batch()))
    assert not leanops.explain(model, batch()).stock


@functools.cache
def cached_noise():
    return torch.randn(WIDTH, dtype=torch.float64)


@torch.compiler.assume_constant_result
def assumed_constant():
    return SCALE


def remembers(self, x):
    self.past.append(x.detach())
    return sum(self.past)


def counts_on_its_class(self, x):
    type(self).scale += 1
    return x


def counts_in_a_global(self, x):
    global SCALE
    SCALE = SCALE + 0
    return x


def catches(self, x):
    try:
        return x * torch.linalg.cholesky(x[0, :1, :1] - 1e3)
    except RuntimeError:
        return x


def suppresses(self, x):
    with contextlib.suppress(RuntimeError):
        x = x * torch.linalg.cholesky(x[0, :1, :1] - 1e3)
    return x


class Swallows:
    def __enter__(self):
        pass

    def __exit__(self, *error):
        return True


def swallows(self, x):
    with Swallows():
        x = x * torch.linalg.cholesky(x[0, :1, :1] - 1e3)
    return x


def chooses_a_kernel(self, x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x, x)


@torch.inference_mode()
def infers(x):
    return x.sin()


def imports(self, x):
    from os import getpid

    return x * (getpid() % 7 + 1)


@torch.compiler.allow_in_graph
def untraced(x):
    return x * 2


class Caches(nn.Module):
    @functools.cache  # noqa: B019
    def noise(self):
        return torch.ones(WIDTH)

    def forward(self, x):
        return x + self.noise()


def counting():
    calls = 0

    def count(x):
        nonlocal calls
        calls += 1
        return x * calls

    return count


local = threading.local()
local.scale = 2.0

# The step, words of the reason, and how the block is prepared.
REFUSED = {
    "environment": (lambda self, x: x * float(os.environ.get("LEANOPS_GAIN", "2")), "the module os"),
    "held_environment": (
        lambda self, x: x * float(self.variables.get("LEANOPS_GAIN", "2")),
        "os._Environ",
        lambda m: setattr(m, "variables", os.environ),
    ),
    "held_getenv": (
        lambda self, x: x * float(self.read("LEANOPS_GAIN", "2")),
        "calls getenv",
        lambda m: setattr(m, "read", os.getenv),
    ),
    "clock": (lambda self, x: x * (self.clock() > 0), "calls time", lambda m: setattr(m, "clock", time.time)),
    "import": (imports, "the module os"),
    "random": (lambda self, x: x * random.random(), "the module random"),
    "own_random": (
        lambda self, x: x * self.dice.random(),
        "random.Random",
        lambda m: setattr(m, "dice", random.Random(1)),
    ),
    "deque": (remembers, "collections.deque", lambda m: setattr(m, "past", collections.deque(maxlen=2))),
    "thread_local": (lambda self, x: x * local.scale, "_thread._local"),
    "cache": (lambda self, x: x * cached_noise(), "cached_noise, whose result is cached"),
    "cached_method": (calls_child, "noise, whose result is cached", holding("child", Caches)),
    "iterator": (lambda self, x: x * next(self.steps), "itertools.count", holding("steps", itertools.count)),
    "closure_write": (lambda self, x: self.count(x), "sets calls", holding("count", counting)),
    "assumed_constant": (lambda self, x: x * assumed_constant(), "whose result is cached"),
    "allowed_in_graph": (lambda self, x: untraced(x), "calls untraced"),
    "class_dict": (lambda self, x: x * Settings.table["scale"], "reads Settings.table"),
    "dict_of_class": (lambda self, x: x * Settings.__dict__["scale"], "__dict__ of a Settings"),
    "dict_of_instance": (lambda self, x: x * self.__dict__.get("late", 2), "__dict__ of a Block"),
    "vars": (lambda self, x: x * vars(self).get("late", 2), "calls vars"),
    "class_write": (counts_on_its_class, "sets scale"),
    "global_write": (counts_in_a_global, "sets SCALE"),
    "identity": (lambda self, x: x * (id(self) > 0), "calls id"),
    "is_compiling": (lambda self, x: x * (1 + torch.compiler.is_compiling()), "asks is_compiling()"),
    "is_dynamo_compiling": (
        lambda self, x: x * (1 + self.ask()),
        "asks is_dynamo_compiling()",
        lambda m: setattr(m, "ask", torch.compiler.is_dynamo_compiling),
    ),
    "process_group": (lambda self, x: x * (1 + torch.distributed.is_initialized()), "calls is_initialized"),
    "autograd_state": (lambda self, x: x * (1 + self.linear.weight.is_leaf), "Tensor.is_leaf"),
    "except": (catches, "inside a try statement"),
    "suppress": (suppresses, "contextlib.suppress"),
    "context_manager": (swallows, "enters a context manager"),
    "sdpa_kernel": (chooses_a_kernel, "calls sdpa_kernel"),
    "inference_mode": (lambda self, x: infers(x).clone(), "inference_mode"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_anything_else_runs_the_stock_code_and_is_explained(name):
    step, words, *prepare = REFUSED[name]
    stock, model = blocks(step, *prepare)
    outputs = []
    for each in (stock, model):
        random.seed(0)
        outputs.append([each(batch() + index) for index in range(4)])
    assert_close(*outputs)
    report = leanops.explain(model, batch())
    assert not report.fused
    assert words in str(report)


def test_transformers_spelling_of_is_compiling_is_refused_too():
    utils = pytest.importorskip("transformers.utils")
    ask = utils.is_torchdynamo_compiling
    stock, model = blocks(lambda self, x: x * (1 + ask()))
    assert_close(model(batch()), stock(batch()))


def test_a_try_statement_around_no_tensor_op_is_captured():
    def step(self, x):
        try:
            scale = self.missing
        except AttributeError:
            scale = 2
        return x * scale

    stock, model = blocks(step)
    assert is_fused(model)
    stock.missing = model.missing = 3
    assert_close(model(batch()), stock(batch()))


def test_a_numpy_number_is_followed():
    stock, model = blocks(reads_settings, holding("settings", lambda: types.SimpleNamespace(scale=np.sqrt(2))))
    for scale in (np.sqrt(2), np.sqrt(3), np.float32(5)):
        stock.settings.scale = model.settings.scale = scale
        assert_close(model(batch()), stock(batch()))


def test_a_cached_parametrisation_runs_once():
    def outputs(model):
        found = [model(batch())]
        with parametrize.cached():
            found += [model(batch()) for _ in range(3)]
        return [*found, model(batch())]

    stock, _ = blocks(lambda self, x: x)
    nn.utils.parametrizations.spectral_norm(stock.linear).parametrizations.weight.original.data.normal_()
    assert_close(*map(outputs, pair(stock)))


def test_a_checkpoints_recomputation_repeats_a_write():
    def step(self, x):
        self.seen.append(x.shape)
        return x.sin()

    models = blocks(step, lambda block: setattr(block, "seen", []))
    for model in models:
        for _ in range(2):
            checkpoint(model, batch(), use_reentrant=False).sum().backward()
    assert models[1].seen == models[0].seen


def test_an_error_in_a_later_call_is_the_stock_codes_and_follows_its_writes():
    class Lookup(nn.Linear):
        def forward(self, x, index):
            self.last = index
            return F.gelu(super().forward(x))[index]

    model, bad = leanops.convert(Lookup(WIDTH, WIDTH).double()), torch.tensor([99])
    model(batch(), torch.tensor([0]))
    with pytest.raises(IndexError, match="index 99 is out of bounds"):
        model(batch(), bad)
    assert model.last is bad
    assert leanops.explain(model, batch(), torch.tensor([0])).fused


def test_an_error_from_the_users_hook_is_not_swallowed():
    errors = [RuntimeError("the disk is full")]

    def pack(x):
        if errors:
            raise errors.pop()
        return x

    _, model = blocks(lambda self, x: x)
    model(batch())
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), pytest.raises(RuntimeError, match="disk"):
        model(batch())
    assert is_fused(model)


def attends(self, x):
    return (x @ x.mT + self.bias).softmax(-1) @ x


def with_bias(block):
    block.bias = torch.arange(36.0).double().view(6, 6).sin()


def test_forward_ad_works_after_a_capture():
    def tangent(model):
        model(batch())
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(batch(), batch().cos()))).tangent

    assert_close(*map(tangent, blocks(attends, with_bias)))


def test_a_tensor_from_inference_mode_may_be_read_in_training():
    def gradients(model):
        model(batch())
        with torch.inference_mode():
            with_bias(model)
            model(batch())
        outputs = [model(batch()), checkpoint(model, batch(), use_reentrant=False)]
        return [torch.autograd.grad(each.square().sum(), model.linear.weight) for each in outputs]

    assert_close(*map(gradients, blocks(attends, with_bias)))


@pytest.mark.parametrize(
    "mode", [lambda: sdpa_kernel(SDPBackend.MATH), torch.inference_mode], ids=["sdpa", "inference"]
)
def test_a_graph_runs_only_under_the_modes_that_it_was_made_for(mode):
    _, model = blocks(lambda self, x: F.scaled_dot_product_attention(x, x, x))
    x = batch()
    with mock.patch.object(patterns, "fuse", side_effect=patterns.fuse) as fuse, torch.no_grad():
        for _ in range(2):
            model(x)
            with mode():
                model(x)
        assert fuse.call_count == 2
