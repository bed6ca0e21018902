"""`leanops._torch` alone touches torch's private parts, and a change in them is never silent."""

import ast
import logging
import re
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.distributed.tensor import Shard
from torch.nn.modules import module as every_module
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

import leanops
from dtensors import spread
from leanops import _torch
from leanops._after_import import after_import
from leanops._convert.methods import is_unhooked
from leanops._torch import graphs
from leanops._torch.modules import has_global_hooks, has_hooks
from op_table import P
from programs import PACKAGE, run_python
from ranks import on_ranks

FEATURES = [each for each in vars(_torch).values() if isinstance(each, _torch.feature.Feature)]
TRANSFORMERS_NAMES = {"_attn_implementation", "_experts_implementation"}
OUR_CLASSES = {"_Layer", "_Plan"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def private_uses(tree, ours):
    """Private names of others that the code imports, reads, looks up or overrides, and reads of a node's `meta`."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [
                f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".") for alias in node.names
            ]
            parts = [part for path in paths if path[0] == "torch" for part in path]
            yield from (part for part in parts if is_private(part) or part == "experimental")
        elif isinstance(node, ast.Attribute):
            names = [node.attr]
            yield from {node.attr} & {"meta"}
        elif isinstance(node, ast.FunctionDef):
            yield from filter(is_private, {node.name} & set(dir(nn.Module)))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            names = [each.value for each in node.args[1:2] if isinstance(each, ast.Constant)]
        yield from (name for name in names if is_private(name) and name not in ours)


def test_no_other_file_touches_a_private_name_of_torch():
    trees = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
    ours = {name for tree in trees.values() for name in defined_names(tree)} - set(dir(nn.Module()))
    ours -= {part for feature in FEATURES for name in feature.names.values() for part in re.split("[.:]", name)}
    ours |= {name.removeprefix("leanops::") for name in torch._C._dispatch_get_all_op_names() if "leanops::" in name}
    ours |= {
        *TRANSFORMERS_NAMES,
        *OUR_CLASSES,
        "_getframe",
        "_leanops_check",
        "_leanops",
        "_device",
        "_asdict",
        "_fields",
        "_make",
        "_replace",
    }
    uses = {path: set(private_uses(tree, ours)) for path, tree in trees.items()}
    assert {path.parts[0] for path, names in uses.items() if names} == {"_torch"}, uses


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.fx.experimental import proxy_tensor",
        "x._local_tensor",
        "getattr(x, '_spec')",
        "node.meta['val']",
        "def _apply(self): ...",
    ],
)
def test_that_check_sees_each_way_to_touch_one(code):
    assert set(private_uses(ast.parse(code), ours=set()))


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.description)
def test_this_torch_has_the_names_of_every_feature(feature):
    feature.check()


WITHOUT_NAMES = """
import importlib, logging, sys, torch, pytest
from torch.fx.experimental.proxy_tensor import make_fx

records = []
logging.getLogger("leanops").addFilter(lambda record: records.append(record.getMessage()))
patch = pytest.MonkeyPatch()
for name in ("torch.jit._builtins._register_builtin", "torch.fx.experimental.proxy_tensor.ProxyTorchDispatchMode",
             "torch._C._dispatch_get_all_op_names", "torch._subclasses.fake_tensor.FakeTensor"):
    patch.delattr(name)
import leanops

# torch itself needs these names, so from here on leanops alone finds none.
patch.undo()
def resolve_nothing(name):
    raise ImportError(name)
leanops._torch.feature.resolve_name = resolve_nothing
import torch.distributed.tensor, torch.nn.attention.bias, torch.utils.flop_counter

x = torch.ones(4, 8, requires_grad=True)
leanops.dropout(x).sum().backward()
assert set(x.grad.flatten().tolist()) == {0, 2}

layer = leanops.convert(torch.nn.TransformerEncoderLayer(8, 2, 16))
assert "forward" not in vars(layer) and "forward" in vars(layer.dropout)
assert any("fusion in converted models is off" in each and "FakeTensor" in each for each in records), records

def refused(feature, name):
    return pytest.raises(RuntimeError, match=f"leanops: .*{feature}.* is off, because torch .* has no .*{name}")

with refused("TorchScript", "_register_builtin"):
    importlib.import_module("torch.jit._script").script(leanops.nn.Dropout())
with refused("drawing a key", "ProxyTorchDispatchMode"):
    make_fx(lambda x: leanops.dropout(x))(x)
make_fx(lambda x, key: leanops.dropout(x, key=key))(x, leanops.new_key())
import torch.onnx
assert any("ONNX export is off, because torch" in each for each in records), records
with refused("jagged", "nested_view_from_values_offsets_lengths"):
    leanops.dropout(torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 4])))
with refused("cuDNN state", "_load_from_state_dict"):
    leanops.nn.CudnnDropout(seed=1)
