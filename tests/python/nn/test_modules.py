"""Every row of module_table.py, crossed with each way of copying, compiling and storing a module."""

import copy
import inspect

import pytest
import torch
from torch.testing import assert_close

import leanops
from agreement import assert_identical
from leanops import nn
from leanops.distributed import shard_batch
from module_forms import (
    FORMS,
    dropping_rows,
    every_row,
    output_and_gradients,
    portable_rows,
    reloaded,
    rows,
    seeded_calls,
    through_file,
    traced,
)
from module_table import MODULES, WIDTH, Caller, batch


def test_table_has_every_module():
    assert {type(row.layer()).__name__ for row in MODULES} == set(nn.__all__)


@every_row
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_module_matches_stock_pytorch_in_float64(row, device, training):
    model, x = row.build(device).train(training), batch(device)
    torch.manual_seed(5)
    actual = output_and_gradients(model, x)

    scale = 1
    if training and row.mask:
        keep = actual[0] != 0
        if row.mask == "key":
            torch.manual_seed(5)
            key = leanops.new_key("cpu" if model.layer.portable else device)
            keep = leanops.dropout_mask(row.mask_shape, 0.3, key, shared_dims=getattr(model.layer, "shared_dims", ()))
        assert 0.4 < keep.float().mean() < 0.95
        scale = keep.to(device, torch.float64) / 0.7
    model.zero_grad()  # or converting the model would convert the gradients in `actual`
    model.double()
    expected = output_and_gradients(model, x.double(), lambda x: row.reference(model.layer, x, lambda t: t * scale))
    assert_close(actual, [tensor.float() for tensor in expected], rtol=1e-5, atol=1e-5)


@every_row
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_bits_of_the_original(row, device, form):
    x = batch(device)
    assert_identical(seeded_calls(FORMS[form](row.build(device), x), x), seeded_calls(row.build(device), x))


@every_row
@pytest.mark.parametrize("form", ["deepcopy", "pickle", "script_file", "trace_file"])
def test_each_trainable_form_gives_the_gradients_of_the_original(row, device, form):
    x, results = batch(device), []
    for model in (FORMS[form](row.build(device), x), row.build(device)):
        torch.manual_seed(5)
        results.append([output_and_gradients(model, x) for _ in range(3)])
    assert_identical(*results)


@every_row
def test_trace_supports_another_batch_size(row, device):
    script, x = traced(row.build(device), batch(device)), batch(device, rows=7)
    assert_identical(seeded_calls(script, x), seeded_calls(row.build(device), x))


class Difference(Caller):
    def forward(self, x):
        return self.layer(x) - self.layer(x)


@dropping_rows
@pytest.mark.parametrize("form", ["script", "trace", "freeze", "optimize_for_inference"])
def test_two_calls_on_one_input_stay_independent(row, device, form):
    x = batch(device)
    differences = seeded_calls(FORMS[form](Difference(row.build(device)), x), x)
    assert all(difference.any() for difference in differences)
    assert_identical(differences, seeded_calls(Difference(row.build(device)), x))


@dropping_rows
@pytest.mark.parametrize("saved_training", [True, False], ids=["saved_in_train", "saved_in_eval"])
def test_mode_takes_effect_after_load(row, device, saved_training):
    loaded = reloaded(torch.jit.script(row.build(device).train(saved_training)))
    original, x = row.build(device), batch(device)
    for training in (False, True, False):
        assert_identical(seeded_calls(loaded.train(training), x), seeded_calls(original.train(training), x))


@every_row
def test_state_dict_loads_with_weights_only(row, device):
    model, x = row.build(device), batch(device)
    model(x)
    fresh = row.caller(row.layer()).to(device)
    fresh.load_state_dict(through_file(model.state_dict(), weights_only=True))
    assert_identical(seeded_calls(fresh, x), seeded_calls(model, x))


@every_row
def test_copy_shares_nothing_with_the_original(row, device):
    model, x = row.build(device), batch(device)
    twin = copy.deepcopy(model)
    twin(x)
    for parameter in twin.parameters():
        parameter.detach().zero_()
    assert_identical(seeded_calls(model, x), seeded_calls(row.build(device), x))


@every_row
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_module_follows_to(row, device, dtype):
    x = batch(device).to(dtype)
    model = row.build().to(device, dtype).eval()
    y = model(x)
    assert (y.device.type, y.dtype) == (device, dtype)
    expected = row.reference(model.double().layer, x.double(), lambda t: t)
    tolerance = 4 * max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    assert_close(y.double(), expected, rtol=tolerance, atol=tolerance)


