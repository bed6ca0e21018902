"""The functions under TorchScript. test_modules.py does the same for the modules."""

import importlib.util
import io

import pytest
import torch

import leanops
from agreement import assert_identical, step
from op_table import KEY, ONE_OF_EACH, ROWS, each, named

SOURCE = """
import torch
import leanops

class Model(torch.nn.Module):
    def forward(self, {parameters}):
        return {result}
"""


@pytest.fixture
def model_of(tmp_path):
    """Builds a module from its result's source, in a file since TorchScript reads one."""

    def build(parameters, result):
        path = tmp_path / "model.py"
        path.write_text(SOURCE.format(parameters=", ".join(parameters), result=result), encoding="utf-8")
        spec = importlib.util.spec_from_file_location("model", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.Model()

    return build


def call_of(row, namespace="leanops"):
    """The source of the row's call, as a tuple of outputs."""
    tensors = [f"{name}.clone()" if row.op.endswith("_") else name for name in row.inputs]
    arguments = row.arguments(*tensors)
    listed = ", ".join(f"{name}={value if name in row.inputs else repr(value)}" for name, value in arguments.items())
    call = f"{namespace}.{row.op}({listed})"
    return call if row.op in ("bias_dropout_add_norm", "rotary") else f"({call},)"


def reloaded(script):
    return torch.jit.load(io.BytesIO(script.save_to_buffer()))


def traced(model, inputs):
    return torch.jit.trace(model, inputs, check_trace=False)


def frozen(script):
    return torch.jit.freeze(script.eval())


FORMS = {
    "script": lambda model, inputs: torch.jit.script(model),
    "script_file": lambda model, inputs: reloaded(torch.jit.script(model)),
    "trace_file": lambda model, inputs: reloaded(traced(model, inputs)),
    "freeze_file": lambda model, inputs: reloaded(frozen(torch.jit.script(model))),
    "optimized": lambda model, inputs: torch.jit.optimize_for_inference(torch.jit.script(model).eval()),
    "trace_optimized": lambda model, inputs: torch.jit.optimize_for_inference(traced(model, inputs).eval()),
}
each_form = pytest.mark.parametrize("form", FORMS)


def seeded(run, times=3):
    """Several calls, since TorchScript optimises a graph only after profiling it."""
    torch.manual_seed(5)
    return [run() for _ in range(times)]


@each(ROWS)
def test_every_form_gives_the_outputs_and_gradients_of_eager(row, device, model_of):
    model, inputs = model_of(row.inputs, call_of(row)), row.sample(device=device)
    expected = seeded(lambda: step(model, inputs))
    for form in FORMS.values():
        script = form(model, inputs)
        assert_identical(seeded(lambda script=script: step(script, inputs)), expected)


@each(named("dropout_shared", "bias_cublas", "gelu", "rms_norm", "norm_offset", "linear_gelu"))
def test_a_script_may_call_the_op_by_its_torch_name(row, device, model_of):
    script, inputs = (
        torch.jit.script(model_of(row.inputs, call_of(row, "torch.ops.leanops"))),
        row.sample(device=device),
    )
    assert_identical(seeded(lambda: script(*inputs)), seeded(lambda: row(*inputs)))


@each([row for row in ONE_OF_EACH if row.drops])
@each_form
def test_two_calls_on_one_input_are_not_merged(row, form, device, model_of):
    model, inputs = model_of(row.inputs, f"{call_of(row)}[0] - {call_of(row)}[0]"), row.sample(device=device)
    script = FORMS[form](model, inputs)
    differences = seeded(lambda: script(*inputs))
    assert all(difference.any() for difference in differences)
    assert_identical(differences, seeded(lambda: model(*inputs)))


@pytest.mark.parametrize(
    "draw",
    [
        "leanops.new_key()",
        "leanops.new_key('{device}')",
        "leanops.new_key(x.device)",
        "leanops.dropout(torch.ones(64))",
        "leanops.dropout_mask([64], 0.3, leanops.new_key()).long()",
    ],
)
@each_form
def test_a_draw_from_constants_is_neither_folded_nor_merged(draw, form, device, model_of):
    draw, x = draw.format(device=device), torch.ones(1, device=device)
    model = model_of(["x"], f"{draw} - {draw}")
    script = FORMS[form](model, (x,))
    assert_identical(seeded(lambda: script(x)), seeded(lambda: model(x)))


@each(named("dropout", "fused", "layer_norm", "linear"))
@each_form
def test_a_key_and_a_window_reach_the_op(row, form, device, model_of):
    row = row.but(global_size=[9, 40], global_offset=[2, 5])
    model = model_of(["key", *row.inputs], call_of(row).replace("global_size", "key=key, global_size"))
    key, inputs = torch.tensor(KEY, device=device), row.sample((3, 16), device=device)
    script = FORMS[form](model, (leanops.new_key(device), *inputs))
    assert_identical(script(key, *inputs), row.keyed(key)(*inputs))


@each(named("fused", "gelu", "layer_norm", "linear_gelu"))
def test_a_reseeded_script_repeats_from_its_first_call(row, device, model_of):
    script, inputs = torch.jit.script(model_of(row.inputs, call_of(row))), row.sample(device=device)
    first, *others = (seeded(lambda: script(*inputs), 1) for _ in range(10))
    assert_identical(others, [first] * 9)


def test_a_script_passes_a_generator_on(device, model_of):
    model = model_of(["x", "generator: torch.Generator"], "leanops.dropout(x, generator=generator)")
    x = torch.randn(64, device=device)
    results = (call(x, torch.Generator(device).manual_seed(7)) for call in (torch.jit.script(model), model))
    assert_identical(*results)


def test_a_script_reports_bad_input_by_name(model_of):
    script = torch.jit.script(model_of(["x"], "leanops.dropout(x, 1.5)"))
    with pytest.raises(RuntimeError, match=r"leanops\.dropout: p must be between 0 and 1, but got 1\.5"):
        script(torch.ones(3))
