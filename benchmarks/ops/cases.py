"""The table of what is timed, at which settings, against whom, and to what target. A new op adds a row to CASES."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from benchmarks.harness.results import Target
from benchmarks.ops import inputs, workloads
from benchmarks.ops.inputs import Setting
from benchmarks.ops.workloads import Workload, activation, bias_add, dropout, gpu_attention, norm, residual

DIRECTIONS = ("forward", "backward")
TOTAL = "total"
Build = Callable[[Setting], Workload]


@dataclass(frozen=True)
class Plan:
    """How a case is measured and judged at some settings."""

    section: str
    settings: Sequence[Setting]
    targets: Sequence[Target] = ()
    beside: Sequence[str] = ()
    """Contenders to time although no target names them."""
    wall_clock: bool = False
    """Whether the host's time to make the call counts."""
    grad: bool = True
    slow: bool = False
    """Whether a call takes up to seconds, bound by arithmetic. It then gets no floor, no warm-up and few samples."""
    peak: bool = False
    """Whether to measure peak memory too. On the CPU that takes one thread."""
    floor: bool = True
    """Whether memory bounds the op, so that a copy is worth timing."""

    @property
    def contenders(self) -> list[str]:
        """Everything that is timed, ours first."""
        floor = ["floor"] if self.floor and not self.wall_clock and not self.slow else []
        return list(dict.fromkeys(["ours", *floor, *(target.against[0] for target in self.targets), *self.beside]))


@dataclass(frozen=True)
class Case:
    """A row of the table."""

    name: str
    build: Build
    plans: Sequence[Plan]


def within(against: str, forward: float, backward: float | None = None) -> list[Target]:
    """A limit on our time as a multiple of another contender's, for each direction that has one."""
    limits = zip(DIRECTIONS, (forward, backward), strict=True)
    return [Target([against], direction, limit) for direction, limit in limits if limit is not None]


def ahead_of(*peers: str, directions: tuple[str, ...] = DIRECTIONS) -> list[Target]:
    """We take less time than each peer. A tie is a miss."""
    return [Target([peer], direction, 1.0, strict=True) for peer in peers for direction in directions]


def on_gpu(shapes: Sequence[tuple[int, int]], dtypes: Sequence[str] = ("bfloat16", "float32")) -> list[Setting]:
    """Every dtype at every shape."""
    return [Setting("cuda", dtype, *shape) for dtype in dtypes for shape in shapes]


