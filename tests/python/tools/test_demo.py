"""The demo and its model."""

import importlib
import re
from pathlib import Path

import pytest
import torch

TEXT = "Le cœur a ses raisons,\nque la raison ne connaît point.\n" * 20


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    return importlib.import_module("demo")


def test_both_builds_give_the_same_output_and_gradients_in_eval(demo, device):
    lean, stock = (demo.CharTransformer(11, lean=ours, width=16).to(device, torch.float64) for ours in (True, False))
    for parameter in lean.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    demo.copy_weights(lean, stock)
    text = torch.randint(11, (3, 9), device=device)
    upstream = torch.randn(3, 9, 11, device=device, dtype=torch.float64)

    def output_and_gradients(model):
        logits = model.eval()(text)
        return logits, torch.autograd.grad(logits, list(model.parameters()), upstream)

    torch.testing.assert_close(output_and_gradients(lean), output_and_gradients(stock))


def test_a_short_run_learns_saves_memory_and_leaves_a_model_that_loads(demo, device, tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    demo.main(["--text", str(tmp_path / "text.txt"), "--steps", "6", "--out", str(tmp_path), "--device", device])

    rows = re.findall(r"ms +([\d.]+) MB +([\d.]+)", capsys.readouterr().out)
    (lean_saved, lean_loss), (stock_saved, stock_loss) = ([float(cell) for cell in row] for row in rows)
    assert lean_saved < stock_saved
    assert lean_loss < torch.tensor(len(set(TEXT))).log()
    assert lean_loss == pytest.approx(stock_loss, abs=0.1)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    logits = torch.jit.load(tmp_path / "model.pt", "cpu")(torch.zeros(1, 5, dtype=torch.int64))
    assert logits.shape == (1, 5, len(set(TEXT)))


def test_without_torchscript_the_demo_trains_and_says_that_it_saved_nothing(demo, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(torch.jit, "script")
    demo.main(["--steps", "2", "--out", str(tmp_path), "--device", "cpu"])
    assert "has no torch.jit.script" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["loss.png"]


def test_the_shortest_text_fills_a_held_out_window(demo):
    corpus = demo.Corpus(TEXT[: demo.MIN_CHARACTERS], "cpu")
    assert corpus.held_out.shape == (1, demo.CONTEXT + 1)


@pytest.mark.parametrize(
    "content", [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode()], ids=["bom", "crlf"]
)
def test_a_file_saved_on_windows_reads_as_the_clean_one(demo, tmp_path, content):
    (tmp_path / "text.txt").write_bytes(content)
    assert demo.read_text(tmp_path / "text.txt") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(None, "No such file", id="missing"),
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b" \r\n" * 400, "is empty but for white space", id="blank"),
        pytest.param(b"brief", "has 5 characters, but training needs at least 650", id="short"),
        pytest.param(TEXT.encode("cp1252"), "not UTF-8", id="cp1252"),
        pytest.param(TEXT.encode("utf-16"), "not UTF-8", id="utf-16"),
        pytest.param(("plain " * 200).encode("utf-16-le"), "not UTF-8", id="utf-16-without-bom"),
    ],
)
def test_a_bad_text_file_is_refused_by_name_before_anything_is_written(demo, tmp_path, capsys, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        demo.main(["--text", str(path), "--out", str(tmp_path / "out")])
    error = capsys.readouterr().err
    assert message in error
    assert str(path) in error
    assert not (tmp_path / "out").exists()
