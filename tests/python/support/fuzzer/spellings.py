"""Spellings of the patterns other than attention, and their near misses. Each takes a value and returns another."""

from fuzzer import hazards


def linear(d, x, inner=None, outer=None, bias=None):
    inner, outer = inner or d.width, outer or d.width
    bias = d.chance(0.6) if bias is None else bias
    if d.chance(0.65):
        layer = d.member(f"nn.Linear({inner}, {outer}, bias={bias})", "linear")
        twin = d.linears.setdefault((inner, outer), layer)
        if twin != layer and d.chance(0.15):
            d.members.append(d.pick(f"{layer}.weight = {twin}.weight", f"{layer} = {twin}"))
        return hazards.sometimes(d, d.let(f"{layer}({x})"))
    is_transposed = d.chance(0.5)
    weight = d.parameter(inner, outer) if is_transposed else d.parameter(outer, inner)
    right, left = (weight, f"{weight}.T") if is_transposed else (f"{weight}.t()", weight)
    gemm = d.pick(f"{x} @ {right}", f"torch.matmul({x}, {right})", f"F.linear({x}, {left})")
    if not bias:
        return hazards.sometimes(d, d.let(gemm))
    b = d.parameter(*d.usually((outer,), (1,), (1, 1, outer), ()))
    rows, shape = f"{x}.reshape(-1, {inner})", f"batch, length, {outer}"
    scales = d.usually("", ", alpha=0.5", ", beta=2")
    spelling = d.pick(
        f"{gemm} + {b}",
        f"{b} + {gemm}",
        f"({gemm}).float() + {b}.float()" if d.autocast else f"torch.add({gemm}, {b}, alpha={d.usually(1, 2)})",
        f"F.linear({x}, {left}, {b}.flatten().expand({outer}))",
        f"torch.addmm({b}.flatten(), {rows}, {right}{scales}).view({shape})",
    )
    return hazards.sometimes(d, d.let(spelling))


def activation(d, x):
    cubic, half = d.usually(0.044715, 0.05), d.usually(0.5, 0.51)
    spelling = d.pick(
        d.pick(f"F.relu({x})", f"{x}.relu()", f"torch.relu({x})", f"F.relu({x}, inplace=True)"),
        d.pick(f"F.gelu({x})", f"F.gelu({x}, approximate='tanh')"),
        d.pick(f"F.silu({x})", f"F.silu({x})", f"F.silu({x}, inplace=True)", f"F.silu({x}.float()).type_as({x})"),
        d.pick("nn.ReLU()", "nn.GELU()", "nn.GELU('tanh')", "nn.SiLU()"),
        d.pick(
            f"{half} * {x} * (1 + torch.tanh(math.sqrt(2 / math.pi) * ({x} + {cubic} * torch.pow({x}, 3))))",
            f"{x} * {half} * (1 + torch.tanh(0.7978845608028654 * {x} * (1 + {cubic} * {x} * {x})))",
            f"{x} * {half} * (1 + torch.erf({x} / math.sqrt(2)))",
        ),
        d.usually(
            d.pick(f"{x} * torch.sigmoid({x})", f"{x}.sigmoid().mul({x})"),
            f"{x} * torch.sigmoid(1.702 * {x})",
            f"{x} * torch.sigmoid({x}).detach()",
            f"{x} * torch.sigmoid({x}.clamp(-8, 8))",
            f"F.relu({x}).square()",
            f"F.leaky_relu({x})",
        ),
    )
    if spelling.startswith("nn."):
        spelling = f"{d.member(spelling, 'activation')}({x})"
    return hazards.sometimes(d, d.let(spelling))


def dropout(d, x):
    if d.chance(0.3 if d.rate else 0.7):
        return x
    if d.chance(0.5):
        return d.let(f"{d.member(f'nn.Dropout({d.rate})', 'dropout')}({x})")
    return d.let(f"F.dropout({x}, {d.rate}, self.training{d.usually('', ', inplace=True')})")


def residual(d, x):
    skip = d.pick(*d.states)
    if d.chance(0.15):
        shape = d.pick(("batch", "length"), ("batch", "length"), ("length",), ("batch", 1))
        skip = d.input(d.random(*shape, d.width), "skip")
    usual = d.pick(f"{x} + {skip}", f"{skip} + {x}", f"torch.add({skip}, {x})")
    misses = f"{skip} - {x}", f"torch.add({skip}, {x}, alpha=0.5)", f"{x}.add_({skip})", f"{x} + {x}"
    return hazards.sometimes(d, d.let(d.usually(usual, *misses, f"{skip}.float() + {x}", f"{skip} + 0.5 * {x}")))


