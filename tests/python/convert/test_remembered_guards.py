"""A block that has not changed skips most of its guards, and one that has is checked in full."""

import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import leanops
from leanops._convert.capture.guards import CodeGuard
from leanops._convert.capture.runner import capture_of
from leanops._convert.dropout.entrance import routed_forward
from leanops._snapshot import has_snapshots
from leanops._torch.guard_tree import GuardTree
from own_models import WIDTH, batch, pair

pytestmark = pytest.mark.skipif(not has_snapshots(), reason="this Python allows no snapshots")

GAINS = [1.5]


class Settings:
    """Dynamo's guard on the gain runs the property."""

    gain = property(lambda self: GAINS[0])

    def __getattribute__(self, name):
        return super().__getattribute__(name)


class Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings = Settings()

    def forward(self, x):
        return x * self.settings.gain


class Doubles(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.others = nn.Linear(WIDTH, WIDTH), nn.ModuleDict({"first": Scales()})
        self.register_buffer("shift", batch())
        self.scales, self.names = [2.0], {"first"}

    def forward(self, x):
        x = F.gelu(self.linear(x + self.shift)) * self.scales[0] * len(self.scales)
        for name, other in self.others.items():
            x = other(x) if name in self.names else x
        return x + 1 if hasattr(self, "late") else x


def warm_up(model, x):
    for _ in range(3):
        model(x)


@pytest.fixture
def full_checks():
    with mock.patch.object(GuardTree, "_check_all", autospec=True, side_effect=GuardTree._check_all) as spy:
        yield spy
        spy.reset_mock()


def supports(model, x):
    return capture_of(model)._last.supports((routed_forward, model, (x,), {}))


def set_data(make):
    def change(block):
        block.linear.weight.data = make(block.linear.weight.data)

    return change


CHANGES = {
    "requires_grad": lambda block: block.linear.weight.requires_grad_(False),
    "dtype": set_data(lambda weight: weight.float()),
    "sizes": set_data(lambda weight: weight[:1]),
    "strides": set_data(lambda weight: weight.T),
    "rank": set_data(lambda weight: weight[None]),
    "in_place": lambda block: block.shift.transpose_(0, 1),
    "swapped": lambda block: torch.utils.swap_tensors(block.linear.bias, nn.Parameter(block.linear.bias.float())),
    "device": lambda block: block.to("meta"),
    "sparse": lambda block: setattr(block, "shift", block.shift.to_sparse()),
    "subclass": lambda block: setattr(block.linear.bias, "__class__", type("Sub", (nn.Parameter,), {})),
    "no_bias": lambda block: setattr(block.linear, "bias", None),
    "class": lambda block: setattr(block.linear, "__class__", Doubles),
    "dict": lambda block: setattr(block.linear, "__dict__", {**vars(block.linear), "forward": torch.sin}),
    "hook": lambda block: block.linear.register_forward_pre_hook(lambda *_: None),
    "item": lambda block: block.scales.__setitem__(0, 3.0),
    "length": lambda block: block.scales.append(3.0),
    "set": lambda block: block.names.clear(),
    "child": lambda block: block.others.update({"first": nn.Sigmoid()}),
    "new_child": lambda block: block.others.update({"second": nn.Tanh()}),
    "late_attribute": lambda block: setattr(block, "late", 1),
    "late_buffer": lambda block: block.register_buffer("late", None),
    "late_parameter": lambda block: block.register_parameter("late", None),
    "late_child": lambda block: block.add_module("late", nn.Tanh()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed_after_the_full_check_has_stopped(name, full_checks):
    _, model = pair(Block())
    warm_up(model, x := batch())
    full_checks.reset_mock()
    assert supports(model, x)
    assert not full_checks.called
    CHANGES[name](model)
    assert not supports(model, x)


def test_what_no_snapshot_covers_is_still_checked():
    stock, model = pair(Block())
    warm_up(model, x := batch())
    for other in (x.float(), x[0], model.shift, x.clone().requires_grad_()):
        assert not supports(model, other)
    for mode in (torch.no_grad, lambda: torch.autocast("cpu"), torch._C._AutoDispatchBelowAutograd):
        with mode():
            assert not supports(model, x)
    with mock.patch(f"{__name__}.GAINS", [3.0]):
        assert not supports(model, x)
    assert supports(model, x)
    assert_close(model(x), stock(x))


def test_layers_that_share_a_graph_are_told_apart():
    stock, model = pair(nn.Sequential(Block(), Block(), Block()))
    warm_up(model, x := batch())
    for each in (stock, model):
        each[1].scales[0] = 3.0
    for _ in range(3):
        assert_close(model(x), stock(x))


def test_threads_share_the_snapshots():
    stock, model = pair(nn.Sequential(Block(), Block()))
    inputs = [batch() + index for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs)), list(map(stock, inputs)))


def test_a_snapshot_keeps_no_part_of_a_block_alive():
    _, model = pair(Block())
    warm_up(model, batch())
    parts = [weakref.ref(each) for each in (model.linear, model.linear.weight, model.shift, model.others.first)]
    model.linear = model.shift = model.others = None
    gc.collect()
    assert [each() for each in parts] == [None] * 4


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_graph_is_withdrawn_by_a_reset_or_when_what_it_knows_by_address_dies(is_reset):
    model = Block().double()
    model.others["first"] = type("Own", (nn.Tanh,), {})()
    own = weakref.ref(type(model.others["first"]))
    warm_up(leanops.convert(model), batch())
    trace = capture_of(model)._last.trace
    assert trace.is_valid()
    if is_reset:
        torch.compiler.reset()
    else:
        model.others["first"] = None
        for each in vars(inspect).values():  # Early releases of Python 3.12 keep classes in a cache there.
            getattr(each, "cache_clear", int)()
        gc.collect()
        assert own() is None
    assert not trace.is_valid()


@pytest.mark.parametrize("has_lora", [False, True])
def test_the_steps_of_a_training_run_need_no_full_check(has_lora, full_checks):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    family = transformers.LlamaConfig if has_lora else transformers.BertConfig
    model = transformers.AutoModel.from_config(family(num_hidden_layers=2, **sizes))
    if has_lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW(leanops.convert(model).parameters())

    def train():
        for _ in range(4):
            model.train()
            model(torch.randint(32, (2, 5))).last_hidden_state.sum().backward()
            optimizer.step()
            model.zero_grad()

    train()
    assert full_checks.called
    full_checks.reset_mock()
    with mock.patch.object(CodeGuard, "_search") as search:
        train()
    assert not full_checks.called
    assert not search.called
