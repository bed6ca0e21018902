"""Plans of one step, and a look at the plans that other code runs."""

import contextlib
import os
from unittest import mock

import torch

from leanops import _plans
from leanops._convert.capture import graphs
from leanops._plans import AttentionOptions, Plan, Slot


def run_step(name, *args, **kwargs):
    """Runs the step that this method of `Plan` adds, and returns a tuple of its results."""
    plan = Plan()
    results = getattr(plan, name)(*args, **kwargs)
    return tuple(plan.run(*([results] if isinstance(results, Slot) else results)))


def attention(query, key, value, *options, **keywords):
    """Takes the fields of `AttentionOptions`."""
    return run_step("attention", query, key, value, AttentionOptions(*options, **keywords))[0]


def as_one_call(function):
    """Dynamo cannot look into a plan. It hands this function to AOTAutograd, which traces the plan's steps."""
    opaque = torch.compiler.allow_in_graph(lambda *args: function(*args))
    return lambda *args: opaque(*args)


def without_replay():
    """A replayed plan shows the profiler none of its ops, and any earlier test may have recorded it."""
    return mock.patch.dict(os.environ, LEANOPS_REPLAY="0")


def gemms_of(call):
    """The shapes of the two matrices of each GEMM. Unlike a dispatch mode, the profiler cannot change the path."""
    with without_replay(), torch.autograd.profiler.profile(record_shapes=True) as profile:
        call()
    first_matrix = {"leanops::_gemm": 0, "aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    events = [event for event in profile.function_events if event.name in first_matrix]
    return [event.input_shapes[first_matrix[event.name] :][:2] for event in events]


def nodes_behind(*outputs):
    """The names of their autograd nodes, `AccumulateGrad` apart."""
    seen, pending = set(), [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return [node.name() for node in seen if "AccumulateGrad" not in node.name()]


@contextlib.contextmanager
def watching_plans():
    """Yields a list that gets the steps of each plan as it runs, if it was built in this context.

    A step is a tuple of its name and its fields. Blocks that first run here share no graph with earlier ones.
    """
    build, ran = _plans._runner, []

    def build_watched(are_inputs, steps, results):
        run = build(are_inputs, steps, results)
        return lambda *values: ran.append(steps) or run(*values)

    with mock.patch.object(_plans, "_runner", build_watched), mock.patch.object(graphs, "_by_class", {}):
        yield ran


def names_of(plans):
    """For each plan, the names of its steps."""
    return [[step[0] for step in steps] for steps in plans]


def calls_of(run, plans):
    """The outermost ops of its second run, and the steps of the watched `plans` in that. A plan copies by "cast"."""
    run()
    plans.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        run()
    outermost = [event.name for event in profile.events() if event.cpu_parent is None]
    return outermost + [step[0] for steps in plans for step in steps]


def copies_in(calls):
    return calls.count("aten::clone") + calls.count("cast")


def joined_gemms_in(plans):
    """For each GEMM that has several weights, their number."""
    return [len(step[2]) for steps in plans for step in steps if step[0] == "linear" and len(step[2]) > 1]
