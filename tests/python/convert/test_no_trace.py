"""A capture, and a graph that raises, leave the process as the stock code would."""

import contextlib
import gc
import random
import threading
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import leanops
from leanops._convert import patterns
from own_models import WIDTH, pair
from programs import run_python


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


@pytest.mark.parametrize("is_called", [False, True])
def test_a_model_is_freed_although_its_class_refers_to_it(is_called):
    def build():
        class Local(nn.Linear):
            def forward(self, x):
                return F.gelu(super().forward(x)) * (2 if self is model else self.in_features)

        model = leanops.convert(Local(WIDTH, WIDTH))
        if is_called:
            assert is_fused(model, torch.randn(4, WIDTH))
        return [weakref.ref(each) for each in (Local, model, model.weight)]

    alive = build()
    for _ in range(2):  # A class is part of a cycle, and so is what it holds.
        gc.collect()
    assert [each() for each in alive] == [None] * 3


def fresh_block():
    """It has no graphs yet."""

    class Block(nn.Linear):
        def forward(self, x):
            return F.gelu(super().forward(x))

    return leanops.convert(Block(WIDTH, WIDTH))


@contextlib.contextmanager
def during_capture(action):
    """Runs `action` in another thread, while this one is halfway through each capture."""

    def fuse_later(graph, fuse=patterns.fuse):
        (thread := threading.Thread(target=action)).start()
        thread.join()
        return fuse(graph)

    with mock.patch.object(patterns, "fuse", fuse_later):
        yield


def test_a_capture_rewinds_no_generator_under_another_thread(device):
    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    def draw():
        drawn.append((random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=device).item()))

    block, x, drawn = fresh_block().to(device), torch.ones(4, WIDTH, device=device), []
    seed(), draw(), draw(), seed()
    with during_capture(draw):
        block(x)
    draw()
    assert drawn[2:] == drawn[:2]


def test_a_capture_hides_no_warning_of_another_thread():
    block = fresh_block()
    with during_capture(lambda: warnings.warn("look", stacklevel=1)), pytest.warns(UserWarning, match="look"):
        block(torch.ones(4, WIDTH))


FORKS = """
import os, signal, threading, time, torch, leanops
from leanops._convert import patterns

torch.set_num_threads(1)
is_capturing, fuse = threading.Event(), patterns.fuse
patterns.fuse = lambda graph: is_capturing.set() or time.sleep(0.3) or fuse(graph)
model = leanops.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()))
(thread := threading.Thread(target=model, args=(torch.ones(4),))).start()
is_capturing.wait()
if (child := os.fork()) == 0:
    signal.alarm(100)
    os._exit(0 if leanops.explain(model, torch.ones(2, 4)).fused else 1)
thread.join()
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.slow
def test_a_process_that_is_forked_during_a_capture_can_capture():
    run_python("-c", FORKS)


ON_THE_CPU = """
import leanops
from torch.utils.checkpoint import checkpoint

block = lambda: torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.LayerNorm(8))
model = leanops.convert(torch.nn.Sequential(block(), block()))
assert leanops.explain(model.eval(), torch.randn(2, 8)).fused
"""
IN_A_CHECKPOINT = """
for rows in (2, 3):
    output = checkpoint(model.train(), torch.randn(rows, 8), use_reentrant=False)
    assert "leanops" in output.grad_fn.name(), output.grad_fn
assert not torch.cuda.is_initialized()
"""
WITH_A_FAKE_GPU = f"""
import traceback, torch

touches = []
def touch(*args):
    touches.append("".join(traceback.format_stack(limit=6)))
    return 1
torch._C._cuda_getDeviceCount = torch._C._accelerator_getStream = torch._C._accelerator_getDeviceIndex = touch
torch.cuda._lazy_init = torch._C._cuda_init = touch
torch.cuda._device_count_nvml = lambda: 1  # This way of counting is harmless.
{ON_THE_CPU}
torch.utils.checkpoint.DefaultDeviceType.set_device_type("cuda")  # Or the checkpoint itself would ask.
{IN_A_CHECKPOINT}
assert not touches, "\\n".join(touches)
"""
THEN_IN_A_CHILD = f"""
import os, torch
{ON_THE_CPU}
if (child := os.fork()) == 0:
    os._exit(int(torch.ones(1, device="cuda").item() != 1))
assert os.waitpid(child, 0)[1] == 0
{IN_A_CHECKPOINT}
output.sum().backward()
assert leanops.explain(model.cuda(), torch.randn(2, 8, device="cuda")).fused
"""


@pytest.mark.slow
def test_a_model_on_the_cpu_asks_nothing_of_cuda_even_inside_a_checkpoint():
    run_python("-c", WITH_A_FAKE_GPU)


@pytest.mark.slow
@pytest.mark.cuda
def test_a_model_on_the_cpu_leaves_the_gpu_to_a_forked_child():
    run_python("-c", THEN_IN_A_CHILD)
