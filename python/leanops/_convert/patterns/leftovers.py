"""What a fused graph still leaves to torch, of the kinds that leanops has ops for, and why."""

from torch.fx import Graph

from leanops._convert.patterns.ir.nodes import name_of
from leanops._convert.patterns.ir.opaque import OpaqueCall

_OTHER_ACTIVATIONS = "tanh sigmoid erf mish elu selu celu leaky_relu prelu relu6 hardswish hardsigmoid softplus glu"
_MATMULS = "matmul baddbmm einsum tensordot bilinear"
_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
_REASONS = {
    **dict.fromkeys(["linear", "addmm"], "linear layer, because `linear` does not take such operands"),
    **dict.fromkeys(["layer_norm", "rms_norm"], "norm, because it is not over the last dimension alone"),
    **dict.fromkeys(["group_norm", "batch_norm", "instance_norm"], "norm, because leanops has no kernel for its kind"),
    "rsqrt": "norm, because it is neither LayerNorm nor RMSNorm, or a part of it is used again",
    **dict.fromkeys(
        _OTHER_ACTIVATIONS.split(), "activation, because it is not ReLU, GELU or SiLU, or a part of it is used again"
    ),
    **dict.fromkeys(["gelu", "silu"], "activation, because it works in place, or on a single number"),
    **dict.fromkeys(["relu", "relu_"], "activation, because with nothing to join, torch's ReLU saves less"),
    "softmax": "softmax, because it is no attention that leanops computes here, or its weights are used again",
    "scaled_dot_product_attention": "attention, because without dropout torch's kernel is the faster one here",
    "cross_entropy": "loss, because it has class weights or probabilities, or logits that are no matrix",
    "log_softmax": "softmax, because leanops has no op for its logarithm alone",
    **dict.fromkeys(_MATMULS.split(), "matmul, because it is neither a linear layer nor attention"),
    **dict.fromkeys(_CONVOLUTIONS.split(), "convolution, because leanops has no op for it"),
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], "recurrent layer, because leanops has no op for it"),
    "grouped_mm": "grouped matmul, because leanops has no op for it",
    "_native_multi_head_attention": "attention, because torch has a path of its own for inference",
}


def leftovers(graph: Graph) -> list[str]:
    """Gives a line for each such call in the graph."""
    # A grouped matmul has several names, among them that of transformers' own op.
    names = ("grouped_mm" if "grouped_mm" in str(node.target) else name_of(node) for node in graph.nodes)
    opaque = (call.name for call in filter(None, map(OpaqueCall.at, graph.nodes)) if not call.keeps_arguments)
    lines = [f"{name}, because it is another library's or your own, and runs as one opaque call" for name in opaque]
    return lines + [_REASONS[name] for name in names if name in _REASONS]
