"""What the C++ sources may name and include."""

import re

from doc_samples import ROOT

PRIVATE_TO_TORCH = re.compile(
    r"""
      \b(?:c10|at|torch)::(?:\w+::)*(?:impl|detail|native|functorch)\b
    | \bautograd::impl\b
    | (?:\.|->|\b(?:at|torch|c10)::)_[a-z]\w*(?=\()
    | <(?:ATen/(?:native/|functorch/|detail/|ops/_)|c10/\w+/impl/)
    """,
    re.VERBOSE,
)


def sources(*folders):
    """The text of each file, without its comments."""
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    return {
        path.relative_to(ROOT).as_posix(): re.sub(r"//.*", "", path.read_text("utf-8"))
        for path in paths
        if path.suffix in (".h", ".cpp", ".cuh", ".cu")
    }


def test_one_file_and_its_header_name_the_private_parts_of_torch():
    texts = sources("ops", "autograd", "nn", "torchscript", "include")
    uses = {path: names for path, text in texts.items() if (names := PRIVATE_TO_TORCH.findall(text))}
    assert set(uses) == {"ops/common/torch_internals.h", "ops/common/torch_internals.cpp"}, uses


def test_ops_and_their_derivatives_include_nothing_from_the_layers_above():
    texts = sources("ops", "autograd")
    assert "autograd/function.h" in texts
    above = re.compile(r'#include\s*["<](?:\.\./|leanops/)*(?:torchscript|nn)/.*')
    assert {path: lines for path, text in texts.items() if (lines := above.findall(text))} == {}
