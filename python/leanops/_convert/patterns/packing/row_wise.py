"""The calls that keep tokens apart, by their `name_of`."""

from leanops._convert.patterns.ir import known_calls

POINTWISE = known_calls.POINTWISE | frozenset(
    """
    bfloat16 bool celu clone contiguous detach double elu float full_like gelu half hardsigmoid hardswish hardtanh int
    leaky_relu log_sigmoid long mish ones_like relu relu6 selu sigmoid silu softplus softsign tanh threshold type
    zeros_like
    """.split()  # noqa: SIM905
)
"""Each element of the result comes from the operands' elements at its place, once they are broadcast."""

TAKE_A_DTYPE = frozenset({"to", "type_as"})
"""These are pointwise in their first operand, and read only the dtype of a second."""

RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"})

ALONG_A_DIM = {
    **dict.fromkeys(["softmax", "log_softmax", "cumsum", "narrow", "select", "unbind", "cat", "stack", "glu"], 1),
    **dict.fromkeys(["sum", "mean", "var", "std", "amax", "amin", "logsumexp"], 1),
    **dict.fromkeys(["chunk", "split", "split_with_sizes", "unsafe_split_with_sizes", "tensor_split"], 2),
    **dict.fromkeys(["norm", "normalize", "repeat_interleave"], 2),
}
"""Where each takes the `dim` that it works along. They keep the others apart."""

ON_THE_LAST_DIM = frozenset({"linear", "layer_norm", "rms_norm"})
"""These keep tokens apart unless another operand has some. The norms may take several last dimensions."""

SIZES = frozenset({"size", "numel", "dim", "getattr"})
