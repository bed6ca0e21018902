"""The ways to copy, compile and store a module, and to run the result."""

import copy
import io
import pickle

import pytest
import torch

from module_table import MODULES, Caller


def rows(condition=lambda row: True):
    return pytest.mark.parametrize("row", [row for row in MODULES if condition(row)], ids=lambda row: row.name)


every_row = rows()
dropping_rows = rows(lambda row: row.mask)
keyed_rows = rows(lambda row: row.mask == "key")
portable_rows = rows(lambda row: getattr(row.layer(), "portable", False))


def seeded_calls(model, x):
    """Three calls, since TorchScript optimises a graph only after profiling it."""
    torch.manual_seed(5)
    return [model(x) for _ in range(3)]


def output_and_gradients(model, x, forward=None):
    """The output, and the gradients of x and of each parameter that trains."""
    x = x.detach().requires_grad_()
    y = (forward or model)(x)
    model.zero_grad()
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(3)).to(y))
    return [y.detach(), x.grad, *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]


def through_file(thing, save=torch.save, load=torch.load, **load_options):
    file = io.BytesIO()
    save(thing, file)
    file.seek(0)
    return load(file, **load_options)


def reloaded(script, **load_options):
    return through_file(script, torch.jit.save, torch.jit.load, **load_options)


def traced(model, x):
    before = copy.deepcopy(model.state_dict())
    script = torch.jit.trace(model, x, check_trace=False)
    model.load_state_dict(before)  # Tracing made a call, which moved a cuDNN state on.
    return script


def frozen(model, x):
    """Only the outermost module leaves train mode, so dropout stays on, as for Monte Carlo sampling."""
    script = torch.jit.script(Caller(model))
    script.training = False
    return torch.jit.freeze(script)


FORMS = {
    "deepcopy": lambda model, x: copy.deepcopy(model),
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)),
    "script": lambda model, x: torch.jit.script(model),
    "script_deepcopy": lambda model, x: copy.deepcopy(torch.jit.script(model)),
    "script_file": lambda model, x: reloaded(torch.jit.script(model)),
    "trace": traced,
    "trace_file": lambda model, x: reloaded(traced(model, x)),
    "freeze": frozen,
    "freeze_file": lambda model, x: reloaded(frozen(model, x)),
    "optimize_for_inference": lambda model, x: torch.jit.optimize_for_inference(frozen(model, x)),
}