@every_row
def test_module_built_on_meta_resets_to_a_fresh_one(row, device):
    with torch.device("meta"):
        layer = row.layer()
    assert all(parameter.is_meta for parameter in layer.parameters())
    layer.to_empty(device=device)
    for parameter in layer.parameters():
        parameter.detach().fill_(torch.nan)
        layer.reset_parameters()
    assert_identical(layer.state_dict(), row.layer().to(device).state_dict())


@every_row
def test_module_gives_shapes_on_meta(row):
    assert row.build("meta")(batch("meta")).shape == row.build()(batch()).shape


@rows(lambda row: getattr(row.layer(), "state", None) is None)
@pytest.mark.parametrize("parts", [1, 2])
def test_module_compiles_to_one_graph(row, device, parts):
    model, x = row.build(device), batch(device)
    if row.mask == "key":
        shard_batch(model, parts - 1, parts)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_identical(seeded_calls(compiled, x), seeded_calls(model, x))


@dropping_rows
@pytest.mark.parametrize("scripted", [False, True], ids=["eager", "scripted"])
def test_resumed_training_equals_training_that_never_stopped(row, device, scripted):
    def build():
        model = torch.nn.Sequential(nn.Bias(WIDTH, device=device), row.build(device))
        return torch.jit.script(model) if scripted else model

    def optimizer_of(model):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(batch(device)).square().mean().backward()
            optimizer.step()

    model = build()
    optimizer = optimizer_of(model)
    train(model, optimizer)
    generators = [torch, torch.cuda] if device == "cuda" else [torch]
    generator_states = [generator.get_rng_state() for generator in generators]
    if scripted:
        resumed = reloaded(model)
    else:
        resumed = build()
        resumed.load_state_dict(through_file(model.state_dict(), weights_only=True))
    resumed_optimizer = optimizer_of(resumed)
    resumed_optimizer.load_state_dict(through_file(optimizer.state_dict(), weights_only=True))

    train(model, optimizer)
    for generator, state in zip(generators, generator_states, strict=True):
        generator.set_rng_state(state)
    train(resumed, resumed_optimizer)
    assert_identical(list(resumed.parameters()), list(model.parameters()))


@pytest.mark.cuda
@every_row
def test_script_saved_on_a_gpu_runs_on_the_cpu(row):
    model = row.build("cuda")
    model(batch("cuda"))
    loaded = reloaded(torch.jit.script(model), map_location="cpu")
    assert_identical(seeded_calls(loaded, batch()), seeded_calls(model.cpu(), batch()))


@pytest.mark.cuda
@portable_rows
def test_portable_module_gives_one_run_on_cpu_and_gpu(row):
    on_gpu = seeded_calls(row.build("cuda"), batch("cuda"))
    assert_close(on_gpu, seeded_calls(row.build(), batch()), check_device=False)


@portable_rows
@pytest.mark.parametrize(
    ("training", "p", "count"), [(True, 0.3, 4), (True, 1.0, 4), (False, 0.3, 4), (True, 0.0, 4), (True, 0.3, 0)]
)
def test_portable_module_draws_only_when_the_op_would(row, training, p, count):
    model, states = row.build().train(training), []
    model.layer.p = p
    for model.layer.portable in (True, False):
        seeded_calls(model, batch(rows=count))
        states.append(torch.get_rng_state())
    assert_identical(*states)


