"""Training steps of the tiny language models in `architectures`."""

import torch

import leanops
from architectures import inputs_for


def results(model, inputs, use=lambda output: output.loss):
    model.zero_grad()
    torch.manual_seed(2)
    output = model(**inputs)
    if use(output).requires_grad:
        use(output).backward()
    gradients = {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}
    return {"loss": output.loss.detach(), "logits": output.logits.detach(), **gradients}


def labelled(model, device="cpu"):
    inputs = inputs_for(model, device)
    tokens = inputs.get("decoder_input_ids", inputs["input_ids"])
    return inputs | {"labels": tokens.masked_fill(tokens % 5 == 0, -100)}


def fused_in(model, inputs):
    return {line.what.replace("_", " ") for line in leanops.explain(model, **inputs).fused}