def norm(d, x, width=None, kind=None):
    width, kind, eps = width or d.width, kind or d.pick("layer", "rms"), d.pick(1e-5, 1e-6, 1e-2, 1e-12)
    if d.chance(0.45):
        options = d.usually("", ", elementwise_affine=False", ", bias=False" if kind == "layer" else "")
        layer = f"nn.LayerNorm({width}, {eps}" if kind == "layer" else f"nn.RMSNorm({width}, {d.pick(eps, None)}"
        return hazards.sometimes(d, d.let(f"{d.member(f'{layer}{options})', 'norm')}({x})"))
    weight = d.parameter(width)
    if d.chance(0.2):
        return d.let(f"F.{kind}_norm({x}, ({width},), {d.pick(weight, f'1 + {weight}', None)}, eps={eps})")
    # In float16 the squares and a small eps underflow, so models upcast first.
    is_upcast = "torch.float16" in (d.dtype, d.autocast) or d.chance(0.5)
    wide = d.let(f"{x}{d.pick('.float()', '.to(torch.float32)')}") if is_upcast else x
    dim = d.usually(-1, 1)
    rows = d.let(f"{wide} - {wide}.mean({dim}, keepdim=True)") if kind == "layer" else wide
    variance = d.pick(
        f"{rows}.pow(2).mean({dim}, keepdim=True)",
        f"({rows} * {rows}).mean({dim}, True)",
        f"{rows}.square().sum({dim}, keepdim=True) / {d.usually(width, width + 1)}",
        f"{wide}.var(-1, keepdim=True, unbiased={d.usually(False, True)})"
        if kind == "layer"
        else f"torch.mean({rows} ** 2, dim=-1).unsqueeze(-1)",
    )
    variance = d.let(variance)
    usual = d.pick(
        f"{rows} * torch.rsqrt({variance} + {eps})",
        f"{rows} / torch.sqrt({eps} + {variance})",
        f"{rows} * {variance}.add(other={eps}).rsqrt()",
        f"{rows} * ({variance} + {eps}) ** -0.5",
    )
    misses = f"{rows} / ({variance}.sqrt() + {eps})", f"{rows} * ({variance}.detach() + {eps}).rsqrt()"
    unit = d.let(d.usually(usual, *misses, f"{rows} * {variance}.clamp(min={eps}).rsqrt()"))
    scaled = d.pick(
        f"{weight} * {unit}.to({x}.dtype)",
        f"({unit} * {weight}).type_as({x})",
        f"({unit} * (1.0 + {weight}.float())).type_as({x})",
    )
    return hazards.sometimes(d, d.let(f"{scaled} + {d.parameter(width)}" if kind == "layer" else scaled))


def epilogue(d, x):
    x = linear(d, x)
    for step in (activation, dropout, residual, norm):
        if step is dropout or d.chance(0.5):
            x = step(d, x)
    return x


def residual_norm(d, x):
    d.states.append(total := residual(d, dropout(d, linear(d, x))))
    return norm(d, total)


def projections(d, x):
    """Several GEMMs of one input, which the block combines or returns."""
    first, second = linear(d, x), linear(d, x)
    if d.chance(0.5):
        d.results += [second, linear(d, x, outer=d.pick(1, 3, d.width))][: d.pick(1, 2)]
        return first
    return d.let(d.pick(f"{first} * {second}", f"{first} + {second}.tanh()", f"{first} * {second}.sigmoid()"))


def gated_mlp(d, x):
    inner = d.pick(d.width, 8, 5, 1)
    if d.chance(0.5):
        gate, up = (linear(d, x, outer=inner) for _ in range(2))
    else:
        both = linear(d, x, outer=2 * inner)
        halves = d.pick(
            f"{both}.chunk(2, -1)",
            f"{both}.split({inner}, dim=-1)",
            f"{both}[..., :{inner}], {both}[..., {inner}:]",
            f"{both}.unflatten(-1, (2, {inner})).unbind(-2)",
            f"{both}[..., ::2], {both}[..., 1::2]",
        )
        if d.chance(0.1):
            start = d.input(f"(2, {inner + 2})[call % 2]", "start")
            halves = f"{both}.narrow(-1, {start} - 2, {inner}), {both}.narrow(-1, {inner + 2} - {start}, {inner})"
        gate, up = d.unpack(halves, "half", "half")[:: d.pick(1, -1)]
    active = activation(d, gate)
    usual = d.pick(f"{active} * {up}", f"{up} * {active}", f"torch.mul({active}, {up})")
    gated = d.let(d.usually(usual, f"{active} * {gate}", f"{active} * {up}[..., :1]", f"{active} * ({up} + 1)"))
    return linear(d, dropout(d, gated), inner=inner)


def lora(d, x):
    rank, scale = d.pick(1, 2, 4, d.width + 1), d.pick(2.0, 0.5, 1, 0)
    base = linear(d, d.usually(x, *d.states))
    low = linear(d, dropout(d, x), outer=rank, bias=d.usually(False, True))
    update = linear(d, d.usually(low, f"{low}.tanh()"), inner=rank, bias=d.usually(False, True))
    usual = d.pick(f"{base} + {update} * {scale}", f"{scale} * {update} + {base}", f"{base} + {update}")
    return d.let(d.usually(usual, f"{base} - {update}", f"{base} + {update} / 2", f"({base} + {update}) * {scale}"))


def cross_entropy(d, x):
    classes, ignored = d.pick(1, 7, 16, 67, d.width), d.usually(-100, 0)
    logits = linear(d, x, outer=classes)
    share = d.usually(0.2, 0, 1)
    labels = f"torch.randint({classes}, (batch, length)).masked_fill(torch.rand(batch, length) < {share}, {ignored})"
    labels = d.input(labels, "labels")
    if d.chance(0.4):
        d.results.append(logits)
    if d.chance(0.2):
        logits = d.let(d.pick(f"torch.tanh({logits} / 3) * 3", f"{logits} / 0.7"))
    logits += d.pick("", ".float()")
    operands = d.pick(
        f"{logits}.view(-1, {classes}), {labels}.view(-1)",
        f"{logits}.flatten(0, 1), {labels}.flatten()",
        f"{logits}[:, :-1].reshape(-1, {classes}), {labels}[:, 1:].reshape(-1)",
        f"{logits}.transpose(1, 2), {labels}",
    )
    options = f"ignore_index={ignored}, reduction={d.pick('mean', 'mean', 'sum', 'none')!r}"
    options += d.pick("", "", ", label_smoothing=0.1")
    if d.chance(0.1):
        options += f", weight={d.buffer(f'torch.rand({classes})')}"
    return d.let(f"F.cross_entropy({operands}, {options})", "loss")
