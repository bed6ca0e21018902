"""What a seed stands for: the source of a block, and how it is called."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from fuzzer import hazards, spellings
from fuzzer.attention import attention
from fuzzer.draft import Draft

_STAGES = {
    attention: 8,
    spellings.epilogue: 5,
    spellings.gated_mlp: 3,
    spellings.residual_norm: 2,
    spellings.projections: 2,
    spellings.lora: 2,
    spellings.norm: 2,
    hazards.written_buffer: 0.3,
}


class Call(NamedTuple):
    """One forward pass, and what the caller does after it."""

    batch: int
    length: int
    grad_mode: str = "enable_grad"
    edit: str | None = None
    """What is edited in place before backward: "input" for x, "others" for the other inputs, or "output"."""
    backward: str = "together"
    """One of "together", "separately", "grad" and "twice"."""
    partial_loss: bool = False
    bad_input: bool = False
    forward_ad: bool = False


@dataclass(frozen=True)
class Case:
    seed: int
    source: str = field(repr=False)
    calls: tuple[Call, ...]
    device: str = "cpu"
    dtype: str = "torch.float32"
    autocast: str | None = None
    training: bool = True
    drops: bool = False
    frozen_share: float = 0.0
    input_needs_grad: bool = True
    has_gpu_graphs: bool = False
    """Whether a CPU runs the graphs that a GPU with the flash kernels would get."""


def case_of(seed, device="cpu"):
    rng = random.Random(seed)
    is_gpu = device != "cpu"
    low = rng.choice(["torch.bfloat16", "torch.bfloat16", "torch.float16"])
    precisions = [("torch.float32", None), ("torch.float64", None), (low, None), ("torch.float32", low)]
    dtype, autocast = rng.choices(precisions, [2, 0.3, 4, 4] if is_gpu else [6, 0.5, 1.5, 2])[0]
    heads, head_width = rng.choice([1, 2, 2, 4]), rng.choice([8, 16, 16, 24, 32, 64] if is_gpu else [4, 8, 16, 16])
    d = Draft(rng, heads, head_width, dtype, autocast, rate=rng.choice([0.0, 0.0, 0.25]))
    _write_block(d)
    training = d.chance(0.85)
    return Case(
        seed,
        d.source(),
        _calls(d, is_gpu),
        device,
        dtype,
        autocast,
        training,
        drops=training and d.rate > 0,
        frozen_share=d.pick(0, 0, 0, 0, 0.3, 0.6, d.pick(0.3, 1)),
        input_needs_grad=d.chance(0.75),
        has_gpu_graphs=not is_gpu and low in (dtype, autocast) and d.chance(0.5),
    )


def _write_block(d):
    d.inputs["x"] = d.usually(
        d.random("batch", "length", d.width),
        f"{d.random('length', 'batch', d.width)}.transpose(0, 1)",
        f"{d.random('batch', 'length', 2 * d.width)}[..., {d.pick('::2', f'{d.width}:')}]",
        f"{d.random('batch', 'length', d.width)} * (torch.arange(length) > 0)[:, None]",
    )
    x, has_loss = "x", d.chance(0.12)
    for stage in d.rng.choices(list(_STAGES), list(_STAGES.values()), k=d.pick(1, 1, 2) - has_loss):
        x = hazards.in_other_mode(d, stage, x) if d.chance(0.07) else stage(d, x)
        d.states.append(x)
    if has_loss:
        x = spellings.cross_entropy(d, x)
    if d.chance(0.2):
        d.results.append(d.pick(*d.values, "x"))
    if d.chance(0.1):
        d.body.append(f"self.stored = {d.pick(*d.values)}")
    d.body.append(f"return {', '.join([x, *d.results])},")


def _calls(d, is_gpu):
    def sizes():
        if d.chance(0.2):  # Sizes that coincide, with each other or with a width.
            return d.pick((d.heads, d.heads), (3, 3), (2, d.head_width), (d.heads, 5), (2, d.width))
        length = d.pick(3, 5, 6, 7, *((33, 70, 130) if is_gpu else ()))
        return d.usually((d.pick(2, 3), length), (1, length), (2, 1), (1, 1), (0, length), (2, 0))

    def call(batch, length, grad_mode):
        edit = d.pick(None, None, None, None, None, "input", "others", "output")
        backward = d.pick("together", "together", "together", "grad", "separately", "twice")
        return Call(batch, length, grad_mode, edit, backward, partial_loss=d.chance(0.4))

    # The same sizes again cost no capture, and take the path of every later step.
    first = *sizes(), d.usually("enable_grad", "no_grad", "no_grad", "inference_mode")
    calls = [call(*first), call(*first)]
    if d.chance(0.1):
        calls += [call(*sizes(), first[2]) for _ in range(2)]
    elif d.chance(0.03):
        calls.append(call(*first[:2], d.pick("enable_grad", "no_grad")))
    if d.chance(0.5 if "cross_entropy" in d.body[-2] else 0.03):
        calls.insert(1, Call(*first, bad_input=True))
    if d.chance(0.05):
        calls.append(Call(*first[:2], forward_ad=True))
    return tuple(calls)
