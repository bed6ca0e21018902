"""DeepSpeed's ZeRO-3 trains a converted model as it trains the stock one, even if only some ranks run fused."""

import contextlib
import importlib.util
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

import leanops
from architectures import VOCABULARY, build, merely_routed
from ranks import WORLD, on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")]

ROWS = 2
FREES_AT_ONCE = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}


@contextlib.contextmanager
def deepspeed_on_this_rank():
    """The ranks serve other tests too, so its patch of `F.linear` must go again."""
    rank = str(dist.get_rank())
    variables = {"DS_ACCELERATOR": "cpu", "RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(WORLD)}
    with mock.patch.dict(os.environ, variables), mock.patch.object(F, "linear", F.linear):
        import deepspeed

        deepspeed.ops.__compatible_ops__.clear()  # Or it would compile collectives of its own.
        yield deepspeed


def trained(deepspeed, model, mode):
    """The losses of a few steps, what ran fused, and how many weights were gathered outside their modules."""
    zero = {"stage": 3, "reduce_bucket_size": 4096, "stage3_prefetch_bucket_size": 2048, **FREES_AT_ONCE}
    config = {"train_micro_batch_size_per_gpu": ROWS, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.3), config=config)
    generator, losses = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(4):
        tokens = torch.randint(4, VOCABULARY, (ROWS, 8), generator=generator)
        with mode():
            loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
    strays = sum(len(module._external_params) for module in model.modules())
    fused = " ".join(line.what for line in leanops.explain(model, tokens).fused)
    engine.destroy()
    return torch.stack(losses), fused, strays


@pytest.mark.parametrize(
    ("has_leaves", "patches_linear", "expected"),
    [
        (False, True, ["rms norm", "rotary"]),
        (True, True, ["residual + rms norm", "rotary", "silu gate"]),
        (True, False, ["GEMM + residual + rms norm", "rotary", "silu gate"]),
    ],
)
@on_ranks
def test_zero3_trains_a_model_that_was_partitioned_before_convert(has_leaves, patches_linear, expected):
    outcomes = []
    for is_converted in (False, True):
        with deepspeed_on_this_rank() as deepspeed:
            model = build("llama", "CausalLM", use_cache=False)
            if has_leaves:
                deepspeed.utils.set_z3_leaf_modules(model, ["LlamaDecoderLayer"])
            deepspeed.zero.Init(module=model, dtype=torch.float32, mem_efficient_linear=patches_linear)
            mode = merely_routed if dist.get_rank() % 2 else contextlib.nullcontext
            outcomes.append(trained(deepspeed, leanops.convert(model) if is_converted else model, mode))
    (stock_losses, _, stock_strays), (losses, fused, strays) = outcomes
    torch.testing.assert_close(losses, stock_losses)
    assert strays == stock_strays
    assert all(each in fused for each in expected), fused
