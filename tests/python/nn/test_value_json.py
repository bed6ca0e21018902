"""The JSON form of `nn.Value`."""

import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from leanops.nn import Value

BITS = {torch.float32: torch.int32, torch.float64: torch.int64, torch.float16: torch.int16, torch.bfloat16: torch.int16}


def assert_same_numbers(actual, expected):
    """Equal with the sign of zero counted. Any NaN equals any other."""
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


def strict_loads(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_text_is_the_documented_form():
    layer = Value([[1.5, -0.0, math.inf], [-math.inf, math.nan, 3]], dtype=torch.float16, frozen=False)
    assert layer.to_json() == (
        '{"format": 1, "value": [1.5, -0.0, "inf", "-inf", "nan", 3.0], "shape": [2, 3], '
        '"precision": "float16", "frozen": false}'
    )


@pytest.mark.parametrize("dtype", BITS, ids=str)
def test_every_kind_of_number_round_trips(device, dtype):
    """Every 16-bit pattern; for the wider dtypes, the extremes and a sample of patterns."""
    if dtype.itemsize == 2:
        data = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    else:
        bits, limits = torch.iinfo(BITS[dtype]), torch.finfo(dtype)
        extremes = [0.0, -0.0, math.inf, -math.inf, math.nan, limits.max, limits.min, limits.tiny * limits.eps]
        sample = torch.randint(bits.min, bits.max, (2**15,), dtype=BITS[dtype]).view(dtype)
        data = torch.cat([torch.tensor(extremes, dtype=dtype), sample])
    text = Value(data, device=device).to_json()
    assert_same_numbers(Value.from_json(text)(), data)
    read_by_python = torch.tensor([float(number) for number in strict_loads(text)["value"]], dtype=torch.float64)
    assert_same_numbers(read_by_python, data.double())


@given(shape=st.lists(st.integers(0, 3), max_size=4), frozen=st.booleans())
def test_shape_and_frozen_round_trip_in_row_major_order(shape, frozen):
    data = torch.randn(shape)
    layer = Value(data, frozen=frozen)
    layer.value.data = data.permute(list(reversed(range(data.dim()))))
    assert strict_loads(layer.to_json())["value"] == layer.value.flatten().tolist()
    loaded = Value.from_json(layer.to_json())
    assert_same_numbers(loaded.value, layer.value)
    assert loaded.value.requires_grad != frozen


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"value": 2}', 2.0),
        ('{"value": -0}', -0.0),
        ('{"value": 2, "shape": [1, 1]}', [[2.0]]),
        ('{"value": [2], "shape": []}', 2.0),
        ('{"value": []}', []),
        ('{"value": [[], []]}', [[], []]),
        ('{"value": [[1, 2], [3, 4e0]]}', [[1.0, 2.0], [3.0, 4.0]]),
        ('{"value": [[1], [2]], "shape": [2, 1]}', [[1.0], [2.0]]),
        ('{"shape": [2.0, 1], "format": 1.0, "value": [1, 2]}', [[1.0], [2.0]]),
        ('{"value": ["Infinity", "-INF", "NaN"]}', [math.inf, -math.inf, math.nan]),
        ('{"value": [100000000000000000000000, 1e-60]}', [1e23, 0.0]),
        ('\ufeff{\r\n\t"value": [1]\r\n}\r\n', [1.0]),
        (b'\xef\xbb\xbf{"value": [1]}', [1.0]),
    ],
)
def test_short_forms_give_a_frozen_float32_value(text, expected):
    layer = Value.from_json(text)
    assert_same_numbers(layer(), torch.tensor(expected))
    assert not layer.value.requires_grad


@pytest.mark.parametrize("name", ["float32", "FLOAT64", "Float16", "BFloat16", "Float", "double", "HALF"])
def test_precision_is_read_in_any_letter_case(name):
    layer = Value.from_json(json.dumps({"value": 0.1, "precision": name}))
    assert_same_numbers(layer(), torch.tensor(0.1, dtype=getattr(torch, name.lower())))


