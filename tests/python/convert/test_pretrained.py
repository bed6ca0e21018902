"""`convert` on real weights, and the example that fine-tunes some. The models come from the Hugging Face Hub."""

import copy
import importlib
import re
from pathlib import Path

import pytest
import torch

import leanops
from hub import why_unreachable

transformers = pytest.importorskip("transformers")

GPT2, BERT, T5 = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased", "google-t5/t5-small"


@pytest.fixture
def _online():
    if reason := why_unreachable():
        pytest.skip(reason)


def load(auto_class, name, texts, **tokenizer_options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **tokenizer_options)
    stock = auto_class.from_pretrained(name, dtype=torch.float32).eval()
    inputs = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    return stock, leanops.convert(copy.deepcopy(stock)), tokenizer, inputs


def assert_same_loss_and_gradients(stock, converted, **inputs):
    outputs = [model(**inputs) for model in (converted, stock)]
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, rtol=1e-4, atol=1e-3)
    for output in outputs:
        output.loss.backward()
    for actual, (name, expected) in zip(converted.parameters(), stock.named_parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() <= 1e-3 * expected.grad.norm() + 1e-5, name


@pytest.mark.usefixtures("_online")
def test_distilgpt2_writes_the_stock_text():
    texts = ["One, two, three, four,", "Hello"]
    options = {"padding_side": "left", "pad_token": "<|endoftext|>"}
    stock, converted, tokenizer, inputs = load(transformers.AutoModelForCausalLM, GPT2, texts, **options)
    actual, expected = (model.generate(**inputs, max_new_tokens=5, do_sample=False) for model in (converted, stock))
    assert torch.equal(actual, expected)
    assert tokenizer.decode(actual[0]).startswith("One, two, three, four, five")
    assert_same_loss_and_gradients(stock, converted, **inputs, labels=inputs.input_ids)


@pytest.mark.usefixtures("_online")
def test_distilbert_fills_in_the_stock_word():
    texts = ["Paris is the [MASK] of France.", "A longer sentence, so that the first one is padded a little."]
    stock, converted, tokenizer, inputs = load(transformers.AutoModelForMaskedLM, BERT, texts)
    assert tokenizer.decode(converted(**inputs).logits[0, 4].argmax()) == "capital"
    assert_same_loss_and_gradients(stock, converted, **inputs, labels=inputs.input_ids.roll(1))


@pytest.mark.usefixtures("_online")
def test_t5_small_translates_as_the_stock_model_does():
    texts = [f"translate English to German: {text}" for text in ("The house is wonderful.", "Thank you.")]
    stock, converted, tokenizer, inputs = load(transformers.AutoModelForSeq2SeqLM, T5, texts)
    actual, expected = (model.generate(**inputs, max_new_tokens=8) for model in (converted, stock))
    assert torch.equal(actual, expected)
    assert tokenizer.decode(actual[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
    assert_same_loss_and_gradients(stock, converted, **inputs, labels=expected[:, 1:].contiguous())


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    return importlib.import_module("finetune_lm")


@pytest.mark.usefixtures("_online")
def test_the_example_lowers_both_losses_and_plots_them(example, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text("Sixteen bytes are all that backward keeps of a mask.", encoding="utf-8")
    example.main([str(text), "--steps", "3", "--batch", "2", "--length", "10", "--out", str(tmp_path)])
    losses = re.findall(r"^(stock|converted) .* ms +(\S+) +(\S+)$", capsys.readouterr().out, re.MULTILINE)
    assert [(name, float(last) < float(first) - 1) for name, first, last in losses] == [
        ("stock", True),
        ("converted", True),
    ]
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"), [(["missing.txt"], "No such file"), ([__file__, "--length", "1"], "at least 2, got 1")]
)
def test_the_example_refuses_bad_arguments(example, arguments, message, capsys):
    with pytest.raises(SystemExit):
        example.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param("".encode("utf-8-sig"), "is empty", id="only-a-bom"),
        pytest.param("Le cœur".encode("cp1252"), "is not UTF-8", id="cp1252"),
        pytest.param("plain".encode("utf-16-le"), "is not UTF-8", id="utf-16-without-bom"),
    ],
)
def test_the_example_names_a_bad_text_file_before_it_loads_or_writes(example, content, cause, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        example.main([str(text), "--model", str(tmp_path), "--out", str(tmp_path / "out")])
    assert f"{text} {cause}" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("_online")
@pytest.mark.parametrize("content", [b"one\ntwo\n", b"\xef\xbb\xbfone\r\ntwo\r\n"], ids=["clean", "windows"])
def test_the_example_names_a_short_file_and_counts_no_bom_or_carriage_return(example, content, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        example.main([str(text), "--out", str(tmp_path / "out")])
    assert f"{text} has 4 tokens, but --length is 128" in capsys.readouterr().err
