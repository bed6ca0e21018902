"""The fine-tuning examples, on tiny models in a local folder. test_pretrained.py runs one on real weights."""

import importlib
import logging
import re
import runpy
import sys
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")

EXAMPLES = Path(__file__).parents[3] / "examples"
WORDS = [f"w{index}" for index in range(16)]
SIZES = {"vocab_size": 18, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LIMITED = {"intermediate_size": 24, "max_position_embeddings": 16}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, caplog):
    """Runs an example as a script. Returns each model's loss without dropout, before and after training."""
    monkeypatch.syspath_prepend(EXAMPLES)
    caplog.set_level(logging.INFO, "leanops")  # so that the level which the example sets is undone
    (tmp_path / "text.txt").write_text("".join(f"{word} {word} {word}\n" for word in WORDS), encoding="utf-8")

    def run(example, model, *options):
        save_with_tokenizer(model, tmp_path / "model")
        paths = [tmp_path / "text.txt", "--model", tmp_path / "model", "--out", tmp_path / "out"]
        sizes = ["--steps", 12, "--batch", 8, "--length", 8, "--learning-rate", 0.01]
        monkeypatch.setattr(sys, "argv", [example, *map(str, [*paths, *sizes, *options])])
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        assert (tmp_path / "out/loss.png").read_bytes().startswith(b"\x89PNG")
        rows = re.findall(r"^(?:stock|converted) +([\d.]+) +([\d.]+)$", capsys.readouterr().out, re.MULTILINE)
        return [[float(loss) for loss in row] for row in rows]

    return run


def save_with_tokenizer(model, folder):
    tokenizers = importlib.import_module("tokenizers")
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    model.save_pretrained(folder)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **LIMITED, initializer_range=0.2))


def bloom():
    """It has no `max_position_embeddings`."""
    return transformers.BloomForCausalLM(transformers.BloomConfig(**SIZES))


def bert(**options):
    pytest.importorskip("sentence_transformers")
    return transformers.BertModel(transformers.BertConfig(**SIZES, **LIMITED, **options))


def assert_both_learn(stock, converted, tolerance):
    assert converted[0] == pytest.approx(stock[0], abs=2e-4)
    assert stock[1] < stock[0] - 0.5
    assert converted[1] == pytest.approx(stock[1], abs=tolerance)


@pytest.mark.parametrize("build", [llama, bloom])
@pytest.mark.slow
def test_a_language_model_without_dropout_reaches_the_stock_loss(run, build, device, caplog):
    losses = run("finetune_lm.py", build(), "--device", device)
    assert_both_learn(*losses, tolerance=2e-3 if device == "cpu" else 0.1)
    assert re.search(r"fused (LlamaDecoderLayer|BloomMLP|BloomBlock)", caplog.text)


@pytest.mark.slow
def test_lora_trains_the_adapters_alone_to_about_the_stock_loss(run, device, caplog, monkeypatch):
    pytest.importorskip("peft")
    runs = {}
    shared = importlib.import_module("fine_tuning")
    report = shared.report
    monkeypatch.setattr(shared, "report", lambda both, path: (runs.update(both), report(both, path)))
    stock = llama()
    assert_both_learn(*run("finetune_lm.py", stock, "--lora", "--lora-rank", 4, "--device", device), tolerance=0.1)
    assert re.search(r"fused LlamaDecoderLayer: .*LoRA", caplog.text)
    trained = runs["converted"].model.cpu().unload().state_dict()
    assert all(trained[name].equal(weight) for name, weight in stock.state_dict().items())


@pytest.mark.slow
def test_a_sentence_model_without_dropout_reaches_the_stock_loss(run, device, caplog):
    losses = run("finetune_sentences.py", bert(**NO_DROPOUT), "--device", device)
    assert_both_learn(*losses, tolerance=2e-3 if device == "cpu" else 0.1)
    assert "fused BertLayer" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "build", "options"), [("finetune_lm.py", llama, ["--lora"]), ("finetune_sentences.py", bert, [])]
)
def test_skipping_the_padding_keeps_the_loss_curve(run, example, build, options, tmp_path, monkeypatch, caplog):
    text = "".join(f"{f'{word} ' * (2 + index % 6)}\n\n" for index, word in enumerate(WORDS))
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    runs, shared = {}, importlib.import_module("fine_tuning")
    monkeypatch.setattr(shared, "report", lambda every, path, own=shared.report: (runs.update(every), own(every, path)))
    run(example, build(), "--skip-padding", "--device", "cpu", *options)
    assert runs["skipping"].losses == pytest.approx(runs["converted"].losses, abs=1e-3)
    assert "did not skip" not in caplog.text


@pytest.mark.parametrize(
    ("example", "build", "options", "message"),
    [
        ("finetune_lm.py", llama, ["--length", 17], "--length must be at most 16"),
        ("finetune_lm.py", llama, ["--lora", "--lora-rank", 0], "--lora-rank must be at least 1, got 0"),
        ("finetune_lm.py", llama, ["--lora", "--lora-dropout", 1], "--lora-dropout must be less than 1, got 1.0"),
        ("finetune_sentences.py", bert, ["--length", 17], "--length must be at most 16"),
        ("finetune_sentences.py", bert, ["--batch", 9], "has 16 lines, but --batch 9 needs 18"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(run, example, build, options, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(example, build(), *options)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
