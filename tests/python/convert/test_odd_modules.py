"""Unusual modules are routed too. One that cannot bear a method on its instance is left working, and is named."""

import abc
import copy
import inspect

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.overrides import has_torch_function
from torch.testing import assert_close

import leanops
from leanops.distributed import shard_batch
from own_models import WIDTH, Calls, batch, pair, results, warnings_in


class Drops(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.25)


def assert_routed(model):
    assert_close(results(model, batch()), results(model, batch(), lambda x: leanops.dropout(x, 0.25)))


class Static(nn.Module):
    @staticmethod
    def forward(x):
        return F.dropout(x, 0.25)


class SuperByType(Drops):
    def forward(self, x):
        return super(type(self), self).forward(x)


class SuperByClass(Drops):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


class Dispatches(nn.Sequential):
    def __init__(self):
        super().__init__(Drops())

    def forward(self, x):
        return self[0](x) if type(self[0]) is Drops else -x


class LooksUp(Dispatches):
    def forward(self, x):
        return self[0](x) * SIGNS[type(self[0])]


SIGNS = {Drops: -1}


class Registered(abc.ABCMeta):
    pass


class WithMetaclass(Drops, metaclass=Registered):
    pass


class Reduces(Drops):
    def __reduce__(self):
        return Reduces, ()


class Lazy(nn.modules.lazy.LazyModuleMixin, Drops):
    cls_to_become = Drops

    def initialize_parameters(self, x):
        pass


class Copies(Drops):
    def __copy__(self):
        other = Copies()
        vars(other).update(vars(self))
        return other


LEFT = {
    Static: "its forward is not a plain method",
    Reduces: "it pickles in its own way",
    Copies: "it copies in its own way",
}


@pytest.mark.parametrize("cls", LEFT, ids=lambda cls: cls.__name__)
def test_a_module_that_cannot_be_wrapped_runs_as_stock_and_is_named(cls, caplog):
    model = leanops.convert(cls())
    assert [LEFT[cls] in each for each in warnings_in(caplog)] == [True]
    assert_close(results(model, batch()), results(cls(), batch()))


@pytest.mark.parametrize("cls", LEFT, ids=lambda cls: cls.__name__)
def test_the_first_sharded_pass_leaves_such_a_module_too(cls):
    model = cls()
    model.drop = nn.Dropout()
    shard_batch(leanops.convert(model), 0, 2)
    assert "forward" not in vars(model)
    assert_close(results(model, batch()), results(cls(), batch()))


@pytest.mark.parametrize("cls", [SuperByType, SuperByClass, Dispatches, LooksUp, WithMetaclass, Lazy])
def test_a_module_that_a_subclass_would_break_is_routed(cls, caplog):
    model, sign = leanops.convert(cls()), -1 if cls is LooksUp else 1
    for _ in range(2):
        assert_close(results(model, batch()), results(model, batch(), lambda x: sign * leanops.dropout(x, 0.25)))
    assert not warnings_in(caplog)


def test_init_subclass_sees_no_new_class():
    registry = {}

    class Base(Drops):
        def __init_subclass__(cls, name):
            registry[name] = cls

    class Model(Base, name="model"):
        __slots__ = ("slot",)

    assert_routed(copy.deepcopy(leanops.convert(Model())))
    assert registry == {"model": Model}


class Yields(nn.Module):
    def steps(self, x):
        yield F.dropout(x, 0.25)

    def forward(self, x):
        return next(self.steps(x))


def test_a_generator_is_routed_by_its_caller_or_else_named(caplog):
    class Streams(nn.Module):
        forward = Yields.steps

    assert_routed(leanops.convert(Yields(), portable=True))
    assert not warnings_in(caplog)
    leanops.convert(Streams(), portable=True)
    assert "Streams may call dropout" in warnings_in(caplog)[-1]


def test_a_module_that_was_built_from_a_converted_ones_class_can_be_converted():
    assert_routed(leanops.convert(type(leanops.convert(Drops()))()))


def test_code_that_cannot_be_read_is_left_and_named(caplog):
    class Unbound:
        @property
        def __class__(self):
            raise LookupError("unbound proxy")

        def __call__(self, x):
            return x

    proxy = Unbound()
    model = leanops.convert(nn.Sequential(Calls(lambda x: proxy(x)), Drops()), portable=True)
    assert "unbound proxy" in warnings_in(caplog)[0]
    assert_routed(model)


def test_getfullargspec_sees_the_stock_arguments():
    assert inspect.getfullargspec(leanops.convert(Drops()).forward) == inspect.getfullargspec(Drops().forward)


def test_a_large_child_is_spared_the_mode_and_still_scripts():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))

        def forward(self, x):
            return F.dropout(self.body(x), 0.25, self.training)

    stock, model = pair(Model())
    assert_close(results(torch.jit.script(model), batch()), results(stock, batch()))
    seen = []
    model.body[0].register_forward_hook(lambda _, inputs, output: seen.append(has_torch_function(inputs)))
    expected = results(stock, batch(), lambda x: leanops.dropout(stock.body(x), 0.25))
    assert_close(results(model, batch()), expected)
    assert seen == [False]


@pytest.mark.parametrize(
    "function",
    [lambda x: x * F.dropout(x[0, 0]), lambda x: x + F.scaled_dot_product_attention(x[0], x[0], x[0], None, 0.5)],
    ids=["dropout", "attention"],
)
def test_a_sharded_call_without_a_batch_is_torchs_and_is_named(function, caplog):
    stock, model = pair(Calls(function))
    shard_batch(model, 0, 2, dim=1)
    assert_close(results(model, batch()), results(stock, batch()))
    assert "with arguments that leanops does not support" in warnings_in(caplog)[0]


def test_attention_with_heads_folded_into_the_batch_is_contiguous_as_torchs_is(device):
    stock, model = pair(Calls(lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.5)), device)
    x = batch(device).transpose(0, 1)
    assert model(x).stride() == stock(x).stride()


def test_a_device_that_the_ops_do_not_run_on_keeps_torchs_dropout(caplog):
    model = leanops.convert(Drops(), portable=True)
    with FakeTensorMode():
        assert model(torch.empty(2, 3, device="xla")).shape == (2, 3)
    assert "with arguments that leanops does not support" in warnings_in(caplog)[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_module_that_drops_in_eval_too_exports_to_onnx():
    onnx = pytest.importorskip("onnx", reason="needs onnx")
    pytest.importorskip("onnxscript", reason="torch's exporter needs onnxscript")
    program = torch.onnx.export(leanops.convert(Drops()).eval(), (batch().float(),), verbose=False)
    onnx.checker.check_model(program.model_proto)
    assert "Dropout" in [node.op_type for node in program.model_proto.graph.node]
