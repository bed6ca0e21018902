"""A C++ app needs only our CMake target, whichever way it gets it."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import leanops
from doc_samples import PAGES, ROOT, samples
from environments import create_environment, install
from hub import why_unreachable
from module_table import MODULES, batch
from programs import attempt, run, run_python
from subjects import SPREAD, SideBySide

CONSUMER = ROOT / "tests" / "consumer"
EXAMPLES = ROOT / "examples" / "cpp"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TORCH = Path(torch.__file__).parent
LIBRARY_OPTIONS = shlex.split(os.environ.get("CMAKE_ARGS", ""))
UNOPTIMISED = "-DCMAKE_BUILD_TYPE=None"  # It compiles faster.
SEED = 5

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])]


def build(source, name, *options):
    """Builds from scratch in build/<name>. At that depth, ccache sees the same relative paths as in our own build."""
    folder = ROOT / "build" / name
    shutil.rmtree(folder, ignore_errors=True)
    launcher = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache"} if shutil.which("ccache") else {}
    run("cmake", "-S", source, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", *options, **launcher)
    run("cmake", "--build", folder, CCACHE_BASEDIR=ROOT)
    return folder


@pytest.fixture(scope="module")
def plain_libtorch(tmp_path_factory):
    """CMake's options for `cmake --install` of a build against a LibTorch that has nothing of Python in it."""
    libtorch = tmp_path_factory.mktemp("libtorch")
    for folder in ("include", "lib", "share"):
        (libtorch / folder).symlink_to(TORCH / folder)
    prefix = tmp_path_factory.mktemp("prefix")
    library = build(ROOT, "libtorch", f"-DCMAKE_PREFIX_PATH={libtorch}", *LIBRARY_OPTIONS)
    run("cmake", "--install", library, "--prefix", prefix)
    assert str(libtorch) in run("ldd", prefix / "lib" / "libleanops.so")
    return [f"-DCMAKE_PREFIX_PATH={prefix};{libtorch}"]


@pytest.fixture(scope="module")
def installed_wheel(tmp_path_factory, wheel):
    python = create_environment(tmp_path_factory.mktemp("environment"))
    install(python, wheel)
    prefix = run(python, "-c", "import leanops; print(leanops.cmake_prefix_path)").splitlines()[-1]
    return [f"-DCMAKE_PREFIX_PATH={prefix}"]


@pytest.fixture(scope="module")
def subdirectory():
    return [f"-DLEANOPS_SOURCE={ROOT}", f"-DPython_EXECUTABLE={sys.executable}", *LIBRARY_OPTIONS]


@pytest.fixture(scope="module", params=["plain_libtorch", "installed_wheel", "subdirectory"])
def app(request):
    """The folder of the consumer's programs."""
    return build(CONSUMER, f"consumer-{request.param}", *request.getfixturevalue(request.param))


def test_an_app_calls_a_function_and_gets_pythons_mask(app):
    torch.manual_seed(0)
    expected = leanops.dropout(torch.ones(1000), 0.75).sum().item()
    assert float(run(app / "call_dropout")) == expected


def save_call(row, device, folder):
    """Saves the row's scripted model and a call for replay.cpp. Returns what that call gives in Python."""
    folder.mkdir()
    model = torch.jit.script(row.build(device))
    model.save(folder / "model.pt")
    x = batch(device).requires_grad_()
    torch.manual_seed(SEED)
    y = model(x)
    upstream = torch.randn_like(y)
    torch.save((SEED, x.detach(), upstream), folder / "call.pt")
    tunable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return (y.detach(), *torch.autograd.grad(y, [x, *tunable], upstream))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("program", ["replay_direct", "replay_through_static"])
def test_a_model_saved_in_python_gives_the_same_bits_in_cpp(app, program, device, tmp_path):
    expected = {row.name: save_call(row, device, tmp_path / row.name) for row in MODULES}
    run(app / program, *(tmp_path / name for name in expected))
    actual = {name: torch.load(tmp_path / name / "result.pt") for name in expected}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("app", ["plain_libtorch"], indirect=True)
def test_the_cpp_transformer_layers_give_the_bits_of_converted_ones(app, device, tmp_path):
    run("cmake", "--build", app, "--target", "call_layers", CCACHE_BASEDIR=ROOT)
    layers = {"encoder": torch.nn.TransformerEncoderLayer(16, 2), "decoder": torch.nn.TransformerDecoderLayer(16, 2)}
    model = torch.nn.ModuleDict(layers).to(device)
    leanops.convert(model)
    inputs = {
        "src": torch.randn(5, 3, 16),
        "tgt": torch.randn(7, 3, 16),
        "upstream": torch.randn(7, 3, 16),
        "tgt_mask": torch.full((7, 7), -torch.inf).triu(1),
        "padding": torch.arange(5) >= torch.tensor([[5], [4], [2]]),
    }
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    torch.save((SEED, parameters, inputs), tmp_path / "call.pt")
    run(app / "call_layers", tmp_path / "call.pt", tmp_path / "result.pt")

    torch.manual_seed(SEED)
    memory = model["encoder"](inputs["src"], src_key_padding_mask=inputs["padding"])
    y = model["decoder"](inputs["tgt"], memory, inputs["tgt_mask"], memory_key_padding_mask=inputs["padding"])
    expected = (y, *torch.autograd.grad(y, list(model.parameters()), inputs["upstream"]))
    torch.testing.assert_close(torch.load(tmp_path / "result.pt"), expected, rtol=0, atol=0)


