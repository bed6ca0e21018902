"""A converted module keeps its class, and the methods on its instance behave as the class's own would."""

import copy
import functools
import gc
import inspect
import io
import pickle
import types
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import leanops
from own_models import WIDTH, Block, Net, batch, halved, pair, results
from programs import run_python


def encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0.25, batch_first=True)


KINDS = {"dropout": lambda: nn.Dropout(0.25), "routed": Block, "layer": encoder_layer}
each_kind = pytest.mark.parametrize("build", KINDS.values(), ids=KINDS)


def everything():
    return nn.Sequential(Net(), encoder_layer(), nn.Dropout(0.25), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))


def seeded(call, *arguments):
    torch.manual_seed(2)
    return call(*(arguments or [batch()]))


@pytest.fixture(autouse=True)
def _without_captures():
    """They would take seconds, and change no result."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_names_and_classes_are_stocks():
    stock, model = pair(everything())
    model(batch())
    assert [(name, type(each)) for name, each in model.named_modules()] == [
        (name, type(each)) for name, each in stock.named_modules()
    ]
    assert repr(model) == repr(stock)
    assert b"leanops" not in pickle.dumps([type(each) for each in model.modules()])


def test_monte_carlo_dropout_by_exact_class_drops_with_our_masks():
    model = leanops.convert(nn.Sequential(nn.Identity(), nn.Dropout(0.25))).eval()
    for module in model.modules():
        module.training = type(module) in {nn.Dropout}
    assert_close(seeded(model), seeded(lambda x: leanops.dropout(x, 0.25)))


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_finds_what_it_finds_in_the_stock_model():
    models = [torch.ao.quantization.quantize_dynamic(each.float().eval(), {nn.Linear}) for each in pair(everything())]
    stock, converted = ([type(module) for module in each.modules()] for each in models)
    assert converted == stock
    assert_close(*(each[-2:](each[0](batch().float())) for each in models), atol=0.05, rtol=0.05)


def test_a_write_to_the_class_reaches_it():
    class Counts(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return F.dropout(x)

    model = leanops.convert(Counts())
    for _ in range(3):
        model(batch())
    assert Counts.calls == 3


def replica_of(module):
    replica = module._replicate_for_data_parallel()
    replica._parameters = dict(module._parameters)
    return replica


@each_kind
@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, replica_of, lambda module: pickle.loads(pickle.dumps(module, protocol=1))],
    ids=["copy", "deepcopy", "replica", "pickle"],
)
def test_a_copy_runs_itself_and_not_the_original(build, duplicate):
    stock, model = pair(build())
    expected, other = seeded(model), duplicate(model)
    assert other.forward.__self__._target() is other
    assert_close(seeded(other), expected)
    assert_close(other.eval()(batch()), stock.eval()(batch()))
    assert model.training


def cloned_by_hand(module):
    clone = type(module).__new__(type(module))
    clone.__dict__ = module.__dict__.copy()
    clone._parameters = {name: each if each is None else each * 2 for name, each in module._parameters.items()}
    clone._modules = {name: cloned_by_hand(child) for name, child in module._modules.items()}
    return clone


@each_kind
@pytest.mark.parametrize("outlives", [False, True])
def test_a_module_that_was_cloned_by_its_dict_runs_its_own_attributes(build, outlives):
    stock, model = pair(build())
    expected, clone = seeded(model), cloned_by_hand(model)
    if outlives:
        del model
    assert_close(clone.eval()(batch()), cloned_by_hand(stock).eval()(batch()))
    if not outlives:
        assert_close(seeded(model), expected)


def test_a_method_that_may_be_a_clones_is_refused_rather_than_run_on_the_original():
    models = [pair(Block())[1]]
    models.append(cloned_by_hand(models[0]))
    with pytest.raises(RuntimeError, match=r"Block was copied by its __dict__.*copy\.copy"):
        models[1].forward(batch())


def test_a_kept_copy_of_the_dict_changes_nothing():
    _, model = pair(Block())
    expected, attributes = seeded(model), dict(vars(model))
    assert_close(seeded(attributes["forward"]), expected)


def test_a_parametrised_module_is_copied_by_its_own_deepcopy():
    model = Block()
    model.scale = nn.Parameter(torch.ones(3))
    nn.utils.parametrize.register_parametrization(pair(model)[0], "scale", nn.Identity())
    expected, other = seeded(leanops.convert(model)), copy.deepcopy(model)
    model.dropout = 0.9
    assert_close(seeded(other), expected)


@each_kind
def test_a_wrapper_around_forward_runs_ours_and_survives_copies(build):
    _, model = pair(build())
    expected = seeded(model)
    model._old_forward = model.forward  # As accelerate's hooks do.
    model.forward = functools.update_wrapper(functools.partial(doubled, model), model._old_forward)
    for each in (model, copy.deepcopy(model)):
        assert_close(seeded(each), 2 * expected)
    model.forward = functools.partial(doubled, model)
    loaded = pickle.loads(pickle.dumps(model))
    assert_close(seeded(loaded), 2 * expected)
    loaded.forward = loaded._old_forward
    assert_close(seeded(loaded), expected)


def doubled(module, *args, **kwargs):
    return 2 * module._old_forward(*args, **kwargs)


@each_kind
def test_a_restored_module_inside_a_wrapper_is_stock(build):
    stock, model = pair(build())
    model._old_forward = model.forward
    model.forward = functools.partial(doubled, model)
    assert_close(seeded(leanops.restore(model)), 2 * seeded(stock))


@each_kind
def test_the_function_of_forward_takes_the_module_itself(build):
    _, model = pair(build())
    expected = seeded(model)
    model.forward = types.MethodType(model.forward.__func__, model)  # As accelerate's mixed precision does.
    assert_close(seeded(model), expected)


@each_kind
def test_converting_again_brings_back_a_forward_that_was_deleted(build):
    _, model = pair(build())
    expected = seeded(model)
    del model.forward
    assert_close(seeded(leanops.convert(model)), expected)


@each_kind
def test_a_later_patch_of_the_class_or_another_class_takes_effect(build):
    _, model = pair(build())
    expected, cls = seeded(model), type(model)
    with halved(cls, "forward"):
        assert_close(seeded(model), expected / 2)
    model.__class__ = type("Negated", (cls,), {"forward": lambda *args, **kwargs: -cls.forward(*args, **kwargs)})
    assert_close(seeded(model), -expected)


@pytest.mark.parametrize("build", [*KINDS.values(), lambda: nn.MultiheadAttention(WIDTH, 2)])
def test_forward_has_the_stock_signature(build):
    stock, model = pair(build())
    assert inspect.ismethod(model.forward)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert inspect.getfullargspec(model.forward) == inspect.getfullargspec(stock.forward)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_deleted_model_is_freed_without_the_collector(duplicate):
    model = duplicate(pair(everything(), portable=True)[1])
    leanops.distributed.shard_batch(model, 0, 2)
    for _ in range(2):
        model(batch()).sum().backward()
    references = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    assert not any(each() is not None for each in references)


@each_kind
def test_a_method_keeps_its_module_working_and_then_lets_go(build):
    _, model = pair(build())
    model.eval().held = torch.ones(1)
    expected, forward, held = model(batch()), model.forward, weakref.ref(model.held)
    del model
    assert_close(forward(batch()), expected)
    del forward
    assert held() is None


def test_a_class_and_the_globals_of_its_script_are_freed():
    script = {"__name__": "script", "nn": nn, "F": F, "data": torch.ones(1)}
    exec("class Drops(nn.Module):\n def forward(self, x): return F.dropout(x)", script)
    model = leanops.convert(script["Drops"]())
    model(batch())
    data, cls = weakref.ref(script.pop("data")), weakref.ref(script["Drops"])
    assert data() is None
    del script, model
    gc.collect()
    assert cls() is None


@pytest.mark.slow
def test_a_program_that_ends_with_a_live_model_says_nothing():
    program = """