LARGE = [(16384, 4096), (65536, 768)]
SMALL = [(8192, 1024)]
# Each holds about as many elements as the first large shape.
MODEL_WIDTHS = [(2**20 // width * 64, width) for width in (384, 768, 1024, 1600, 4096, 5120, 8192, 12288)]
ONE_THREAD = [Setting("cpu", "float32", 4096, 1024)]
ALL_THREADS = [Setting("cpu", "float32", 4096, 1024, torch.get_num_threads())] if torch.get_num_threads() > 1 else []
TINY = [Setting(device, "float32", 32, 768) for device in ("cuda", "cpu")]
STOCK = ("eager", "script", "compile")
LIGER = ("liger",)

RESIDUAL_LIMIT, ACTIVATION_LIMIT, NORM_LIMIT = 1.08, 1.35, 1.15
BIAS_GRADIENT_LIMIT = GELU_LIMIT = 1.15


def fused(floor: Sequence[Target], cpu_speedup: float | None = None, *, also: Sequence[str] = ()) -> list[Plan]:
    """A fused op: near the floor on the GPU, and ahead of stock PyTorch everywhere."""
    speedup = within("eager", 1 / cpu_speedup) if cpu_speedup else []
    return [
        Plan("Fused ops", on_gpu(LARGE), [*floor, *ahead_of(*STOCK)], also),
        Plan("Fused ops", on_gpu(SMALL), ahead_of(*STOCK), also),
        Plan("Fused ops", ONE_THREAD, [*speedup, *ahead_of(*STOCK, directions=(TOTAL,))]),
        Plan("Fused ops", ALL_THREADS, beside=["eager"]),
    ]


def near_floor(limit: float) -> list[Target]:
    """One limit for both directions."""
    return within("floor", limit, limit)


def mixed(limit: float, *, also: Sequence[str] = ()) -> list[Plan]:
    """bfloat16 x with float32 parameters and residual."""
    return [
        Plan("Mixed precision", on_gpu(LARGE, ["bfloat16"]), [*near_floor(limit), *ahead_of(*STOCK)], also),
        Plan("Mixed precision", on_gpu(SMALL, ["bfloat16"]), ahead_of(*STOCK), also),
        Plan("Mixed precision", [Setting("cpu", "bfloat16", 4096, 1024)], beside=["eager"]),
    ]


def widths(limit: float, *, also: Sequence[str] = ()) -> list[Plan]:
    """The widths of real models, held to the limit of the large shapes."""
    return [Plan("Model widths", on_gpu(MODEL_WIDTHS, ["bfloat16"]), near_floor(limit), also)]


def small_call(targets: Sequence[Target] = (), *, grad: bool = True) -> list[Plan]:
    """A call so small that the host's work is all of it."""
    return [Plan("Small calls", TINY, targets, ["eager"], wall_clock=True, grad=grad)]


DROPOUT = [
    Plan("Base ops", on_gpu(LARGE), [*near_floor(1.05), *ahead_of(*STOCK, "cudnn")]),
    Plan("Base ops", on_gpu(SMALL), ahead_of(*STOCK, "cudnn")),
    Plan("Base ops", ONE_THREAD, [*within("x*2", 2, 2), *within("eager", 1 / 15)], STOCK),
    # The same ratio on every thread count is the same scaling.
    Plan("Base ops", ALL_THREADS, within("x*2", 2, 2), STOCK),
]
NO_SLOWER_ON_CPU = Plan("Base ops", ONE_THREAD + ALL_THREADS, within("eager", 1, 1))
BIAS = [
    Plan("Base ops", on_gpu(LARGE), within("floor", 1.05, BIAS_GRADIENT_LIMIT), [*STOCK, "cublas"]),
    Plan("Base ops", on_gpu(SMALL), beside=[*STOCK, "cublas"]),
    NO_SLOWER_ON_CPU,
]
VALUE = [Plan("Base ops", on_gpu(LARGE[:1]), beside=["eager"]), NO_SLOWER_ON_CPU]
# cuDNN refuses bfloat16, so there is no bare call to hold that dtype to.
CUDNN = [Plan("Vendor paths", on_gpu(LARGE + SMALL, ["float16", "float32"]), within("cudnn", 1.05, 1.05))]
CUBLAS = [Plan("Vendor paths", on_gpu(LARGE + SMALL), within("cublas", 1.05, 1.05))]
LAYOUT = [Plan("Layouts", on_gpu(LARGE[:1]) + ONE_THREAD, within("dense", 1.5, 1.5), ["eager"])]
SHARD = [replace(LAYOUT[0], targets=within("dense", 1.1, 1.1))]
LAYOUTS = [inputs.channels_last, inputs.transposed, inputs.odd_width, inputs.aligned_view, inputs.unaligned_view]

LONE_NORM = [
    Plan(
        "Norm",
        on_gpu([shape for shape in MODEL_WIDTHS if 768 <= shape[1] <= 4096], ["bfloat16"]) + on_gpu(LARGE, ["float32"]),
        [*within("floor", 1.05, 1.15), *ahead_of("eager"), *within("liger", 1.03, 1.03)],
    ),
    Plan("Norm", ONE_THREAD, beside=["eager"]),
]
GPT2_HEAD = [
    Plan("GEMMs", on_gpu([(16384, 50257)], ["bfloat16"]), [Target(["aligned"], TOTAL, 1.4)], ["eager"], floor=False)
]
SMALL_PRODUCT = [
    Plan(
        "Small calls",
        [Setting(device, "bfloat16", 4, 32) for device in ("cuda", "cpu")],
        ahead_of("eager", directions=(TOTAL,)),
        wall_clock=True,
    )
]

LANGUAGE = "Language models"
LANGUAGE_LIMIT = 1.1


def against_liger(on_device: Sequence[Setting], on_host: Setting) -> list[Plan]:
    """Near the floor and no slower than Liger on the GPU, and ahead of eager on the CPU."""
    return [
        Plan(LANGUAGE, on_device, [*near_floor(LANGUAGE_LIMIT), *within("liger", 1, 1)], ["eager"]),
        Plan(LANGUAGE, [on_host, replace(on_host, dtype="bfloat16")], ahead_of("eager")),
    ]


def adapted(*out_widths: int) -> list[Plan]:
    """Layers of Llama-3.2-1B at 4 x 2048 tokens, and the first of them at fewer on the CPU."""
    settings = on_gpu([(8192, width) for width in out_widths], ["bfloat16"])
    settings.append(Setting("cpu", "float32", 256, out_widths[0]))
    return [Plan(LANGUAGE, settings, ahead_of("eager", directions=(TOTAL,)), floor=False)]


# The sizes of Llama-3.2-1B and Qwen3-0.6B at 4 x 2048 tokens, and GPT-2's vocabulary at 16 x 1024.
GATED = against_liger(
    on_gpu([(8192, 8192), (8192, 3072)], ["bfloat16"]) + on_gpu([(8192, 3072)], ["float32"]), *ONE_THREAD
)
ROTARY = against_liger(
    [Setting("cuda", "bfloat16", 2048, width, batch=(4, count)) for count, width in ((32, 64), (16, 128))],
    Setting("cpu", "float32", 512, 64, batch=(4, 16)),
)
VOCABULARIES = on_gpu([(8192, 128256), (16384, 50257)], ["bfloat16"])
LOSS = [
    Plan(LANGUAGE, VOCABULARIES, near_floor(LANGUAGE_LIMIT)),
    # Liger's loss waits for the GPU, so only the host's clock can time it. It does both directions in forward.
    Plan("Loss by the wall clock", VOCABULARIES, [Target(["liger"], TOTAL, 1)], ["eager"], wall_clock=True),
    Plan(LANGUAGE, [Setting("cpu", dtype, 128, 50257) for dtype in ("float32", "bfloat16")], ahead_of("eager")),
]

HEAD_TARGETS = [Target(["whole_logits"], TOTAL, 1.05), Target(["liger"], TOTAL, 1 / 1.1)]
HEAD = [
    Plan("Loss by the wall clock", VOCABULARIES[:1], HEAD_TARGETS, ["eager"], wall_clock=True),
    # At this vocabulary the stock code, which gives each row its upstream gradient, still fits.
    Plan("Memory of the loss", on_gpu([(8192, 32000), (81920, 32000)], ["bfloat16"]), wall_clock=True, peak=True),
]

FEW_ROWS = (1, 16, 128, 512, 2048)


def few_rows(width: int, batch: tuple[int, ...] = ()) -> list[Plan]:
    """The kernels of a small step, where a launch costs more than its bytes."""
    settings = [Setting("cuda", "bfloat16", rows, width, batch=batch) for rows in FEW_ROWS]
    return [Plan("Few rows", settings, [Target(["eager"], TOTAL, 1)], floor=False)]


def few_rows_of_a_head(width: int) -> list[Plan]:
    """At the most rows the op waits for the GPU, to find the ignored ones, so only the host's clock can time it."""
    (plan,) = few_rows(width)
    by_the_wall_clock = replace(plan, section="Loss by the wall clock", settings=plan.settings[-1:], wall_clock=True)
    return [replace(plan, settings=plan.settings[:-1]), by_the_wall_clock]


def few_adapted(*out_widths: int) -> list[Plan]:
    """An adapter's kernels take at most half the time of the GEMMs that it is added to."""
    settings = on_gpu([(rows, width) for width in out_widths for rows in (128, 400, 1024)], ["bfloat16"])
    return [Plan("Few rows", settings, [Target(["base_gemms"], TOTAL, 1.5)], ["eager"], floor=False)]


ATTENTION_SHAPES = [((8, 12), 512), ((1, 12), 4096)]


def attention_on(device: str, threads: int = 1) -> list[Setting]:
    """Heads of width 64, in both dtypes and at both shapes."""
    return [
        Setting(device, dtype, length, 64, threads, batch)
        for dtype in ("float32", "bfloat16")
        for batch, length in ATTENTION_SHAPES
    ]


ATTENTION_TARGETS = [Target(["eager_p0"], TOTAL, 1.25), Target(["eager"], TOTAL, 1.0)]
ATTENTION = [
    Plan("Attention", attention_on("cpu"), ATTENTION_TARGETS, slow=True),
    Plan("Attention", attention_on("cpu", torch.get_num_threads())[: len(ALL_THREADS)], ATTENTION_TARGETS, slow=True),
    Plan("Attention", attention_on("cuda"), beside=["eager"], wall_clock=True),
]
LENGTHS = [Setting("cpu", "float32", length, 64, batch=(1, 1)) for length in (512, 1024, 2048, 4096, 8192)]


def heads(batch: int, count: int, length: int, width: int = 64) -> Setting:
    """Attention on the GPU, in bfloat16."""
    return Setting("cuda", "bfloat16", length, width, batch=(batch, count))


def gpu_plans(against: str, limit: float, *settings: Setting, beside: Sequence[str] = ()) -> list[Plan]:
    """Kernel time, forward plus backward, at BERT's shape unless others are given."""
    targets = [Target([against], TOTAL, limit)]
    return [Plan("Attention on the GPU", settings or [heads(32, 12, 512)], targets, beside, floor=False)]


VARLEN_SPEEDUP = 1.25
VARLEN_ENCODERS = gpu_plans(
    "flash", 1 / VARLEN_SPEEDUP, heads(128, 12, 77), heads(16, 12, 300), heads(16, 12, 300, 128)
)
VARLEN_DECODERS = gpu_plans("flash", 1 / VARLEN_SPEEDUP, heads(8, 32, 500), heads(8, 16, 500, 128))

CASES = [
    Case("dropout", dropout, DROPOUT),
    Case("bias_add", bias_add, BIAS),
    Case("value", workloads.value, VALUE),
    Case("residual", residual, fused(near_floor(RESIDUAL_LIMIT), 10)),
    *(
        Case(name, partial(activation, name=name), fused(near_floor(limit), 5))
        for name, limit in (dict.fromkeys(workloads.ACTIVATIONS, ACTIVATION_LIMIT) | {"gelu": GELU_LIMIT}).items()
    ),
    Case("layer_norm", partial(norm, name="layer"), fused(near_floor(NORM_LIMIT), 5, also=LIGER)),
    Case("rms_norm", partial(norm, name="rms"), fused(near_floor(NORM_LIMIT), 5, also=LIGER)),
    # Without a mask, this backward is the bias gradient and nothing else.
    Case("residual/p0", partial(residual, p=0.0), fused(within("floor", RESIDUAL_LIMIT, BIAS_GRADIENT_LIMIT))),
    Case("gelu/p0", partial(activation, name="gelu", p=0.0), fused(near_floor(ACTIVATION_LIMIT))),
    Case("layer_norm/p0", partial(norm, name="layer", p=0.0), fused(near_floor(NORM_LIMIT), also=LIGER)),
    Case("rms_norm/p0", partial(norm, name="rms", p=0.0), fused(near_floor(NORM_LIMIT), also=LIGER)),
    Case("residual/mixed", partial(residual, mixed=True), mixed(RESIDUAL_LIMIT)),
    Case("gelu/mixed", partial(activation, name="gelu", mixed=True), mixed(GELU_LIMIT)),
    Case("layer_norm/mixed", partial(norm, name="layer", mixed=True), mixed(NORM_LIMIT, also=LIGER)),
    Case("rms_norm/mixed", partial(norm, name="rms", mixed=True), mixed(NORM_LIMIT, also=LIGER)),
    Case("residual/widths", residual, widths(RESIDUAL_LIMIT)),
    Case("gelu/widths", partial(activation, name="gelu"), widths(GELU_LIMIT)),
    Case("layer_norm/widths", partial(norm, name="layer"), widths(NORM_LIMIT, also=LIGER)),
    Case("rms_norm/widths", partial(norm, name="rms"), widths(NORM_LIMIT, also=LIGER)),
    Case("norm/layer", partial(workloads.lone_norm, name="layer"), LONE_NORM),
    Case("norm/rms", partial(workloads.lone_norm, name="rms"), LONE_NORM),
    Case("linear/odd_width", partial(workloads.linear, in_width=768, bias=False), GPT2_HEAD),
    Case("lora_linear/2048", partial(workloads.lora_linear, in_width=2048), adapted(512, 2048, 8192)),
    Case("lora_linear/8192", partial(workloads.lora_linear, in_width=8192), adapted(2048)),
    Case("gated/silu", partial(workloads.gated, name="silu"), GATED),
    Case("gated/gelu_tanh", partial(workloads.gated, name="gelu_tanh"), GATED),
    Case("gated/halves", workloads.gated_halves, GATED),
    Case("rotary", partial(workloads.rotary, group=4), ROTARY),
    Case("rotary/packed", partial(workloads.rotary, group=4, packed=True), ROTARY),
    Case("cross_entropy", workloads.cross_entropy, LOSS),
    Case(
        "cross_entropy/padded_rows",
        partial(workloads.cross_entropy, layout=inputs.padded_rows),
        [replace(LOSS[0], settings=VOCABULARIES[1:])],
    ),
    Case("linear_cross_entropy", workloads.linear_cross_entropy, HEAD),
    *(Case(f"dropout/{layout.__name__}", partial(dropout, layout=layout), LAYOUT) for layout in LAYOUTS),
    Case("dropout/aligned_shard", workloads.dropout_shard, SHARD),
    Case("dropout/unaligned_shard", partial(workloads.dropout_shard, misalignment=3), SHARD),
    *(Case(f"bias_add/{layout.__name__}", partial(bias_add, layout=layout), LAYOUT) for layout in LAYOUTS),
    Case("bias_add/nchw", partial(bias_add, layout=inputs.nchw), LAYOUT),
    Case("attention", workloads.attention, ATTENTION),
    Case("attention/causal", partial(workloads.attention, is_causal=True), ATTENTION),
    Case(
        "attention/lengths",
        workloads.attention,
        [Plan("Attention memory", LENGTHS, beside=["eager"], slow=True, peak=True)],
    ),
    Case("attention/gpu", gpu_attention, gpu_plans("flash", 1, beside=["cudnn_attention"])),
    Case(
        "attention/gpu/causal",
        partial(gpu_attention, is_causal=True),
        gpu_plans("flash", 1, heads(16, 12, 1024), heads(4, 16, 4096, 128), beside=["cudnn_attention"]),
    ),
    Case("attention/gpu/padded", workloads.padded_attention, gpu_plans("eager", 0.85)),
    Case("attention/gpu/bias", workloads.biased_attention, gpu_plans("eager", 0.6)),
    Case("attention/gpu/shard", workloads.attention_shard, gpu_plans("whole", 1.1)),
    Case(
        "attention/gpu/odd_length",
        gpu_attention,
        gpu_plans("rounded_up", 1.1, heads(128, 12, 197), heads(32, 12, 501), beside=["flash"]),
    ),
    Case(
        "attention/gpu/small",
        gpu_attention,
        [Plan("Small calls", [heads(1, 2, 64)], [Target(["flash"], TOTAL, 1)], ["eager"], wall_clock=True)],
    ),
    Case("attention/varlen", workloads.varlen_attention, VARLEN_ENCODERS),
    Case("attention/varlen/p0", partial(workloads.varlen_attention, p=0.0), VARLEN_ENCODERS),
    Case("attention/varlen/causal", partial(workloads.varlen_attention, is_causal=True), VARLEN_DECODERS),
    Case("attention/varlen/causal/p0", partial(workloads.varlen_attention, is_causal=True, p=0.0), VARLEN_DECODERS),
    Case("cudnn_dropout", workloads.cudnn_dropout, CUDNN),
    Case("bias_add/cublas", partial(bias_add, backend="cublas"), CUBLAS),
    Case("dropout/few_rows", dropout, few_rows(1024)),
    Case("bias_add/few_rows", bias_add, few_rows(1024)),
    Case("residual/few_rows", residual, few_rows(1024)),
    Case("gelu/few_rows", partial(activation, name="gelu"), few_rows(3072)),
    Case("layer_norm/few_rows", partial(norm, name="layer"), few_rows(768)),
    Case("norm/few_rows", partial(workloads.lone_norm, name="rms"), few_rows(2048)),
    Case("gated/few_rows", partial(workloads.gated, name="silu"), few_rows(8192)),
    Case("rotary/few_rows", partial(workloads.rotary, group=4), few_rows(64, batch=(1, 32))),
    Case("attention/few_rows", gpu_attention, few_rows(64, batch=(1, 12))),
    Case("cross_entropy/few_rows", workloads.cross_entropy, few_rows(128256)),
    Case("linear_cross_entropy/few_rows", workloads.linear_cross_entropy, few_rows_of_a_head(128256)),
    Case("lora_linear/2048/few_rows", partial(workloads.lora_linear, in_width=2048), few_adapted(2048, 8192)),
    Case("lora_linear/8192/few_rows", partial(workloads.lora_linear, in_width=8192), few_adapted(2048)),
    Case("dropout/small", dropout, small_call(within("eager", 1.1))),
    Case("dropout/small_no_grad", dropout, small_call(within("eager", 1.1), grad=False)),
    Case("bias_add/small", bias_add, small_call()),
    Case("linear/small", partial(workloads.linear, in_width=32), SMALL_PRODUCT),
    Case("layer_norm/small", partial(norm, name="layer"), small_call()),
]


@dataclass(frozen=True)
class Job:
    """One case at one setting: a line of the report."""

    name: str
    build: Build
    plan: Plan
    setting: Setting

    @property
    def directions(self) -> tuple[str, ...]:
        """The directions that are timed."""
        return DIRECTIONS if self.plan.grad else DIRECTIONS[:1]

    @property
    def times_kernels(self) -> bool:
        """Whether the GPU's clock times it, without the host's work."""
        return self.setting.device == "cuda" and not self.plan.wall_clock


JOBS = [Job(case.name, case.build, plan, setting) for case in CASES for plan in case.plans for setting in plan.settings]


def dense_twin(job: Job) -> Workload:
    """The op of a case named `op/variant`, on a row-major matrix."""
    op = job.name.partition("/")[0]
    return next(case for case in CASES if case.name == op).build(job.setting)


def rounded_up_twin(job: Job) -> Workload:
    """The same op, with its rows rounded up to a multiple of 64."""
    return job.build(replace(job.setting, rows=64 * math.ceil(job.setting.rows / 64)))


def aligned_twin(job: Job) -> Workload:
    """The same op, with its width rounded up to a multiple of 64."""
    return job.build(replace(job.setting, width=64 * math.ceil(job.setting.width / 64)))


TWINS = {"dense": dense_twin, "rounded_up": rounded_up_twin, "aligned": aligned_twin}
"""Contenders that are our own op on other inputs."""
