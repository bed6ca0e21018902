"""Under `shard_batch` and `portable`, a converted model matches one process or says what does not."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import leanops
from leanops.distributed import shard_batch
from model_table import assert_same, text, transformers
from own_models import BATCH, LENGTH, WIDTH, Calls, Net, batch, pair, warnings_in, whole_and_joined

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 50}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
ARCHITECTURES = {
    "xlm-roberta": SMALL,
    "deberta-v2": {**SMALL, "relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]},
    "llama": {**SMALL, "attention_dropout": 0.2, "num_attention_heads": 4, "num_key_value_heads": 2},
    # Newer releases draw LayerDrop's number only if it has a rate.
    "bart": {**BART, "vocab_size": 50, "attention_dropout": 0.2, "activation_dropout": 0.2, "encoder_layerdrop": 1e-9},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_matches_one_process(name, device, caplog):
    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[name], initializer_range=0.3)
    _, model = pair(transformers.AutoModel.from_config(config).train(), device, portable=True)
    inputs = {name: x.to(device) for name, x in text().items()}
    # The first sharded pass is watched, and so runs the stock norms, some of which round to float32.
    assert_same(*whole_and_joined(model, lambda rows: model(**{name: x[rows] for name, x in inputs.items()})[0]))
    assert not warnings_in(caplog)
    layer_drop = {"aten::rand"} if name == "bart" else set()
    assert {line.what for line in leanops.explain(model, **inputs).random} == layer_drop


class DropPath(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return x * self.draw(x.new_empty(x.size(0), 1, 1)) if self.training else x


DRAWS = {
    "rand": lambda x: (torch.rand(x.shape, dtype=x.dtype, device=x.device) + 0.7).floor(),
    "rand_like": lambda x: torch.rand_like(x) < 0.7,
    "uniform_": lambda x: x.uniform_() < 0.7,
    "bernoulli_": lambda x: x.bernoulli_(0.7),
    "bernoulli": lambda x: torch.bernoulli(x.fill_(0.7)),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_stochastic_depth_keeps_its_rate_and_matches_one_process(draw, device, caplog):
    _, model = pair(nn.Sequential(DropPath(draw)), device)
    kept = model(torch.ones(10_000, 1, 1, device=device)).mean().item()
    assert kept == pytest.approx(0.7, abs=5 * (0.21 / 10_000) ** 0.5)
    x = batch(device)
    assert_close(*whole_and_joined(model, lambda rows: torch.stack([model(x[rows]) for _ in range(8)], 1)))
    assert not warnings_in(caplog)


def test_functions_channels_and_weights_match_one_process(device, caplog):
    class Model(Net):
        def forward(self, x):
            weight = F.dropout(self.blocks[0].linear.weight, 0.25, self.training)
            return F.dropout1d(super().forward(x) @ weight, 0.25, self.training)

    _, model = pair(Model(), device, portable=True)
    assert_close(*whole_and_joined(model, lambda rows: model(batch(device)[rows])))
    assert not warnings_in(caplog)


@pytest.mark.parametrize("dim", [None, 1])
@pytest.mark.parametrize("scripted", [False, True])
def test_torchs_layers_need_no_dim_whatever_their_layout(dim, scripted, caplog):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (
                nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=each) for each in (False, True)
            )
            self.pool = nn.MultiheadAttention(WIDTH, 2, 0.25, add_zero_attn=True)

        def forward(self, x):
            x = self.second(self.first(x).transpose(0, 1)).transpose(0, 1)
            return self.pool(x, x, x)[0]

    _, model = pair(Model())
    model = torch.jit.script(model) if scripted else model
    assert_close(*whole_and_joined(model, lambda rows: model(batch()[rows].transpose(0, 1)), 1, dim=dim))
    assert not [each for each in warnings_in(caplog) if "shard_batch" in each]


def test_a_dropout_beside_sequence_first_layers_asks_for_dim(caplog):
    _, model = pair(nn.Sequential(nn.Dropout(0.25), nn.TransformerEncoderLayer(WIDTH, 2, 8)))
    assert_close(*whole_and_joined(model, lambda rows: model(batch()[rows].transpose(0, 1)), 1, dim=1))
    assert not warnings_in(caplog)
    shard_batch(model, 0, 2)
    assert "Dropout is taken to be batch first" in warnings_in(caplog)[0]


def with_replaced_forward():
    model = Calls(None)
    model.forward = lambda x: F.dropout(x)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5), "LSTM has dropout inside torch's kernel"),
        (nn.RReLU, "RReLU may call rrelu"),
        (lambda: Calls(lambda x: x + torch.randn_like(x)), "Calls may call randn_like"),
        (with_replaced_forward, "Calls has dropout that was not converted"),
    ],
    ids=["lstm", "rrelu", "noise", "replaced_forward"],
)
def test_randomness_that_is_not_ours_is_named_by_both(build, message, caplog):
    model = leanops.convert(nn.Sequential(nn.Dropout(), build()), portable=True)
    shard_batch(model, 0, 2)
    named = [each for each in warnings_in(caplog) if message in each and each.endswith("(model.1)")]
    assert [each.partition(":")[0] for each in named] == ["leanops.convert", "leanops.distributed.shard_batch"]


def test_a_dropout_that_was_added_after_convert_is_named(caplog):
    model = leanops.convert(nn.Sequential(nn.Dropout())).extend([nn.Dropout(), nn.Dropout(0.0)])
    shard_batch(model, 0, 2)
    assert [each.endswith("(model.1)") and "was not converted" in each for each in warnings_in(caplog)] == [True]


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop = nn.Embedding(LENGTH, WIDTH), nn.Dropout(0.25)

    def forward(self, x):
        return x + self.drop(self.table.weight.sin())


def test_a_dropout_without_a_batch_is_named_once_and_matches_when_told(caplog):
    _, model = pair(Positions())
    shard_batch(model, 1, 2)
    for _ in range(2):
        model(batch()[2:])
    assert ["not to have the batch" in each and each.endswith("(model.drop)") for each in warnings_in(caplog)] == [True]
    assert type(model) is Positions

    def run(rows):
        shard_batch(model.drop, 0, 1)
        return model(batch()[rows])

    assert_close(*whole_and_joined(model, run))
    assert len(warnings_in(caplog)) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.dropout(x.transpose(0, 1)), "not to have the batch"),
        (lambda x: getattr(F, "".join(["drop", "out"]))(x), "calls dropout where convert did not find it"),
        (lambda x: leanops.dropout(x), "calls leanops.dropout without global_size"),
    ],
    ids=["transposed", "hidden", "ours"],
)
def test_the_first_sharded_pass_names_what_the_code_does_not_show(function, message, caplog):
    _, model = pair(nn.Sequential(nn.Dropout(), Calls(function)))
    shard_batch(model, 0, 2)
    model(batch()[: BATCH // 2])
    assert [message in each and each.endswith("(model.1)") for each in warnings_in(caplog)] == [True]
