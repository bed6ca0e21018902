"""Files that earlier releases wrote, in tests/fixtures/, still open and give the same numbers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import leanops
import op_table
from make_fixtures import FIXTURES, VALUE, seeded_call
from module_table import MODULES, batch
from torchscript_names import needs_public_names

ROWS = {row.name: row for row in MODULES}


@pytest.fixture(params=sorted(FIXTURES.glob("*/scripted_modules.pt")), ids=lambda path: path.parent.name)
def folder(request):
    """That of a release which added modules."""
    return request.param.parent


@pytest.fixture
def expected(folder):
    return torch.load(folder / "expected.pt", weights_only=True)


def test_every_module_is_in_some_fixture():
    stored = {name for path in FIXTURES.glob("*/state_dicts.pt") for name in torch.load(path, weights_only=True)}
    assert {type(ROWS[name].layer()).__name__ for name in stored} == set(leanops.nn.__all__)


def stored_program(path):
    """A module to call, and the names of the ops of ours that it holds."""
    if path.suffix == ".pt2":
        program = torch.export.load(path)
        model, ops = program.module(), [str(node.target).replace(".", "::", 1) for node in program.graph.nodes]
    else:
        model = torch.jit.load(path)
        ops = torch.jit.export_opnames(model)
    return model, {op.removeprefix("leanops::").partition(".")[0] for op in ops if op.startswith("leanops::")}


PROGRAMS = sorted([*FIXTURES.glob("*/exported.pt2"), *FIXTURES.glob("*/scripted_ops.pt")])


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_a_stored_program_names_only_public_ops_and_gives_its_output(path):
    (model, ops), expected = stored_program(path), torch.load(path.with_name("program_expected.pt"))
    assert ops <= set(leanops.__all__)
    assert_close(seeded_call(model, expected["input"]), expected["output"])


@pytest.mark.parametrize("name", ["fused_traced.pt", "fused_exported.pt2"])
def test_a_stored_converted_model_gives_the_stock_models_output(name):
    folder = FIXTURES / "0.3.0"
    (model, ops), expected = stored_program(folder / name), torch.load(folder / "fused_expected.pt")
    assert ops == {"linear", "norm", "rotary", "scaled_dot_product_attention", "bias_dropout_add_norm", "gated"}
    assert_close(model(expected["input"]), expected["output"])


def test_every_op_is_in_some_stored_program():
    assert {op for path in PROGRAMS for op in stored_program(path)[1]} >= {row.op for row in op_table.ROWS}


def test_stored_script_gives_its_outputs(folder, expected):
    models = torch.jit.load(folder / "scripted_modules.pt")
    outputs = {name: seeded_call(model, expected["input"]) for name, model in models.named_children()}
    assert_close(outputs, expected["outputs"])


def test_stored_script_calls_only_public_ops(folder):
    models = torch.jit.load(folder / "scripted_modules.pt")
    ops = {op for model in models.children() for op in torch.jit.export_opnames(model) if op.startswith("leanops::")}
    assert ops
    assert ops <= {f"leanops::{name}" for name in leanops.__all__}


@pytest.mark.cuda
def test_stored_script_runs_on_a_gpu(folder):
    on_cpu = torch.jit.load(folder / "scripted_modules.pt").eval()
    for name, model in torch.jit.load(folder / "scripted_modules.pt", map_location="cuda").named_children():
        assert model(batch("cuda")).isfinite().all()
        assert_close(model.eval()(batch("cuda")).cpu(), getattr(on_cpu, name)(batch()))


def test_stored_state_dicts_give_their_outputs(folder, expected):
    outputs = {}
    for name, state_dict in torch.load(folder / "state_dicts.pt", weights_only=True).items():
        model = ROWS[name].caller(ROWS[name].layer())
        model.load_state_dict(state_dict)
        outputs[name] = seeded_call(model, expected["input"])
    assert_close(outputs, expected["outputs"])


def test_stored_cudnn_state_goes_on_where_it_stopped(folder, expected):
    state = leanops.CudnnDropoutState(0)
    state.set_state(torch.tensor(list((folder / "cudnn_state.bin").read_bytes()), dtype=torch.uint8))
    assert state.initial_seed() == 7
    y = leanops.cudnn_dropout(expected["input"], 0.3, state=state)
    assert_close(y, expected["outputs"]["cudnn_dropout_seeded"])


def test_stored_value_json_gives_its_numbers(folder):
    layer = leanops.nn.Value.from_json((folder / "value.json").read_text(encoding="utf-8"))
    assert_close(layer(), torch.tensor(VALUE, dtype=torch.bfloat16), rtol=0, atol=0, equal_nan=True)
    assert layer.value.requires_grad


def test_truncated_cudnn_state_in_a_state_dict_is_refused_and_changes_nothing():
    layer = leanops.nn.CudnnDropout(seed=1)
    before = layer.state.get_state()
    with pytest.raises(ValueError, match="state is truncated"):
        layer.load_state_dict({"state": leanops.CudnnDropoutState(2).get_state()[:-1]})
    assert torch.equal(layer.state.get_state(), before)


@pytest.mark.cuda
@needs_public_names
def test_cudnn_state_saved_on_a_gpu_opens_in_a_process_without_one(tmp_path):
    layer, x = leanops.nn.CudnnDropout(0.3, seed=7), batch()
    layer(x.cuda())
    torch.jit.script(layer).save(tmp_path / "layer.pt")
    torch.save({"input": x, "output": layer(x)}, tmp_path / "expected.pt")
    program = """
import torch, leanops
assert not torch.cuda.is_available()
expected = torch.load("expected.pt")
assert torch.equal(torch.jit.load("layer.pt", map_location="cpu")(expected["input"]), expected["output"])
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(leanops.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