leanops.nn.CudnnDropout()(x)
"""


@pytest.mark.slow
def test_missing_names_break_no_import_and_their_features_refuse():
    run_python("-c", WITHOUT_NAMES)


@on_ranks
def test_dtensors_are_refused_without_any_one_of_their_names():
    x, bias = spread(torch.ones(8, 4), [Shard(0), Shard(1)]), spread(torch.ones(4), [Shard(0), Shard(0)])
    # A rule reads its op's schema once.
    for alias in sorted(_torch.dtensor.names.keys() - {"schema_of"}):
        with pytest.MonkeyPatch.context() as patch:
            patch.delitem(vars(_torch.dtensor), alias, raising=False)
            patch.setitem(_torch.dtensor.names, alias, _torch.dtensor.names[alias] + "_gone")
            with pytest.raises(RuntimeError, match=r"support for DTensor is off, because torch .* has no .*_gone"):
                leanops.bias_dropout_add(x, bias, None, P)
                leanops.bias_add(x, torch.ones(4))
            vars(_torch.dtensor).pop(alias, None)


def test_a_missing_hook_table_is_refused_by_name(monkeypatch):
    layer = leanops.convert(nn.TransformerEncoderLayer(8, 2, 16))
    monkeypatch.delattr(layer.linear1, "_backward_pre_hooks")
    with pytest.raises(RuntimeError, match=r"fusion in converted models is off.*_backward_pre_hooks"):
        layer(torch.ones(3, 2, 8))


def test_an_error_in_our_hook_is_logged_and_breaks_no_import(tmp_path, monkeypatch, caplog):
    (tmp_path / "somebodys_module.py").write_text("ANSWER = 42\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    after_import("somebodys_module", lambda: torch.no_such_name)
    with caplog.at_level(logging.WARNING, "leanops"):
        assert __import__("somebodys_module").ANSWER == 42
    assert "somebodys_module" in caplog.text
    assert "no_such_name" in caplog.text


def test_calling_a_module_reads_no_hook_table_that_we_do_not():
    def tables(function):
        return {name for name in function.__code__.co_names if name.endswith("hooks")}

    ours = tables(has_hooks) | tables(has_global_hooks)
    assert {name for name in tables(nn.Module._call_impl) if not name.startswith("_get_")} == ours


@pytest.mark.parametrize("kind", ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"])
@pytest.mark.parametrize("scope", ["own", "global"])
def test_every_kind_of_hook_is_seen(kind, scope, monkeypatch):
    # torch remembers the kind of the first global backward hook.
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)
    module = nn.Linear(2, 2)
    owner, name = (module, f"register_{kind}") if scope == "own" else (every_module, f"register_module_{kind}")
    with getattr(owner, name)(lambda *_: None):
        assert not is_unhooked(module)
    assert is_unhooked(module)


def sines_in_backward(function, mark):
    """How many times backward computes a sine, after `mark` has had each one's node in the joint graph."""
    counts = []

    def partition(joint, *args, **kwargs):
        for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            mark(node)
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
        counts.append(len(backward.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)))
        return forward, backward

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda graph, _: graph, partition_fn=partition)
    torch.compile(function, backend=backend, fullgraph=True)(torch.ones(4, 4, requires_grad=True))
    return counts[0]


def two_regions(x):
    return checkpoint(torch.mm, checkpoint(torch.sin, x, use_reentrant=False), x, use_reentrant=False)


def test_the_partitioner_obeys_our_marks_even_between_checkpointed_regions():
    def marked(policy):
        return sines_in_backward(two_regions, lambda node: graphs.set_policy(node, policy))

    assert sines_in_backward(two_regions, lambda _: None) == 0
    assert marked(CheckpointPolicy.MUST_RECOMPUTE) == 1
    one_region = lambda x: checkpoint(lambda x: x.sin().mm(x), x, use_reentrant=False)  # noqa: E731
    assert sines_in_backward(one_region, lambda _: None) == 1
    assert sines_in_backward(one_region, lambda node: graphs.set_policy(node, CheckpointPolicy.MUST_SAVE)) == 0


@pytest.mark.parametrize("scope", ["global", "region"])
def test_a_node_tells_its_device_and_memory_budget(scope):
    if scope == "region" and not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this torch has only a global budget")

    def in_region(x):
        with torch.autograd.graph.region_activation_memory_budget(0.25):
            return x.sin()

    seen = []
    with torch._functorch.config.patch(activation_memory_budget=0.25 if scope == "global" else 1.0):
        function = in_region if scope == "region" else lambda x: x.sin()
        sines_in_backward(function, lambda node: seen.append((graphs.device_of(node), graphs.memory_budget_at(node))))
    assert seen == [(torch.device("cpu"), 0.25)]