import sys, torch, leanops
sys.stderr = sys.stdout
model = torch.kept = leanops.convert(torch.nn.TransformerEncoderLayer(4, 2, 4))
"""
    assert run_python("-c", program) == ""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_scripting_a_wrapper_keeps_our_masks_and_leaves_the_eager_model_as_it_was():
    layer, dropout = pair(encoder_layer())[1], leanops.convert(nn.Dropout(0.25))
    wrapper = nn.Sequential(layer, dropout, nn.Dropout(0.25))
    modules, expected = list(wrapper.modules()), seeded(wrapper)
    assert_close(seeded(torch.jit.script(wrapper)), expected)
    assert list(wrapper.modules()) == modules
    for form in (wrapper, copy.deepcopy(wrapper), torch.jit.trace(wrapper, batch(), check_trace=False)):
        assert_close(seeded(form), expected)
    assert b"leanops" not in pickle.dumps(leanops.restore(wrapper))


def test_a_script_has_the_classs_present_forward_with_its_closure():
    class Scaled(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.0)

    def scale(x):
        return 3 * x

    def forward(self, x):
        return scale(x)

    model = leanops.convert(Scaled())
    with mock.patch.object(Scaled, "forward", forward):
        assert_close(torch.jit.script(model)(batch()), 3 * batch())


@pytest.mark.filterwarnings("ignore")
def test_the_bound_forward_can_be_traced():
    _, model = pair(Block())
    assert_close(seeded(torch.jit.trace(model.forward, batch(), check_trace=False)), seeded(model))


def test_fx_keeps_torchs_layers_as_calls_that_follow_eval():
    stock, model = pair(nn.Sequential(encoder_layer(), nn.Dropout(0.25), nn.Linear(WIDTH, 2)))
    graph = torch.fx.symbolic_trace(model)
    assert graph.code == torch.fx.symbolic_trace(stock).code
    assert_close(seeded(graph), seeded(model))
    assert_close(graph.eval()(batch()), stock.eval()(batch()))


@pytest.mark.slow
def test_layers_that_are_compiled_one_by_one_share_a_graph():
    graphs, model = [], pair(nn.Sequential(*(Block() for _ in range(3))))[1]
    expected = results(model, batch())

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for layer in model:
        layer.compile(backend=backend, fullgraph=True)
    with torch.compiler.set_stance("default"):
        assert_close(results(model, batch()), expected)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_knows_each_module_by_its_name(strict):
    _, model = pair(Net())
    with torch.compiler.set_stance("default"):
        program = torch.export.export(model, (batch(),), strict=strict)
    paths = {path for node in program.graph.nodes for path, _ in node.meta.get("nn_module_stack", {}).values()}
    assert "blocks.1.linear" in paths <= dict(model.named_modules()).keys()
    assert_close(seeded(torch.export.unflatten(program)), seeded(model))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_gets_torchs_dropout_and_layers(dynamo):
    onnx = pytest.importorskip("onnx", reason="needs onnx")
    pytest.importorskip("onnxscript", reason="torch's exporter needs onnxscript")
    model, x = leanops.convert(nn.Sequential(encoder_layer(), nn.Dropout(0.25))), batch().float()
    if dynamo:
        with torch.compiler.set_stance("default"):
            graph = torch.onnx.export(model, (x,), verbose=False).model_proto.graph
    else:
        torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False, training=torch.onnx.TrainingMode.TRAINING)
        graph = onnx.load_from_string(file.getvalue()).graph
    assert "Dropout" in [node.op_type for node in graph.node]


ODD_INPUTS = {
    "complex": lambda: torch.ones(9, dtype=torch.cfloat),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "integer": lambda: torch.arange(9),
    "quantised": lambda: torch.quantize_per_tensor(torch.ones(9), 0.1, 0, torch.quint8),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", ODD_INPUTS.values(), ids=ODD_INPUTS)
@pytest.mark.parametrize(("p", "training"), [(0.0, True), (0.5, False), (0.5, True)])
@pytest.mark.parametrize("form", [lambda module: module, torch.jit.script], ids=["eager", "scripted"])
def test_a_dropout_does_what_torchs_does_with_an_input_that_the_op_does_not_take(make, p, training, form):
    def outcome(module):
        try:
            return repr(seeded(form(module.train(training)), make()))
        except (RuntimeError, NotImplementedError) as error:
            return type(error)

    assert outcome(leanops.convert(nn.Dropout(p))) == outcome(nn.Dropout(p))


def test_sdpa_is_an_attribute_that_follows_the_mode_and_can_be_hooked():
    _, layer = pair(encoder_layer(), portable=True)
    sdpa, expected, calls = layer.self_attn.sdpa, seeded(layer), []
    assert (sdpa.p, sdpa.portable) == (0.25, True)
    sdpa.register_forward_hook(lambda *_: calls.append(1))
    assert_close(seeded(layer), expected)
    assert calls == [1]
    layer.eval()
    assert not sdpa.training


@pytest.mark.slow
def test_accelerates_hooks_keep_our_masks():
    hooks = pytest.importorskip("accelerate.hooks", reason="needs accelerate")
    _, model = pair(everything())
    expected = seeded(model)
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    assert_close(seeded(model), expected)
    assert_close(seeded(copy.deepcopy(model)), expected)
    hooks.remove_hook_from_module(model, recurse=True)
    assert_close(seeded(model), expected)


@pytest.mark.usefixtures("no_collector")
def test_a_language_model_keeps_its_children_and_its_loss_and_is_freed():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    stock, model = pair(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2)))
    tokens = torch.randint(9, (2, 5))
    assert dict(model.named_modules()).keys() == dict(stock.named_modules()).keys()
    assert isinstance(model.model.layers[0].self_attn.sdpa, leanops.nn.ScaledDotProductAttention)
    copies = [copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert_close([each(tokens, labels=tokens).loss for each in copies], 3 * [stock(tokens, labels=tokens).loss])
    model.loss_function = lambda **_: torch.zeros(())
    assert copy.deepcopy(model)(tokens, labels=tokens).loss == leanops.restore(model)(tokens, labels=tokens).loss == 0
    weight = weakref.ref(copies[1].lm_head.weight)
    del copies
    assert weight() is None