@functools.cache
def aotinductor_package(device, folder):
    model = SideBySide(SPREAD, device=device)
    return model, model.package(folder / f"{device}.pt2")


@pytest.mark.parametrize("device", DEVICES)
def test_an_aotinductor_package_gives_eagers_bits_in_cpp(app, device, tmp_path, tmp_path_factory):
    model, package = aotinductor_package(device, tmp_path_factory.getbasetemp())
    inputs = model.sample()
    torch.save((SEED, tree_leaves(inputs)), tmp_path / "call.pt")
    run(app / "run_package", package, tmp_path / "call.pt", tmp_path / "result.pt")
    torch.manual_seed(SEED)
    torch.testing.assert_close(torch.load(tmp_path / "result.pt"), tree_leaves(model(inputs)), rtol=0, atol=0)


def test_an_app_does_not_depend_on_python(app):
    dependencies = run("ldd", app / "replay_direct")
    assert "libleanops.so" in dependencies
    assert "libpython" not in dependencies
    assert "libtorch_python" not in dependencies


@pytest.fixture(scope="module")
def examples(installed_wheel):
    """The folder of their programs."""
    return build(EXAMPLES, "examples", *installed_wheel, UNOPTIMISED)


def test_the_examples_train_and_serve(examples, tmp_path):
    # Each checks its own result, and fails if it is wrong.
    run(examples / "train")
    run_python(EXAMPLES / "export_model.py", tmp_path / "model.pt")
    run(examples / "serve", tmp_path / "model.pt")


@pytest.mark.parametrize("device", DEVICES)
def test_the_embedder_gives_the_stock_models_embeddings(examples, device, tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    if reason := why_unreachable():
        pytest.skip(reason)
    stock, path = sentence_transformers.SentenceTransformer(MINILM, device="cpu"), tmp_path / "minilm.pt"
    dtype, tolerance = ("float32", 1e-5) if device == "cpu" else ("float16", 3e-3)
    run_python(EXAMPLES / "trace_embedder.py", path, "--device", device, "--dtype", dtype)
    assert "leanops::bias_dropout_add_norm" in torch.jit.export_opnames(torch.jit.load(path))

    for texts in ["Hello."], ["A cat sat on the mat.", "Why?", "The trace saw two texts of sixteen tokens. " * 9]:
        lines = "".join(" ".join(map(str, ids)) + "\n" for ids in stock.tokenizer(texts).input_ids)
        printed = subprocess.check_output([examples / "embed", path, device], input=lines, text=True)
        actual = torch.tensor([list(map(float, line.split())) for line in printed.splitlines()])
        torch.testing.assert_close(actual, stock.encode(texts, convert_to_tensor=True), rtol=0, atol=tolerance)
    assert float(run(examples / "embed", path, device, "2", "8").split()[0]) > 0
    first, second = run(examples / "embed", path, device, "2", "8", path).splitlines()
    assert first.partition(" ms")[2] == second.partition(" ms")[2] != ""  # As many calls of each.


def test_the_cpp_samples_of_the_docs_run(plain_libtorch, tmp_path):
    code = {f"{page.stem}_line_{line}": text for page in PAGES for line, text in samples(page, "cpp")}
    assert code
    project = ["cmake_minimum_required(VERSION 3.25)", "project(samples CXX)", "find_package(leanops REQUIRED)"]
    for name, text in code.items():
        (tmp_path / f"{name}.cpp").write_text(text, encoding="utf-8")
        project += [f"add_executable({name} {name}.cpp)", f"target_link_libraries({name} leanops::leanops)"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(project))
    programs = build(tmp_path, "samples", *plain_libtorch, UNOPTIMISED)
    for name in code:
        run(programs / name, cwd=tmp_path)


def test_another_torch_is_refused_with_both_versions(plain_libtorch, tmp_path):
    other = tmp_path / "other" / "share" / "cmake" / "Torch"
    shutil.copytree(TORCH / "share" / "cmake" / "Torch", other)
    (other / "TorchConfigVersion.cmake").write_text('set(PACKAGE_VERSION "9.9.9")')
    result = attempt("cmake", "-S", CONSUMER, "-B", tmp_path / "build", *plain_libtorch, f"-DTorch_DIR={other}")
    assert result.returncode != 0
    message = " ".join(result.stdout.split())
    assert f"built against torch {leanops._loader.BUILD['torch']}" in message
    assert "is torch 9.9.9" in message
