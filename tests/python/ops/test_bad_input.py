"""Bad input is refused by name, before any input or generator changes."""

import contextlib
import math
import re

import pytest
import torch

import leanops
from agreement import assert_identical
from op_table import KEY, ONE_OF_EACH, each, linear_row, named
from random_state import untouched_generators

WITH_RATE = [row for row in ONE_OF_EACH if "p" in row.options]
WITH_KEY = [row for row in ONE_OF_EACH if row.takes_key]
SQUARE_LINEAR = linear_row("linear", "x weight bias residual", out_width=lambda width: width)
SHAPE = (4, 6)


@contextlib.contextmanager
def refused(op, error, *phrases, device="cpu"):
    """The message names the op, and then has each phrase in turn."""
    pattern = rf"^leanops\.{op}: .*" + ".*".join(map(re.escape, phrases))
    with untouched_generators(device), pytest.raises(error, match=pattern):
        yield


def assert_refuses(row, device, changes, error, *phrases):
    inputs = row.sample(SHAPE, device=device)
    with refused(row.op, error, *phrases, device=device):
        getattr(leanops, row.op)(**row.arguments(*inputs) | changes)
    assert_identical(inputs, row.sample(SHAPE, device=device))


def samples(row, device):
    return zip(row.inputs, row.sample(SHAPE, device=device), strict=True)


@each(WITH_RATE)
@pytest.mark.parametrize("p", [-0.1, 1.0000001, math.inf, math.nan], ids=str)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_a_rate_outside_zero_to_one(row, p, training, device):
    assert_refuses(
        row, device, row.renamed({"p": p, "training": training}), ValueError, "p must be between 0 and 1", str(p)
    )


@each(ONE_OF_EACH)
@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "complex64", "float8_e4m3fn"])
def test_a_tensor_of_another_dtype(row, dtype, device):
    for name, tensor in samples(row, device):
        changes = {name: tensor.to(getattr(torch, dtype))}
        assert_refuses(row, device, changes, TypeError, name, "float32, float64, float16 or bfloat16", dtype)


@each(ONE_OF_EACH)
def test_a_sparse_tensor(row, device):
    for name, tensor in samples(row, device):
        assert_refuses(row, device, {name: tensor.to_sparse()}, TypeError, name, "strided", "Sparse")


@each([row for row in ONE_OF_EACH if len(row.inputs) > 1])
def test_a_tensor_on_another_device(row, device):
    other = "meta" if device == "cpu" else "cpu"
    for name, tensor in list(samples(row, device))[1:]:
        phrases = f"{name} is on {other}", f"{next(iter(row.inputs))} is on {device}"
        assert_refuses(row, device, {name: tensor.to(other)}, ValueError, *phrases)


@each([row for row in ONE_OF_EACH if len(row.inputs) > 1 and row.elementwise])
def test_a_vector_of_another_shape(row, device):
    for name, vector in samples(row, device):
        if vector.dim() == 1:
            for length in (0, 1, 5):
                message = f"{name} has {length} elements, but x has 6 along dim -1 (x is [4, 6])"
                assert_refuses(row, device, {name: vector[:length]}, ValueError, message)
            assert_refuses(row, device, {name: vector[None]}, ValueError, f"{name} must be 1-D", "[1, 6]")
            assert_refuses(row, device, {name: vector[0]}, ValueError, f"{name} must be 1-D", "[]")


@each(named("fused", "layer_norm"))
@pytest.mark.parametrize("shape", [[6], [1, 6], [6, 4], [1, 4, 6]], ids=str)
def test_a_residual_of_another_shape(row, shape, device):
    changes = {"residual": torch.zeros(shape, device=device)}
    assert_refuses(row, device, changes, ValueError, f"residual is {shape}, but x is [4, 6]")


@each(named("bias", "fused_no_residual", "rms_norm_bare", "norm", "norm_bare", "linear_gelu"))
def test_a_vector_along_a_0_dim_tensor(row, device):
    assert_refuses(row, device, {"x": torch.zeros((), device=device)}, ValueError, "0-dim")


BAD_KEYS = {
    "float": (lambda key: key.float(), TypeError, "key must be int64 or uint64, but got float32"),
    "int32": (lambda key: key.int(), TypeError, "key must be int64 or uint64, but got int32"),
    "one_word": (lambda key: key[:1], ValueError, "key must have shape [2], but got [1]"),
    "0_dim": (lambda key: key[0], ValueError, "key must have shape [2], but got []"),
    "matrix": (lambda key: key[None], ValueError, "key must have shape [2], but got [1, 2]"),
}


@pytest.mark.parametrize("fault", BAD_KEYS)
def test_a_malformed_key(fault, device):
    spoil, error, message = BAD_KEYS[fault]
    key = spoil(torch.tensor(KEY, device=device))
    for row in WITH_KEY:
        for training in (True, False):
            assert_refuses(row, device, row.renamed({"key": key, "training": training}), error, message)
    with refused("dropout_mask", error, message):
        leanops.dropout_mask(SHAPE, 0.3, key)


@each(WITH_KEY)
def test_a_key_together_with_a_generator(row, device):
    changes = row.renamed({"key": torch.tensor(KEY), "generator": torch.Generator(device)})
    assert_refuses(row, device, changes, ValueError, "key or a generator", "both")


@each(WITH_KEY)
def test_a_gpu_or_meta_key_for_a_cpu_tensor(row, device):
    other = "meta" if device == "cpu" else device
    changes = row.renamed({"key": torch.tensor(KEY, device=other)})
    assert_refuses(row, "cpu", changes, ValueError, f"key is on {other}", "cpu")


