"""Each op's description in `leanops/_ops` covers its schemas, and the library finds what it needs of Python."""

import pickle
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode

import leanops
from dtensors import spread
from leanops._ops import OPS
from ranks import on_ranks

# They take part in no computation that could be split.
UNDESCRIBED = {"_draw_key", "_forbid_memory", "_value_from_json", "_value_to_json"}
UNDESCRIBED |= {"_attention_kernel", "_has_flash_attention", "_largest_joined_weight", "_normed_rotary_supports"}
# They are made of other ops, or are called only on ordinary tensors, from inside a node.
UNDESCRIBED |= {"_bias_dropout_add_norm_with_copy", "_packed_attention_backward", "_gated_halves_backward"}
UNDESCRIBED |= {"_cross_entropy_for_convert", "_dequantize_4bit", "_packing", "_real_spans", "_take_rows"}
# Only a plan gives it, on ordinary tensors.
WITHOUT_A_ROLE = {"mask_rows"}
FUNCTIONS_OF_0_1 = [
    *("bias_add", "bias_dropout_add", "bias_dropout_add_norm", "cudnn_dropout", "dropout", "dropout_"),
    *("dropout_mask", "new_key", "scaled_dot_product_attention", "value"),
]


def test_every_op_of_the_library_is_described():
    qualified = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("leanops::")]
    described = {name for op in OPS for name in (op.name, *op.private_ops)}
    assert {name.removeprefix("leanops::") for name in qualified} - UNDESCRIBED == described


@pytest.mark.parametrize("op", [op for op in OPS if op.results], ids=lambda op: op.name)
def test_every_tensor_and_gradient_has_a_role(op):
    for name in (op.name, *op.private_ops):
        for argument in getattr(torch.ops.leanops, name).default._schema.arguments:
            if "Tensor" in str(argument.type):
                assert argument.name in op.roles.keys() | WITHOUT_A_ROLE, name
            if name.endswith("_backward") and argument.name.endswith("_dtype"):
                stem = argument.name.removesuffix("_dtype")
                assert op.gradient_names.get(stem, stem) in op.roles, name
            assert name == op.name or not argument.kwarg_only
    assert set(op.references) <= op.roles.keys()
    assert set(op.drops_if) <= op.defaults.keys()


@pytest.mark.parametrize("name", FUNCTIONS_OF_0_1)
def test_a_function_pickles_by_its_public_name_and_loads_by_that_of_0_1(name):
    function = getattr(leanops, name)
    assert pickle.dumps(function, 0).startswith(f"cleanops\n{name}\n".encode())
    assert pickle.loads(f"cleanops._functions\n{name}\n.".encode()) is function


class Unpassable(TorchDispatchMode):
    def __torch_dispatch__(self, op, *_):
        raise AssertionError(f"a mode saw {op}")


def call_directly(op, *args):
    with Unpassable():
        return op.default._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args)


@on_ranks
def test_the_library_can_tell_a_dtensor():
    x = torch.ones(8)
    sharded = spread(x, [Shard(0)])
    tensors = sharded, torch.nn.Parameter(sharded), x, sharded.to_local()
    answers = [call_directly(torch.ops.leanops_python.is_distributed, tensor) for tensor in tensors]
    assert answers == [True, True, False, False]


def test_the_library_can_start_cuda():
    with mock.patch.object(torch.cuda, "init") as init:
        call_directly(torch.ops.leanops_python.start_cuda)
    init.assert_called_once_with()