BAD_CALLS = [
    (lambda: nn.Dropout(1.5), ValueError, r"\bp\b.*1\.5"),
    (lambda: nn.Dropout(float("nan")), ValueError, r"\bp\b.*nan"),
    (lambda: nn.Dropout("0.5"), TypeError, "p must be a number, but got '0.5'"),
    (lambda: nn.Dropout(shared_dims=1), TypeError, "shared_dims.*1"),
    (lambda: nn.Dropout(shared_dims=[0.5]), TypeError, "shared_dims.*0.5"),
    (lambda: nn.CudnnDropout(-0.1), ValueError, r"\bp\b.*-0\.1"),
    (lambda: nn.CudnnDropout(seed=1.5), TypeError, "seed.*1.5"),
    (lambda: nn.CudnnDropout(seed=2**64), ValueError, "seed must fit in 64 bits"),
    (lambda: nn.Bias(-1), ValueError, "features.*-1"),
    (lambda: nn.Bias(3, dim=None), TypeError, "dim.*None"),
    (lambda: nn.Bias(3, backend="mkl"), ValueError, "backend.*cublas.*mkl"),
    (lambda: nn.Bias(3, dtype=torch.int64), TypeError, "dtype.*int64"),
    (lambda: nn.BiasDropoutAdd(3, 2), ValueError, r"\bp\b.*2"),
    (lambda: nn.BiasDropoutAdd(3, activation="tanh"), ValueError, "activation.*silu.*tanh"),
    (lambda: nn.BiasDropoutAdd(3, activation=torch.relu), TypeError, "activation must be a string"),
    (lambda: nn.BiasDropoutAddNorm(3, norm="batch"), ValueError, "norm.*rms.*batch"),
    (lambda: nn.BiasDropoutAddNorm(3, eps=-1), ValueError, "eps.*-1"),
    (lambda: nn.BiasDropoutAddNorm(3, out_dtype=torch.int8), TypeError, "out_dtype.*int8"),
    (lambda: shard_batch(nn.Dropout(), 2, 2), ValueError, "index.*2"),
    (lambda: shard_batch(nn.Dropout(), -1, 2), ValueError, "index.*-1"),
    (lambda: shard_batch(nn.Dropout(), 0, 0), ValueError, "count.*0"),
    (lambda: shard_batch(nn.Dropout(), "0", 2), TypeError, "index.*'0'"),
    (lambda: shard_batch([nn.Dropout()], 0, 2), TypeError, "model.*list"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[message for *_, message in BAD_CALLS])
def test_bad_argument_is_refused_at_once(call, error, message):
    with pytest.raises(error, match=rf"^leanops\..*{message}"):
        call()


@every_row
def test_construction_draws_nothing(row):
    before = torch.get_rng_state()
    row.layer()
    assert_identical(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("build", "initial"),
    [
        (nn.Bias, {"bias": 0}),
        (nn.BiasDropoutAdd, {"bias": 0}),
        (nn.BiasDropoutAddNorm, {"bias": 0, "norm_weight": 1, "norm_bias": 0}),
        (lambda *args, **options: nn.BiasDropoutAddNorm(*args, norm="rms", bias=False, **options), {"norm_weight": 1}),
    ],
)
def test_parameters_start_with_their_names_values_device_and_dtype(build, initial, device):
    options = {"device": device, "dtype": torch.bfloat16}
    expected = {name: torch.full((3,), fill, **options) for name, fill in initial.items()}
    assert_identical(dict(build(3, **options).named_parameters()), expected)


@every_row
def test_repr_shows_enough_to_build_the_module_again(row):
    layer = row.layer()
    if isinstance(layer, nn.Value):
        assert repr(layer) == f"Value(shape={tuple(layer.value.shape)}, frozen={not layer.value.requires_grad})"
    else:
        rebuilt = row.caller(eval(repr(layer), vars(nn) | {"torch": torch}))
        assert_identical(seeded_calls(rebuilt, batch()), seeded_calls(row.caller(layer), batch()))


def test_dropout_stands_in_for_torchs():
    layer = nn.Dropout(1)
    assert isinstance(layer, torch.nn.Dropout)
    assert not torch.jit.script(layer)(input=batch()).any()


def test_inplace_dropout_overwrites_its_input(device):
    x = batch(device)
    assert nn.Dropout(0.3, inplace=True)(x) is x
    assert (x == 0).any()


def test_cudnn_dropout_has_a_state_dict_entry_only_with_a_seed():
    seeded, unseeded = nn.CudnnDropout(seed=1), nn.CudnnDropout()
    assert unseeded.load_state_dict(seeded.state_dict(), strict=False) == ([], ["state"])
    assert seeded.load_state_dict(unseeded.state_dict(), strict=False) == (["state"], [])


def test_cudnn_dropout_takes_torchs_unsigned_seeds():
    assert nn.CudnnDropout(seed=2**64 - 3).state.initial_seed() == -3


@pytest.mark.parametrize(
    "name", [name for name in leanops.__all__ if name.islower() and hasattr(torch.ops.leanops, name)]
)
def test_function_has_the_arguments_of_its_op_and_scripts_as_it(name):
    function, schema = getattr(leanops, name), getattr(torch.ops.leanops, name).default._schema
    in_python = [
        (p.name, p.kind is p.KEYWORD_ONLY, [] if p.default == () else p.default)
        for p in inspect.signature(function).parameters.values()
    ]
    in_schema = [
        (a.name, a.kwarg_only, a.default_value if a.has_default_value() else inspect.Parameter.empty)
        for a in schema.arguments
    ]
    assert in_python == in_schema
    assert torch.jit._builtins._find_builtin(function) == schema.name
