"""Converted models that earlier releases pickled whole still open, draw the same masks, and act as new ones do."""

import copy
import functools
import importlib
import io
import pickle
import re
import tarfile

import pytest
import torch
from torch.testing import assert_close

import leanops
import rare_models
from leanops._convert.dropout import audit
from leanops._convert.state import state_of
from make_fixtures import FIXTURES, saved
from padded_batches import skipping_layers
from programs import run_python
from stored_models import ROWS, VARIANTS, converted, seeded_output

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


@functools.cache
def files_of(path):
    with tarfile.open(path) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive}


def loaded(content):
    return torch.load(io.BytesIO(content), weights_only=False)


def with_kernel_wrappers(stored):
    """With the package `kernels`, Llama's attention needs an attribute that its `__init__` sets. A stock pickle too."""
    for module in stored.modules() if isinstance(stored, torch.nn.Module) else ():
        if type(module).__name__ == "LlamaAttention":
            with torch.device("meta"):
                fresh = type(module)(module.config, module.layer_idx)
            if hasattr(fresh, "_kernel_funcs"):
                module._kernel_funcs = fresh._kernel_funcs
    return stored


class Stored:
    """One model's files."""

    def __init__(self, path, row):
        self.files, self.row = files_of(path), row
        vars(self).update(self.open("expected.pt"))

    def open(self, name):
        content = self.files[f"{self.row}/{name}"]
        return with_kernel_wrappers(pickle.loads(content) if name.endswith(".pkl") else loaded(content))

    def assert_same_masks(self, model, variant):
        assert_close(seeded_output(model, self.inputs), self.outputs[variant], rtol=1e-4, atol=1e-4)


each_row = pytest.mark.parametrize(("release", "row"), [(release, row) for release in ROWS for row in ROWS[release]])


@pytest.fixture
def stored(release, row):
    return Stored(FIXTURES / release / "converted_models.tar.xz", row)


def unfused():
    """Blocks are not captured under a mode, which saves these tests seconds for each model."""
    return torch.overrides.BaseTorchFunctionMode()


def outline(model):
    """Each module's class and mode, whether it is captured, and where its masks come from."""
    lines = {}
    for name, module in model.named_modules():
        state = state_of(module)
        place = module.sdpa if hasattr(module, "sdpa") else module
        masks = [getattr(place, each, None) for each in ("portable", "_shard_index", "_shard_count")]
        lines[name] = (type(module), module.training, getattr(state, "capture", None) is not None, masks)
    return lines


@pytest.mark.parametrize("variant", VARIANTS)
@each_row
def test_a_stored_model_and_its_copies_draw_the_same_masks(stored, variant):
    model = stored.open(f"{variant}.pt")
    copied = pickle.loads(pickle.dumps(loaded(saved(copy.deepcopy(model)))))
    for each in (stored.open(f"{variant}.pkl"), model, copied):
        assert outline(each) == outline(model)
        with unfused():
            stored.assert_same_masks(each, variant)


@pytest.mark.parametrize("variant", ["portable", "sharded", "subclass"])
@each_row
def test_converting_a_stored_model_again_gives_a_freshly_converted_one(stored, variant):
    model = leanops.convert(stored.open(f"{variant}.pt"), portable=variant == "portable")
    fresh = converted(stored.open("stock.pt"), variant, stored.batch_dim)
    audit.cancel(fresh)  # `shard_batch` gives the model a record by which to watch its first pass.
    assert outline(model) == outline(fresh)
    with unfused():
        stored.assert_same_masks(model, variant)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "row", "variant"),
    [
        ("0.1.0", "bert_decoder", "subclass"),
        ("0.1.0", "roberta_decoder", "portable"),
        ("0.1.0", "distilbert", "sharded"),
        ("0.1.0", "gpt2", "subclass"),
        ("0.1.0", "vit", "plain"),
        ("0.1.0", "t5", "sharded"),
        ("0.1.0", "post_norm", "portable"),
        ("0.1.0", "pre_norm", "sharded"),
        ("0.2.0", "gpt2", "subclass"),
        ("0.2.0", "pre_norm", "portable"),
        ("0.2.0", "own", "sharded"),
        ("0.2.0", "llama", "plain"),
        ("0.3.0", "gpt2", "sharded"),
        ("0.3.0", "pre_norm", "subclass"),
    ],
)
def test_the_layers_of_a_stored_model_are_fused_with_the_same_masks(stored, variant):
    model = stored.open(f"{variant}.pkl")
    stored.assert_same_masks(model, variant)
    layers = {type(each).__name__ for each in model.modules() if type(each).__name__.endswith(("Layer", "Block"))}
    report = leanops.explain(model, **stored.inputs)
    assert layers
    assert layers <= {line.kind for line in report.fused if "dropout" in line.what or "silu gate" in line.what}, report


