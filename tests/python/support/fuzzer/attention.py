"""Spellings of attention, with its projections, QK-norm, RoPE, GQA and masks, and their near misses."""

from fuzzer import hazards
from fuzzer.spellings import dropout, linear, norm


def attention(d, x):
    kv_heads = d.pick(d.heads, d.heads, 1, max(d.heads // 2, 1))
    q, k, v = _heads(d, x, kv_heads)
    has_norms = d.chance(0.3)
    transposes_first = d.chance(0.6)
    if has_norms and d.chance(0.5):
        q, k = _qk_norm(d, q, k)
        has_norms = False
    if transposes_first:
        q, k = (d.let(f"{each}.transpose(1, 2)") for each in (q, k))
    if has_norms:
        q, k = _qk_norm(d, q, k)
    if d.chance(0.5):
        q, k = _rope(d, q, k, heads_dim=1 if transposes_first else 2)
    if not transposes_first:
        q, k = (d.let(f"{each}.permute(0, 2, 1, 3)") for each in (q, k))
    v = d.let(f"{v}.transpose(1, 2)")
    if d.chance(0.12):
        d.results += d.pick([k], [k, v], [q, k])
    output = d.pick(_sdpa, _hand_written)(d, q, k, v, d.heads // kv_heads)
    output = hazards.sometimes(d, output)
    shape = f"(batch, length, {d.width})"
    merged = d.let(f"{output}.transpose(1, 2){d.pick(f'.reshape{shape}', f'.contiguous().view{shape}', '.flatten(2)')}")
    return linear(d, merged) if d.chance(0.4) else merged


def _heads(d, x, kv_heads):
    """Returns query, key and value, as [batch, length, heads, head width]."""
    counts = d.heads, kv_heads, kv_heads
    widths = [count * d.head_width for count in counts]
    if d.chance(0.5):
        memory = d.usually(x, *d.states)
        parts = [linear(d, source, outer=width) for source, width in zip((x, memory, memory), widths, strict=True)]
    else:
        fused = linear(d, x, outer=sum(widths))
        if kv_heads == d.heads and d.chance(0.5):
            by_role = f"{fused}.unflatten(-1, (3, {d.heads}, {d.head_width})).unbind(2)"
            by_head = f"{fused}.unflatten(-1, ({d.heads}, {3 * d.head_width})).chunk(3, -1)"
            return d.unpack(d.pick(by_role, by_head), *"qkv")
        parts = d.unpack(f"{fused}.split({widths}, -1)", *"qkv")
    heads = [
        d.let(f"{part}.view(batch, length, {count}, {d.head_width})") for part, count in zip(parts, counts, strict=True)
    ]
    return d.usually(heads, [heads[0], heads[2], heads[1]], [heads[0], heads[1], heads[1]])


def _qk_norm(d, q, k):
    if d.chance(0.4):
        return [norm(d, each, d.head_width, d.usually("rms", "layer")) for each in (q, k)]
    layers = [d.member(f"nn.RMSNorm({d.head_width}, {d.usually(1e-6, 0.1)})", "norm") for _ in range(2)]
    return d.let(f"{layers[0]}({q})"), d.let(f"{d.usually(layers[1], layers[0])}({k})")


def _rope(d, q, k, heads_dim):
    style = d.pick("halves", "halves", "halves", "interleaved", "pairs", "complex")
    width = d.head_width if d.chance(0.8) else d.head_width // 2
    half = width // 2
    rows = d.pick(("length",), (1, 1, "length"), ("batch", 1, "length"))
    if heads_dim == 2:
        rows = d.pick(("length", 1), (1, "length", 1), ("batch", "length", 1))
    table = d.random(*rows, half if style in ("pairs", "complex") else width)
    cos, sin = d.input(table, "cos"), d.input(table, "sin")
    if style == "complex":
        angles = f"torch.view_as_complex(torch.stack([{cos}, {sin}], -1).float())"
        d.body.append(f"{(cos := d.name('angles'))} = {angles}")

    def rotated(whole):
        x = whole if width == d.head_width else d.let(f"{whole}[..., :{width}]")
        minus = "" if d.chance(0.05) else "-"
        if style == "complex":
            pairs = f"torch.view_as_complex({x}.float().reshape(*{x}.shape[:-1], {half}, 2))"
            formula = f"torch.view_as_real({pairs} * {cos}).flatten(3).type_as({x})"
        elif style == "interleaved":
            formula = f"{x} * {cos} + torch.stack([{minus}{x}[..., 1::2], {x}[..., ::2]], -1).flatten(-2) * {sin}"
        else:
            a, b = d.unpack(d.pick(f"{x}.chunk(2, -1)", f"{x}[..., :{half}], {x}[..., {half}:]"), "half", "half")
            formula = f"{x} * {cos} + torch.cat(({minus}{b}, {a}), dim=-1) * {sin}"
            if style == "pairs":
                formula = f"torch.cat([{a} * {cos} {minus or '+'} {b} * {sin}, {b} * {cos} + {a} * {sin}], -1)"
        return d.let(formula if x == whole else f"torch.cat([{formula}, {whole}[..., {width}:]], -1)")

    return hazards.sometimes(d, rotated(q)), hazards.sometimes(d, rotated(k))


def _repeated(d, x, groups):
    if groups == 1:
        return x
    expanded = f"{x}[:, :, None].expand(-1, -1, {groups}, -1, -1).reshape(batch, {d.heads}, length, {d.head_width})"
    return d.let(d.usually(d.pick(expanded, f"{x}.repeat_interleave({groups}, 1)"), f"{x}.repeat(1, {groups}, 1, 1)"))


def _hidden_keys(d):
    """Returns the expression of a mask that is true where a key is hidden. Some leave a query with no key."""
    later = "torch.ones(length, length, dtype=torch.bool).triu(1)"
    left_padding = "(torch.arange(length) < torch.arange(batch)[:, None, None, None])"
    right_padding = "(torch.arange(length) > torch.arange(batch)[:, None, None, None])"
    scattered = f"(torch.rand(batch, {d.pick(1, d.heads)}, length, length) < 0.4)"
    return d.pick(later, later, right_padding, left_padding, f"({later} | {left_padding})", scattered)


def _fill(d, dtype, lowest):
    return d.pick("-math.inf", lowest, "-1e4", "-1e4" if dtype == "torch.float16" else "-1e9", d.pick("-1e4", "-5.0"))


def _bias(d, dtype):
    if d.chance(0.3):
        return d.input(d.random(*d.pick((d.heads,), ("batch", 1), (1, d.heads), ()), "length", "length"), "bias")
    fill = _fill(d, dtype, f"torch.finfo({dtype}).min")
    return d.input(f"torch.where({_hidden_keys(d)}, torch.tensor({fill}, dtype={dtype}), 0)", "mask")


def _sdpa(d, q, k, v, groups):
    options, kind = "", d.pick("none", "causal", "bool", "additive")
    if kind == "causal":
        options += ", is_causal=True"
    elif kind == "bool":
        options += f", attn_mask={d.input(f'~{_hidden_keys(d)}', 'mask')}"
    elif kind == "additive":
        options += f", {_bias(d, d.dtype)}"
    options += d.pick("", "", ", scale=0.3")
    if d.chance(0.7):
        options += f", dropout_p={d.rate} if self.training else 0.0"
    if groups > 1 and d.chance(0.5):
        options += ", enable_gqa=True"
    else:
        k, v = _repeated(d, k, groups), _repeated(d, v, groups)
    return d.let(f"F.scaled_dot_product_attention({q}, {k}, {v}{options})")


def _hand_written(d, q, k, v, groups):
    if groups != d.heads or d.chance(0.7):  # A single head of keys also broadcasts.
        k, v = _repeated(d, k, groups), _repeated(d, v, groups)
    padding = d.input("torch.arange(length) > 1", "mask") if d.chance(0.05) else None
    if padding:  # Keys that were never written.
        k = d.let(f"{k}.masked_fill({padding}[:, None], math.nan)")
    keys, scale = d.pick(f"{k}.transpose(-1, -2)", f"{k}.mT", f"{k}.transpose(2, 3)"), d.head_width**-0.5
    usual = d.pick(
        f"{q} @ {keys} / math.sqrt({q}.size(-1))",
        f"torch.matmul({q}, {keys}) * {scale}",
        f"({q} * {scale}) @ {keys}",
        f"{q}.float() @ {keys}.float() * {scale}",
    )
    misses = f"torch.einsum('bhqd,bhkd->bhqk', {q}, {k}) * {scale}", f"torch.tanh({q} @ {keys} / 9) * 3"
    scores = d.let(d.usually(usual, *misses), "scores")
    if padding:
        scores = d.let(f"{scores}.masked_fill({padding}, -math.inf)")
    for step in d.pick("", "b", "b", "f", "f", "bf", "fb", "bb", "bs", "ff"):
        if step == "b":
            bias = _bias(d, d.usually(d.dtype, "torch.float32"))
            scores = d.let(d.usually(d.pick(f"{scores} + {bias}", f"{bias} + {scores}"), f"{scores}.add_({bias})"))
        elif step == "s":
            scores = d.let(f"{scores} * 0.5")
        else:
            mask = d.input(_hidden_keys(d), "mask") if d.chance(0.7) else f"~{d.input(f'~{_hidden_keys(d)}', 'mask')}"
            fill = _fill(d, d.autocast or d.dtype, f"torch.finfo({scores}.dtype).min")
            misses = f"{scores}.masked_fill_({mask}, {fill})", f"torch.where({mask}, {fill}, {scores})"
            scores = d.let(d.usually(f"{scores}.masked_fill({mask}, {fill})", *misses))
    usual = d.pick(f"{scores}.softmax(-1)", f"F.softmax({scores}, dim=-1, dtype=torch.float32)")
    weights = d.let(d.usually(usual, f"{scores}.softmax(-2)", f"{scores}.softmax(-1).nan_to_num()"), "weights")
    weights = dropout(d, d.let(f"{weights}.to({v}.dtype)"))
    return d.let(d.pick(f"{weights} @ {v}", f"torch.matmul({weights}, {v})"))
