"""A capture, and a graph that raises, leave the process as the stock code would."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import leanops
from own_models import WIDTH, pair


def modes():
    torch.autocast_increment_nesting()
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocast, torch.autocast_decrement_nesting()


def is_fused(model, *args):
    return bool(leanops.explain(model, *args).fused)


class Switching(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(10, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, index):
        with torch.autocast("cpu", torch.float16, cache_enabled=False), torch.enable_grad():
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                rows = self.table(index)
            rows = rows.sin().float()
        return F.gelu(self.linear(rows))


AROUND = {
    "nothing": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_an_error_in_a_graph_leaves_every_mode_as_it_was(around):
    model = leanops.convert(Switching())
    with around():
        before = modes()
        assert is_fused(model, torch.tensor([1, 2]))
        for _ in range(2):
            with pytest.raises(IndexError, match="index out of range in self"):
                model(torch.tensor([1, 99]))
            assert modes() == before
        assert is_fused(model, torch.tensor([1, 2]))


class EndsInFloat32(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = F.gelu(self.linear(x))
        with torch.autocast("cpu", enabled=False):
            return self.norm(x.float())


def test_ctrl_c_in_a_graph_leaves_every_mode_as_it_was():
    def interrupt_in_float32(x):
        if not torch.is_autocast_enabled("cpu"):
            raise KeyboardInterrupt
        return x

    model, x = leanops.convert(EndsInFloat32()), torch.randn(4, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        before = modes()
        assert is_fused(model, x)
        with pytest.raises(KeyboardInterrupt), torch.autograd.graph.saved_tensors_hooks(interrupt_in_float32, id):
            model(x)
        assert modes() == before


def test_a_checkpoints_early_stop_leaves_no_stale_weight_in_autocasts_cache():
    def losses(model):
        optimiser, found = torch.optim.SGD(model[1].parameters(), 1.0), []
        for _ in range(4):
            with torch.autocast("cpu", torch.bfloat16):
                hidden = checkpoint(model[0], x, use_reentrant=False)
                found.append(F.linear(hidden, model[1].weight, model[1].bias).float().mean())
            optimiser.zero_grad()
            found[-1].backward()
            optimiser.step()
            assert modes() == before
        return found

    x, before = torch.randn(4, WIDTH), modes()
    stock, model = (each.float() for each in pair(nn.ModuleList([EndsInFloat32(), nn.Linear(WIDTH, 1)])))
    assert_close(losses(model), losses(stock), atol=0.1, rtol=0.05)


class AsksForAttributes(nn.Linear):
    def forward(self, x):
        scale = getattr(self, "scale", 2.0) if not hasattr(x, "scale") else x.scale
        return F.gelu(super().forward(x)) * getattr(self.weight, "scale", scale)


def test_a_block_that_asks_for_a_missing_attribute_is_freed_with_its_input():
    model, x = leanops.convert(AsksForAttributes(WIDTH, WIDTH)), torch.randn(4, WIDTH)
    assert is_fused(model, x)
    alive = [weakref.ref(each) for each in (x, model, model.weight)]
    del model, x
    gc.collect()
    assert [each() for each in alive] == [None] * 3