@pytest.mark.parametrize("variant", ["sharded", "subclass"])
@each_row
def test_a_stored_model_is_restored_to_the_stock_one(stored, variant):
    model, stock = leanops.restore(stored.open(f"{variant}.pt")), stored.open("stock.pt")
    assert outline(model) == outline(leanops.restore(converted(copy.deepcopy(stock), variant, stored.batch_dim)))
    assert b"leanops" not in pickle.dumps(model)
    assert_close(seeded_output(model, stored.inputs), seeded_output(stock, stored.inputs))


@pytest.mark.parametrize("variant", ["portable", "sharded"])
@pytest.mark.parametrize(("release", "row"), [("0.1.0", "gpt2")])
def test_a_dropout_that_was_still_torchs_follows_the_others_of_its_block(stored, variant):
    block = stored.open(f"{variant}.pt").transformer.h[0]
    block.mlp.dropout, sdpa = torch.nn.Dropout(0.1), block.attn.sdpa
    old = object.__new__(importlib.import_module("leanops._convert.families.gpt2").GPT2Block)
    old.__setstate__(vars(block))
    assert outline(old)["mlp.dropout"] == outline(old)["attn.resid_dropout"]
    assert old.attn.sdpa is sdpa


@pytest.mark.slow
def test_the_old_module_names_import_transformers_only_when_a_class_is_named():
    program = """
import pickle, sys, torch, leanops
pickle.loads(pickle.dumps(leanops.convert(torch.nn.TransformerEncoderLayer(4, 2, 4))))
for family in ("bert", "roberta", "distilbert", "gpt2", "vit", "t5"):
    __import__(f"leanops._convert.families.{family}")
    assert not hasattr(sys.modules[f"leanops._convert.families.{family}"], "__file__")
print("transformers" in sys.modules)
"""
    assert run_python("-c", program).split()[-1] == "False"


@pytest.mark.parametrize("variant", ["plain", "portable", "sharded"])
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_rules_joined_classes_audits_and_per_sample_draws_are_as_they_were(release, variant):
    content, expected = torch.load(FIXTURES / release / "rare_models.pt")[variant]
    model = pickle.loads(content)
    assert (getattr(state_of(model), "audit", None) is not None) == (variant == "sharded")
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert_close(rare_models.seeded_output(each), expected, rtol=1e-4, atol=1e-4)
    assert [type(each) for each in leanops.restore(model)[2:]] == [
        rare_models.Residual,
        rare_models.OwnResidual,
        leanops.nn.Dropout,
    ]


@pytest.mark.slow
def test_a_stored_model_keeps_both_flags_and_gives_the_stock_loss():
    content, inputs, loss = torch.load(FIXTURES / "0.3.0" / "model_with_flags.pt")
    model = with_kernel_wrappers(pickle.loads(content))
    output = model(**inputs)
    assert_close(output.loss, loss)
    assert output.logits.deferred.value is None
    assert skipping_layers(model, inputs) == model.config.num_hidden_layers


@pytest.mark.parametrize("variant", ["plain", "portable", "sharded"])
def test_a_new_pickle_names_no_class_of_the_converters_and_is_converted_as_it_loads(variant):
    model = rare_models.converted(variant)
    content = pickle.dumps(model, protocol=2)
    homes = set(re.findall(rb"c(leanops[\w.]*)\n", content))
    assert all(home == b"leanops._pickles" or home.startswith(b"leanops.nn.") for home in homes), homes
    assert outline(pickle.loads(content)) == outline(model)
    assert_close(rare_models.seeded_output(pickle.loads(content)), rare_models.seeded_output(model))


def test_loading_routes_the_code_that_the_class_has_by_then(monkeypatch):
    content = pickle.dumps(leanops.convert(rare_models.SkipBranch()))
    monkeypatch.setattr(rare_models.SkipBranch, "forward", lambda _, x: torch.nn.functional.dropout(x, 0.5))
    outputs = [rare_models.seeded_output(each) for each in (pickle.loads(content), leanops.dropout)]
    assert_close(*outputs)
