"""Ragged batches, and what a model gives at their real positions."""

import copy

import torch

import leanops
from architectures import VOCABULARY, assert_close


def real_positions(lengths, side="right", length=None):
    """Bool [batch, length]."""
    mask = torch.arange(length or max(lengths)) < torch.tensor(lengths)[:, None]
    return mask if side == "right" else mask.flip(1)


def text_batch(model, lengths=(9, 4, 6), side="right", device="cpu"):
    """A model's arguments, and the real positions of its output. A decoder's rows are ragged in another way."""
    mask = real_positions(lengths, side).to(device)
    tokens = torch.randint(4, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1)).to(device)
    inputs = {"input_ids": tokens, "attention_mask": mask.long()}
    if not model.config.is_encoder_decoder:
        return inputs, mask
    targets = real_positions([each // 2 + 1 for each in reversed(lengths)]).to(device)
    decoder = {"decoder_input_ids": tokens[:, : targets.size(1)].contiguous(), "decoder_attention_mask": targets.long()}
    return inputs | decoder, targets


def real_results(model, inputs, real, call=None):
    """The output at real positions and, in training, each gradient of a loss on those. The seed is fixed."""
    model.zero_grad()
    torch.manual_seed(2)
    with torch.set_grad_enabled(model.training):
        output = (call or model)(**inputs)
        output = output if isinstance(output, torch.Tensor) else output[0]
    assert output.isfinite().all()
    if model.training:
        upstream = torch.randn(output[real].shape, generator=torch.Generator().manual_seed(3))
        output[real].backward(upstream.to(output))
    gradients = {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}
    return {"output": output.detach()[real], **gradients}


def converted_pair(model, **flags):
    """Copies without the flag and with it."""
    return [leanops.convert(copy.deepcopy(model), skip_padding=skips, **flags) for skips in (False, True)]


def skipping_layers(model, inputs):
    """How many calls of a layer skip padding."""
    return sum(line.calls for line in leanops.explain(model, **inputs).padding if line.what.endswith("is skipped"))


def assert_same_with_the_flag(model, inputs, real, layers=2, tolerance=2e-5, **flags):
    padded, skipping = converted_pair(model, **flags)
    assert_close(real_results(skipping, inputs, real), real_results(padded, inputs, real), tolerance)
    assert skipping_layers(skipping, inputs) == layers, leanops.explain(skipping, **inputs)
    return padded, skipping
