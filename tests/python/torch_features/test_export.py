"""torch.export, AOTInductor and ONNX. tests/consumer loads an AOTInductor package from C++."""

import io

import onnxruntime
import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import leanops
from agreement import assert_identical
from module_table import SHAPE, batch
from op_table import RANDOM, ROWS, each, named
from subjects import SPREAD, STATELESS_MODULES, SideBySide, seeded


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def our_calls(program):
    return [node for node in program.graph.nodes if str(node.target).startswith("leanops.")]


@pytest.mark.parametrize("strict", [False, True], ids=["non_strict", "strict"])
@pytest.mark.slow
def test_a_saved_program_names_only_public_ops_and_gives_eagers_bits(device, strict):
    model = SideBySide(ROWS, STATELESS_MODULES, device)
    program, inputs = reloaded(model.exported(strict=strict)), model.sample(scale=2)
    public = {f"leanops.{name}.default" for name in ("new_key", *(row.op for row in ROWS))}
    assert {str(node.target) for node in our_calls(program)} == public
    assert_identical(seeded(program.module(), inputs), seeded(model, inputs))


@pytest.mark.slow
def test_a_program_trains_at_another_size_and_survives_decomposition(device):
    model = SideBySide(SPREAD, device=device)
    program = model.exported(dynamic=True)
    expected = model.step(model, scale=3)
    assert_identical(model.step(program.module(), scale=3), expected)
    inputs = model.sample(scale=3)
    assert_identical(seeded(reloaded(program.run_decompositions()).module(), inputs), seeded(model, inputs))


@pytest.mark.slow
def test_an_aotinductor_package_gives_eagers_bits_at_another_size(device, tmp_path):
    model = SideBySide(SPREAD, device=device)
    package, inputs = torch._inductor.aoti_load_package(model.package(tmp_path / "model.pt2")), model.sample(scale=3)

    def two_calls(form):
        return form(inputs), form(inputs)

    assert_identical(seeded(two_calls, package), seeded(two_calls, model))


@each([*ROWS, *(row.but(p=p) for row in RANDOM for p in (0.0, 1.0))])
def test_a_traced_op_takes_no_argument_that_aotinductor_garbles(row, device):
    def call(*inputs):
        scalar_mask = leanops.dropout_mask((), 0.3, leanops.new_key(device))
        return *row(*inputs), leanops.value(inputs[0]), scalar_mask

    inputs = row.sample(device=device)
    traced = make_fx(call)(*inputs)
    assert_identical(seeded(traced, *inputs), seeded(call, *inputs))
    arguments = [argument for node in our_calls(traced) for argument in node.args]
    assert arguments
    assert not any(isinstance(argument, torch.dtype) or argument == [] for argument in arguments)


def test_a_cudnn_state_is_refused_until_it_is_taken_out():
    layer, x = leanops.nn.CudnnDropout(0.3, seed=7), batch()
    with pytest.raises(Exception, match="CudnnDropoutState"):
        torch.export.export(layer, (x,))
    layer.state = None
    assert_identical(seeded(torch.export.export(layer, (x,)).module(), x), seeded(layer, x))


@pytest.mark.slow
def test_a_model_in_eval_becomes_standard_onnx_ops_that_onnx_runtime_runs(tmp_path):
    # torch's exporter takes only 4-D attention, which the ops' rows have and the module's has not.
    modules = [row for row in STATELESS_MODULES if row.mask_shape == SHAPE]
    model = SideBySide([row.but(training=False) if row.drops else row for row in ROWS], modules).eval()
    batch_dims = {name: ({0: Dim.DYNAMIC},) for name in model.layers}
    example = model.sample()
    shapes = tree_map(lambda _: None, example) | batch_dims
    program = torch.onnx.export(model, kwargs={"inputs": example}, dynamic_shapes={"inputs": shapes}, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    assert not program.model_proto.functions

    program.save(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    inputs = example | {name: (batch(rows=7),) for name in model.layers}
    feed = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), tree_leaves(inputs), strict=True)}
    assert_close([torch.from_numpy(y) for y in session.run(None, feed)], tree_leaves(model(inputs)))


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_onnx_refuses_a_model_that_still_drops():
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"call model.eval\(\) before torch.onnx.export"):
        torch.onnx.export(leanops.nn.Dropout(), (batch(),), verbose=False)


@each(named("bias", "fused", "gelu", "layer_norm", "rms_norm", "norm", "attention"))
def test_a_traced_graph_refuses_a_first_input_of_another_width(row, device):
    row = row.keyed(leanops.new_key(device))
    first, *others = row.sample(device=device)
    graph = make_fx(lambda *inputs: row(*inputs))(first, *others)
    for width in (8, 4096):
        with pytest.raises(ValueError, match=rf"^leanops\.{row.op}: .*{width}"):
            graph(first.new_ones(*first.shape[:-1], width), *others)


def test_an_exported_program_refuses_a_weight_of_another_width():
    inputs = torch.randn(2, 4, 64).unbind()
    program = torch.export.export(leanops.nn.BiasDropoutAddNorm(64, 0.1), inputs).run_decompositions().module()
    program.norm_weight = torch.nn.Parameter(torch.ones(8))
    with pytest.raises(ValueError, match="norm_weight has 8 elements, but x has 64"):
        program(*inputs)
