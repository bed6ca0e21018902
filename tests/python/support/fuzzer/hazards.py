"""Code between and around the patterns that a fusion could get wrong: edits, views, casts and grad modes."""


def sometimes(d, x):
    """Returns x or a value of its shape, now and then with a hazard in between."""
    if not d.chance(0.07):
        return x
    return d.pick(_edit, _edit, _cast, _restride, _share, _share)(d, x)


def _edit(d, x):
    target = d.pick(x, x, d.pick(*d.values), d.pick(*d.states))
    edit = d.pick(
        f"{target}.mul_(0.5)",
        f"{target} += 0.25",
        f"{target}[..., 0] = 0.5",
        f"{target}[:, :1].neg_()",
        f"with torch.no_grad():\n    {target}.mul_(0.5)",
        f"{target}.detach().mul_(0.5)",
    )
    d.body.append(edit)
    return x


def _cast(d, x):
    up_and_down, down_and_up = f"{x}.float().to({x}.dtype)", f"{x}.bfloat16().to({x}.dtype)"
    cast = d.let(d.pick(up_and_down, down_and_up, f"{x}.double().type_as({x})"))
    if d.chance(0.3):
        d.results.append(cast)
    return cast


def _restride(d, x):
    transposed = f"{x}.transpose(0, 1).contiguous().transpose(0, 1)"
    strided = f"{x}.as_strided({x}.shape, {x}.stride())"
    flat = f"{x}.contiguous().view(-1).view({x}.shape)"
    return d.let(d.pick(transposed, strided, flat, f"{x}.clone()", f"{x}.contiguous()", f"{x}.detach()", f"{x}[:]"))


def _share(d, x):
    d.results += d.pick([x], [x, f"{x}[:, :1]"], [f"{x}.transpose(0, 1)"], [f"{x}.detach()"], [f"{x}.sum()"], [x, x])
    return x


def in_other_mode(d, stage, x):
    """Writes the stage inside a region with another grad mode, or without autocast."""
    start = len(d.body)
    mode = d.pick("no_grad()", "no_grad()", "enable_grad()", "autocast(x.device.type, enabled=False)")
    result = stage(d, d.let(f"{x}.to({d.dtype})") if "autocast" in mode else x)
    lines = "\n".join(d.body[start:]).splitlines()
    d.body[start:] = [f"with torch.{mode}:", *(f"    {line}" for line in lines)]
    return d.let(f"{result} + {x}") if d.chance(0.7) else result


def written_buffer(d, x):
    """Reads a buffer as a bias, and writes it before the GEMM's result is used."""
    bias = d.buffer(f"torch.randn({d.width})")
    early = d.let(f"F.linear({x}, {d.parameter(d.width, d.width)}, {bias})")
    rows, variance = f"{x}.detach().flatten(0, 1).to({bias}.dtype)", f"torch.ones_like({bias})"
    d.body.append(d.pick(f"{bias}.add_(1)", f"F.batch_norm({rows} + 5, {bias}, {variance}, training=True)"))
    return d.let(f"F.gelu({early})")
