"""The calls whose effects are known, by their `name_of`. Any other may write, draw, or look at a tensor's strides."""

_ARITHMETIC = """
    abs absolute acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh ceil clamp clamp_max clamp_min clip
    complex conj copysign cos cosh div erf erfc erfinv exp exp2 expm1 float_power floor floor_divide floordiv fmax fmin
    fmod frac hypot ldexp lerp lgamma log log10 log1p log2 logaddexp logit maximum minimum mod mul nan_to_num neg polar
    pos positive pow radd rdiv reciprocal remainder rmul round rpow rsqrt rsub rtruediv sgn sign sin sinc sinh sqrt
    square sub tan trunc xlogy
"""
_LOGIC = """
    all and any bitwise_and bitwise_not bitwise_or bitwise_xor eq ge greater greater_equal gt invert isclose isfinite
    isin isinf isnan isneginf isposinf le less less_equal logical_and logical_not logical_or logical_xor lshift lt
    masked_fill ne not not_equal or rshift where xor
"""
_REDUCTIONS = """
    amax amin aminmax argmax argmin argsort bincount bucketize count_nonzero cummax cummin cumprod cumsum diff histc
    kthvalue logcumsumexp logsumexp max mean median min nanmean nansum nonzero norm prod searchsorted sort std std_mean
    sum topk trace unique var var_mean vector_norm
"""
_REARRANGEMENTS = """
    adjoint atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to cat chunk clone contiguous detach diag
    diag_embed diagonal expand expand_as flatten flip fold gather getitem hstack imag index_add index_copy index_fill
    index_put index_select masked_scatter masked_select meshgrid moveaxis movedim narrow one_hot pad permute
    pixel_shuffle pixel_unshuffle ravel real repeat repeat_interleave reshape reshape_as roll scatter scatter_add
    scatter_reduce select split split_with_sizes squeeze stack swapdims t take take_along_dim tensor_split tile
    transpose tril triu unbind unflatten unfold unsafe_split_with_sizes unsqueeze view view_as view_as_complex
    view_as_real vstack
"""
_CONVERSIONS = "bfloat16 bool byte cpu cuda dim double float half int item long numel size to type type_as"
_FACTORIES = """
    arange as_tensor empty empty_like eye full full_like linspace new_empty new_full new_ones new_tensor new_zeros ones
    ones_like scalar_tensor tensor zeros zeros_like
"""
_LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d addmm avg_pool1d avg_pool2d baddbmm bilinear binary_cross_entropy
    binary_cross_entropy_with_logits cdist celu conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    cosine_similarity cross_entropy dot einsum elu embedding gelu glu group_norm hardsigmoid hardswish hardtanh
    interpolate kl_div l1_loss layer_norm leaky_relu linear log_sigmoid log_softmax matmul max_pool1d max_pool2d mish
    mse_loss mv nll_loss normalize outer prelu relu relu6 rms_norm scaled_dot_product_attention selu sigmoid silu
    smooth_l1_loss softmax softmin softplus softsign tanh tensordot threshold _weight_norm
"""

PURE = frozenset(
    f"{_ARITHMETIC} {_LOGIC} {_REDUCTIONS} {_REARRANGEMENTS} {_CONVERSIONS} {_FACTORIES} {_LAYERS}".split()
)
"""These give values that depend on their operands' values alone, unless an argument such as `out` says otherwise."""

POINTWISE = frozenset(f"{_ARITHMETIC} {_LOGIC}".split()) - {"all", "any", "isin"}
"""Of those, the arithmetic and logic that works element by element."""

PURE_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "real", "imag", "values", "indices"})

RANDOM = frozenset({"rand", "randn", "randint", "randperm"})
"""These draw, and read no tensor. `rand_like` and torch's dropouts draw in the order of a tensor's memory."""

CHECKS = frozenset({"_check", "_assert", "_assert_async", "_assert_scalar", "_check_is_size"})
"""These give no value, but may raise."""

INPLACE_POSITION = {
    **dict.fromkeys(["relu", "relu6", "silu", "mish", "selu", "hardswish", "hardsigmoid"], 1),
    **dict.fromkeys(["elu", "celu", "leaky_relu"], 2),
    **dict.fromkeys(["hardtanh", "threshold"], 3),
}
"""Where the pure functions that take `inplace` have it."""
