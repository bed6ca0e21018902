"""A checkpoint recomputes a captured block as its forward pass ran it."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from captured_blocks import (
    UNTRACEABLE,
    our_masks,
    replaced,
    stack,
    with_step,
)
from leanops._convert import patterns
from own_models import batch, results


def saves_gemms(context, op, *args, **kwargs):
    is_gemm = any(word in str(op) for word in ("mm", "linear"))
    return CheckpointPolicy.MUST_SAVE if is_gemm else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non_reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(saves_gemms)},
}


@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("step", [lambda self, x: x, UNTRACEABLE["branch"]], ids=["whole", "parts"])
def test_a_first_call_may_be_inside_checkpoints(options, step):
    def call(model, x):
        return checkpoint(lambda x: model[0](checkpoint(model, model[0](x), **options)), x, **options)

    stock, model = stack(with_step(step))
    actual = results(model, batch(), functools.partial(call, model))
    with our_masks():
        assert_close(actual, results(stock, batch(), lambda x: stock[0](stock(stock[0](x)))))


def test_recomputation_takes_the_graph_of_its_forward_pass_whatever_has_happened_since(monkeypatch):
    """Here the graph for any length saves one tensor more than that for the first length."""

    def fuse_and_save_more(graph, fuse=patterns.fuse):
        summary, (output,) = fuse(graph), graph.find_nodes(op="output")
        if any(node.name.startswith("s") for node in graph.find_nodes(op="placeholder")):
            with graph.inserting_before(output):
                graph.call_function(torch.sin, (output.args[0][0],))
        return summary

    def two_passes(model, x, run):
        return torch.cat([run(model, x), run(lambda x: model(model(x[:, :4]).repeat(1, 2, 1)), x)], 1)

    monkeypatch.setattr(patterns, "fuse", fuse_and_save_more)
    stock, model = stack(with_step(lambda self, x: x))
    with contextlib.ExitStack() as changes:

        def call(x):
            output = two_passes(model, x, functools.partial(checkpoint, use_reentrant=False))
            changes.enter_context(nn.modules.module.register_module_forward_hook(lambda *_: None))
            changes.enter_context(replaced(model[0].mlp.drop, "p", 0.75))
            torch.autograd.grad(output.sum(), x, retain_graph=True)
            return output

        actual = results(model, batch(), call)
    with our_masks():
        assert_close(actual, results(stock, batch(), lambda x: two_passes(stock, x, lambda function, x: function(x))))
