"""Why a call of a block must run its stock code. These are asked only when no graph's guards hold."""

import torch
from torch import nn

from leanops._convert.capture.arguments import tensors_in
from leanops._convert.capture.callees import handling_of
from leanops._torch import capture, fusion
from leanops._torch.dynamo import is_compiled
from leanops._torch.modules import ORDINARY_TENSORS


def for_this_call(block: nn.Module, inputs: object) -> str | None:
    """Returns a fallback reason that lies with the caller, who expects the stock code, and needs no warning."""
    tensors = list(tensors_in(inputs))
    if not tensors or not all(each.is_cpu or each.is_cuda for each in tensors):
        return "its inputs are not tensors on the CPU or a GPU"
    if capture.is_tracing_dispatch() or capture.has_foreign_function_mode():
        return "a tracer or a function mode is looking on"
    if fusion.is_transformed() or capture.has_forward_derivatives():
        return "it runs under torch.func or forward-mode AD"
    if capture.has_other_stance():
        return "torch.compiler.set_stance forbids a capture"
    if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return "its first call is inside a CUDA graph"
    if torch.is_grad_enabled() and any(each.is_inference() for each in tensors):
        return "an input was made under inference_mode, which backward cannot save"
    if any(map(nn.parameter.is_lazy, block.parameters())):
        return "a lazy module in it awaits its first call"
    return None


def for_the_whole(block: nn.Module, inputs: object) -> str | None:
    """Returns a fallback reason that may spare some parts. An unknown hook may change what the block reads next."""
    handlings = {module: handling_of(module) for module in block.modules() if module is not block}
    for name, module in block.named_modules():
        if module is not block and handlings[module] is None:
            return f"its {name} has hooks, or a forward of its own"
    for name, module in block.named_modules():
        if module is not block and (is_compiled(module) or isinstance(module, torch.jit.ScriptModule)):
            return f"its {name} is compiled"
    untraced = {id(x) for module, each in handlings.items() if each and each.opaque for x in module.parameters()}
    for name, tensor in (*block.named_parameters(), *(("input", each) for each in tensors_in(inputs))):
        is_ordinary = type(tensor) in ORDINARY_TENSORS and not tensor.is_nested and tensor.layout == torch.strided
        if not is_ordinary and id(tensor) not in untraced:
            kind = "sparse or nested tensor" if type(tensor) in ORDINARY_TENSORS else type(tensor).__name__
            return f"its {name} is a {kind}"
    return None