@pytest.mark.cuda
def test_a_gpu_generator_for_a_cpu_tensor():
    generator = torch.Generator("cuda")
    for row in WITH_KEY:
        assert_refuses(row, "cpu", {"generator": generator}, ValueError, "generator is on cuda", "cpu")
    with refused("new_key", ValueError, "generator is on cuda", "cpu"):
        leanops.new_key("cpu", generator=generator)
    assert generator.get_offset() == 0


BAD_WINDOWS = {
    "no_offset": ([8, 6], None, "needs a global_offset"),
    "no_size": (None, [0, 0], "needs a global_size"),
    "short_size": ([8], [0, 0], "global_size needs one entry for each dimension of [4, 6], but got [8]"),
    "long_offset": ([8, 6], [0, 0, 0], "global_offset needs one entry for each dimension of [4, 6], but got [0, 0, 0]"),
    "negative_offset": ([8, 6], [-1, 0], "lies outside global_size [8, 6] along dim 0"),
    "past_the_end": ([8, 6], [5, 0], "lies outside global_size [8, 6] along dim 0"),
    "too_narrow": ([8, 5], [0, 0], "lies outside global_size [8, 5] along dim 1"),
    "offset_overflows": ([8, 6], [2**63 - 1, 0], "lies outside global_size [8, 6] along dim 0"),
    "size_overflows": ([2**32, 2**32], [0, 0], "global_size must have fewer than 2^63 elements"),
}


@pytest.mark.parametrize("fault", BAD_WINDOWS)
def test_a_bad_window(fault, device):
    size, offset, message = BAD_WINDOWS[fault]
    window, generator = {"global_size": size, "global_offset": offset}, torch.Generator(device)
    for row in (*(row for row in WITH_KEY if row.elementwise), SQUARE_LINEAR):
        assert_refuses(row, device, window, ValueError, message)
        assert_refuses(row, device, window | {"generator": generator}, ValueError, message)
    assert_identical(generator.get_state(), torch.Generator(device).get_state())
    with refused("dropout_mask", ValueError, message):
        leanops.dropout_mask(SHAPE, 0.3, torch.tensor(KEY, device=device), **window)


BAD_OPTIONS = [
    ("dropout", {"shared_dims": [2]}, ValueError, "shared_dims entry 2 is out of range for a 2-dim tensor"),
    ("dropout_in_place", {"shared_dims": [-3]}, ValueError, "shared_dims entry -3 is out of range"),
    ("dropout", {"shared_dims": [1, -1]}, ValueError, "shared_dims names dim 1 twice"),
    ("bias", {"dim": 2}, ValueError, "dim 2 is out of range for a 2-dim tensor"),
    ("bias", {"dim": 0}, ValueError, "bias has 6 elements, but x has 4 along dim 0"),
    ("bias", {"backend": "cuBLAS"}, ValueError, 'backend must be one of "auto", "native", "cublas", but got "cuBLAS"'),
    ("fused", {"activation": "tanh"}, ValueError, '"none", "relu", "gelu", "gelu_tanh", "silu", but got "tanh"'),
    ("layer_norm", {"norm": "batch"}, ValueError, 'norm must be one of "layer", "rms", but got "batch"'),
    ("layer_norm", {"eps": -1.0}, ValueError, "eps must be finite and not negative, but got -1"),
    ("layer_norm", {"eps": math.nan}, ValueError, "eps must be finite and not negative, but got nan"),
    ("layer_norm", {"out_dtype": torch.int8}, TypeError, "out_dtype must be float32, float64, float16 or bfloat16"),
    ("linear", {"activation": "Relu"}, ValueError, '"none", "relu", "gelu", "gelu_tanh", "silu", but got "Relu"'),
    ("norm", {"norm": "group"}, ValueError, 'norm must be one of "layer", "rms", but got "group"'),
    ("norm", {"eps": math.inf}, ValueError, "eps must be finite and not negative, but got inf"),
    ("norm", {"out_dtype": torch.int32}, TypeError, "out_dtype must be float32, float64, float16 or bfloat16"),
    ("norm", {"weight_offset": math.nan}, ValueError, "weight_offset must be finite"),
    ("norm", {"weight_offset": -math.inf}, ValueError, "weight_offset must be finite"),
    ("norm_bare", {"weight_offset": 1.0}, ValueError, "weight_offset"),
]


@pytest.mark.parametrize(("name", "changes", "error", "message"), BAD_OPTIONS, ids=[str(c[1]) for c in BAD_OPTIONS])
def test_a_bad_option(name, changes, error, message, device):
    assert_refuses(*named(name), device, changes, error, message)


def test_a_mask_of_a_negative_size_or_a_bad_rate():
    with refused("dropout_mask", ValueError, "size must not be negative, but got [4, -1]"):
        leanops.dropout_mask([4, -1], 0.3, torch.tensor(KEY))
    with refused("dropout_mask", ValueError, "p must be between 0 and 1, but got 2"):
        leanops.dropout_mask([4], 2.0, torch.tensor(KEY))


def inference_tensor(x):
    with torch.inference_mode():
        return x.clone()


UNWRITABLE = {
    "share memory": lambda x: x[:1].expand_as(x),
    "is a leaf that requires grad": lambda x: x.requires_grad_(),
    "or a view of one": lambda x: x.requires_grad_()[1:],
    "is an inference tensor": inference_tensor,
}


@pytest.mark.parametrize("reason", UNWRITABLE)
def test_dropout_in_place_on_a_tensor_that_cannot_be_written(reason, device):
    x = UNWRITABLE[reason](torch.ones(SHAPE, device=device))
    with refused("dropout_", ValueError, reason, device=device):
        leanops.dropout_(x)
    assert (x == 1).all()