BAD_TEXTS = [
    ("", "not valid JSON.*(end of input|empty input)"),
    ('{"value": [1,\n 2', "not valid JSON.*line 2"),
    ('{"value": [1, 2,]}', "not valid JSON.*column 17"),
    ('{"value": 1} {"value": 2}', "not valid JSON"),
    ('{"value": 1}\0{"value": 2}', "NUL"),
    *((json.dumps({"value": [1, float(name)]}), f'not valid JSON.*write.*"{name}"') for name in ("nan", "inf", "-inf")),
    ("{\u201cvalue\u201d: 1}", "not valid JSON.*double quotes"),
    ('{"value": 1}'.encode("utf-16"), "UTF-8"),
    ('{"value": 1e999}', "overflow.*1e999"),
    ("[1, 2]", "must be an object.*list of length 2"),
    ("{}", '"value" is missing'),
    ('{"value": 1, "value": 2}', '"value" appears twice'),
    ('{"value": 1, "dtype": "half"}', '"dtype" is unknown.*precision'),
    ('{"format": 2, "values": [1]}', "format is 2.*upgrade"),
    ('{"format": 0, "value": 1}', "format must be 1, but got 0"),
    ('{"format": "1", "value": 1}', 'format must be 1, but got "1"'),
    ('{"value": 1, "precision": "int8"}', 'precision must be.*bfloat16.*"int8"'),
    ('{"value": 1, "precision": 32}', "precision must be.*32$"),
    ('{"value": 1, "frozen": "false"}', 'frozen must be true or false, but got "false"'),
    ('{"value": [[1, 2], [3]]}', r"ragged: value\[1\] must be a list of length 2, but got a list of length 1"),
    ('{"value": [[1], 2]}', r"ragged: value\[1\] must be a list of length 1, but got 2"),
    ('{"value": [1, [2]]}', r"ragged: value\[1\] must be a number"),
    ('{"value": [[1, null]]}', r"value\[0\]\[1\] must be a number.*null"),
    ('{"value": [true]}', r"value\[0\] must be a number.*true"),
    ('{"value": ["1,5"]}', r'value\[0\] must be a number.*"1,5"'),
    ('{"value": "' + "\u00e9" * 1000 + '"}', r"value must be a number.{,100}$"),
    ('{"value": [{"a": 1}]}', "nested object"),
    ('{"value": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested more than 64 deep"),
    ('{"value": [1, 2, 3], "shape": [2, 2]}', r"shape \[2, 2\] holds 4 numbers, but value has 3"),
    ('{"value": 1, "shape": [3]}', r"shape \[3\] holds 3 numbers, but value has 1"),
    ('{"value": [[1, 2]], "shape": [2, 1]}', r"shape is \[2, 1\], but.*\[1, 2\]"),
    ('{"value": [1], "shape": 1}', "shape must be a list"),
    ('{"value": [1], "shape": [-1]}', r"shape\[0\].*-1"),
    ('{"value": [1], "shape": [1, 1.5]}', r"shape\[1\].*1\.5"),
    ('{"value": [], "shape": [4294967296, 4294967296]}', "shape is too large"),
    (json.dumps({"value": 1, "shape": [1] * 65}), "at most 64"),
    ('{"value": [1, 65520], "precision": "half"}', "element 1 of value, 65520.0, is too large for precision float16"),
    ('{"value": -1e39}', "too large for precision float32"),
]


@pytest.mark.parametrize(("text", "message"), BAD_TEXTS, ids=[message for _, message in BAD_TEXTS])
def test_bad_text_is_refused_with_its_cause(text, message):
    with pytest.raises(ValueError, match=rf"^leanops\.nn\.Value\.from_json: .*{message}"):
        Value.from_json(text)


def test_every_truncation_is_refused():
    text = Value([1.5, math.inf]).to_json()
    for length in range(len(text)):
        with pytest.raises(ValueError, match="not valid JSON"):
            Value.from_json(text[:length])


@pytest.mark.parametrize("not_text", [{"value": 1}, Path("value.json"), None], ids=str)
def test_only_text_is_read(not_text):
    with pytest.raises(TypeError, match="text must be a string of JSON"):
        Value.from_json(not_text)


def test_value_on_meta_is_not_written():
    with pytest.raises(ValueError, match="to_json: value is on the meta device"):
        Value([1], device="meta").to_json()
