"""The table of whole steps: which models, on which batches, against whom, and to what target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from benchmarks.harness.results import Target
from benchmarks.models import networks
from benchmarks.models.batches import Lengths
from benchmarks.models.networks import Network

FLAGS: dict[str, dict[str, bool]] = {
    **{flag: {flag: True} for flag in ("portable", "skip_padding", "lazy_logits")},
    "both_flags": {"skip_padding": True, "lazy_logits": True},
}
"""The contenders that pass keyword arguments to `convert`. A job has those that its targets or its `beside` name."""
OURS = ("ours", *FLAGS, "known_lengths", "no_replay", "ours_p0")
LIGER, LIGER_MODELS = ("liger", "liger_logits"), ("llama", "qwen3")
COMPILE = ("compile", "compile_blocks")
GRAPHS = ("compile_graphs", "compile_blocks_graphs")
COMPILED = ("compile_graphs", "compile", "hand_tuned", "compile_blocks_graphs", "compile_blocks")
CONTENDERS = (*OURS, "eager", "eager_tanh", *LIGER, *COMPILE, *GRAPHS, "hand_tuned")
TINY_SHARE = 8


@dataclass(frozen=True)
class Job:
    """One step of a model: a row of the report."""

    name: str
    network: Network
    batch: int
    length: int
    """Tokens, or the side of an image. With `lengths`, the most tokens that a text may have."""
    targets: Sequence[Target] = ()
    gib: float = 4
    """Roughly what its largest contender takes of a GPU."""
    beside: Sequence[str] = ()
    """Contenders to time although no target names them, besides the peers of every GPU row."""
    section: str = "Whole steps"
    device: str = "cuda"
    dtype: str = "bfloat16"
    weights_dtype: str = "float32"
    autocast: bool = True
    training: bool = True
    padded: bool = False
    new_lengths: bool = False
    lengths: Sequence[Lengths] = ()
    """For a ragged job, the lengths of the texts in each forward pass of a step."""
    steps: int = 32
    """How many different steps a ragged job has."""
    accumulation: int = 1
    """With more than one batch a step, a `Trainer` runs the job."""
    hand_tuned: str = ""
    """How the hand-tuned peer is compiled, if there is one."""

    @property
    def shape(self) -> str:
        """Batch by length, or by the mean of the lengths."""
        sizes = "+".join(f"{self.batch}x~{each.mean:g}" for each in self.lengths) or f"{self.batch}x{self.length}"
        return sizes if self.accumulation == 1 else f"{self.accumulation}x{sizes}"

    @property
    def varies(self) -> bool:
        """Whether batches differ in length."""
        return bool(self.lengths) or self.new_lengths

    @property
    def contenders(self) -> list[str]:
        """Everything that is timed, ours first."""
        named = {"ours", *self.beside, *(name for target in self.targets for name in (target.ours, *target.against))}
        if self.dtype == "bfloat16":  # The GPU's rows, wherever they run.
            named |= {"eager", *COMPILED, *(LIGER if self.network.model_type in LIGER_MODELS else LIGER[:1])}
        return [name for name in CONTENDERS if name in named and (name != "hand_tuned" or self.hand_tuned)]

    def compiled_as(self, contender: str) -> str:
        """The form of torch.compile that a contender uses, if any."""
        return self.hand_tuned if contender == "hand_tuned" else contender if contender in COMPILED else ""

    def has_graphs(self, contender: str) -> bool:
        """Whether a contender replays CUDA graphs."""
        return self.compiled_as(contender).endswith("graphs")

    def as_run_by(self, contender: str) -> "Job":
        """Some contenders differ in their model or their batches."""
        if contender == "eager_tanh":
            return replace(self, network=self.network.changed(activation_function="gelu_pytorch_tanh"))
        if contender == "ours_p0":
            return replace(self, network=replace(self.network, lora_dropout=0.0))
        return replace(self, new_lengths=False) if contender == "known_lengths" else self

    def tiny(self, device: str) -> "Job":
        """The same with a tiny model and short texts. A GPU's job moves to `device`."""
        lengths = [Lengths(x.mean / 4, x.sd / 4, x.most // 4) for x in self.lengths]
        length = self.length if self.new_lengths else self.length // (4 if lengths else TINY_SHARE)
        job = replace(self, network=self.network.tiny(), batch=min(self.batch, 4), length=length, lengths=lengths)
        return replace(job, section="Tiny steps", steps=4, gib=1, device=device if self.device == "cuda" else "cpu")


def speedups(eager: float, compiled: float, *, liger: float | None = None, peak: float | None = None) -> list[Target]:
    """How many times as fast as each peer we must be, and the share of eager's peak memory that we may take."""
    return [
        Target(["eager"], "wall", 1 / eager),
        Target(COMPILE, "wall", 1 / compiled),
        *([Target(LIGER, "wall", 1 / liger)] if liger else []),
        *([Target(["eager"], "peak", peak)] if peak else []),
        Target(["compile"], "first step", 1 / 5),
    ]


def against_the_best(speedup: float, *, liger: bool = False, ours: str = "ours") -> Target:
    """How many times as fast as the best one-line peer we must be."""
    return Target([*COMPILE, *GRAPHS, "eager", *(LIGER if liger else ())], "wall", 1 / speedup, ours=ours)


def without_padding(speedup: float, *, liger: bool = False, peak: bool = False) -> list[Target]:
    """The targets of a job whose padding is worth skipping. With `peak`, its memory must halve."""
    return [
        against_the_best(speedup, liger=liger, ours="skip_padding"),
        Target(["hand_tuned"], "wall", 1 / 1.2, ours="skip_padding"),
        *([Target(["ours"], "peak", 0.5, ours="skip_padding")] if peak else []),
    ]


AS_WITH_GRAPHS = Target(GRAPHS, "wall", 1)
NEAR_ITS_KERNELS = Target([], "wall over kernels", 1.1)
NO_SLOWER = Target(["eager"], "wall", 1.0)
PORTABLE = Target(["ours"], "wall", 1.05, ours="portable")
LAZY_LOGITS = [
    Target(["ours"], "wall", 1.02, ours="lazy_logits"),
    Target(["liger"], "peak", 1, strict=True, ours="lazy_logits"),
]
FEW_LABELS = Target(["ours"], "wall", 1 / 1.15, ours="lazy_logits")
BOTH_FLAGS = [
    Target(["hand_tuned"], "wall", 1 / 1.4, ours="both_flags"),
    Target(["hand_tuned"], "peak", 0.6, ours="both_flags"),
]
CHEAP_SKIPPING = Target(["ours"], "wall", 1.1, ours="skip_padding")
NOTHING_TO_SKIP = Target(["ours"], "wall", 1.02, ours="skip_padding")
ON_THE_CPU = [NO_SLOWER, Target(["eager", *COMPILE], "wall", 1 / 2, ours="skip_padding")]
ONE_NODE = Target([], "nodes", 1)
AT_NEW_LENGTHS = [NO_SLOWER, Target(["known_lengths"], "wall", 1.1), Target(["no_replay"], "wall", 1)]
# The margin on memory is for the keys, and the allocator's rounding.
FREE_DROPOUT = [Target(["ours_p0"], "wall", 1.05), Target(["ours_p0"], "peak", 1.005)]


def ragged(name: str, network: Network, batch: int, *lengths: Lengths, gib: float, hand_tuned: str) -> Job:
    """A fine-tuning job. A language model has bfloat16 weights, and is under autocast only for its adapters."""
    job = Job(name, network, batch, max(each.most for each in lengths), gib=gib, lengths=lengths, hand_tuned=hand_tuned)
    job = replace(job, section="Fine-tuning jobs")
    if network.head != networks.CAUSAL:
        return job
    return replace(job, weights_dtype="bfloat16", autocast=network.lora_dropout is not None)


def language_model(name: str, network: Network, *more: Target, eager: float, peak: float) -> Job:
    """4 x 2048 tokens, with bfloat16 weights. Adapters are float32, and so run under autocast."""
    lora = network.lora_dropout is not None
    targets = [*speedups(eager, 1.15, liger=1.15, peak=peak), *(FREE_DROPOUT if lora else []), *more]
    return Job(name, network, 4, 2048, targets, 36, weights_dtype="bfloat16", autocast=lora)


def on_cpu(job: Job) -> Job:
    """Padded text, in float32."""
    return replace(job, device="cpu", dtype="float32", autocast=False, padded=True)


def small_steps(job: Job) -> list[Job]:
    """One sequence, in training and in eval."""
    is_gpus_bert = job.device == "cuda" and job.network is networks.BERT
    targets = [Target(["eager"], "wall", 1 / 3)] if is_gpus_bert else job.targets
    in_eval = replace(job, name=f"{job.name}/small_eval", training=False, targets=targets)
    return [replace(job, name=f"{job.name}/small"), in_eval]


def _is_bound_by_kernels(job: Job) -> bool:
    """Whether a GPU's job is large enough that the host should keep ahead of it."""
    small = ("glue", "model/lora", "model/qlora", "bert/short", "new_lengths", "small")
    return job.device == "cuda" and not any(word in job.name for word in small)


# The hand-tuned peer replays CUDA graphs, but `sft` has no use for them. Under checkpointing, those of blocks fail.
WHOLE, BLOCKS, NO_GRAPHS = "compile_graphs", "compile_blocks_graphs", "compile_blocks"
PAIRS, CHATS = (Lengths(9, 3, 32), Lengths(77, 32, 256)), Lengths(180, 136, 1024)
GLUE = ragged("model/glue", networks.BERT, 32, Lengths(39, 19, 128), gib=5, hand_tuned=WHOLE)
LORA = ragged("model/lora", replace(networks.LLAMA_LORA, checkpointing=True), 2, CHATS, gib=8, hand_tuned=WHOLE)
LORA_SAVED = ragged("model/lora/saved", networks.LLAMA_LORA, 2, CHATS, gib=11, hand_tuned=WHOLE)
QLORA = replace(LORA, name="model/qlora", network=replace(LORA.network, is_quantised=True))
SFT = ragged("model/sft", networks.QWEN3, 8, Lengths(500, 400, 2048), gib=70, hand_tuned=NO_GRAPHS)
EMBED = ragged("model/embed", replace(networks.BERT, head=networks.ENCODER), 128, *PAIRS, gib=20, hand_tuned=BLOCKS)
REVIEWS = ragged("model/reviews", networks.MODERNBERT, 16, Lengths(300, 225, 1024), gib=17, hand_tuned=BLOCKS)
FINE_TUNING = [
    replace(GLUE, steps=64, targets=[AS_WITH_GRAPHS, CHEAP_SKIPPING]),
    replace(GLUE, name="model/glue/trainer", steps=16, accumulation=2, targets=[against_the_best(1.3)]),
    replace(EMBED, targets=without_padding(2.2, peak=True)),
    replace(REVIEWS, targets=without_padding(2.5, peak=True)),
    replace(LORA, targets=[against_the_best(3, liger=True), Target(["eager"], "peak", 1)], beside=["skip_padding"]),
    replace(LORA_SAVED, targets=[against_the_best(1.4, liger=True)]),
    replace(QLORA, targets=[against_the_best(2, liger=True)]),
    replace(SFT, steps=16, targets=[*without_padding(2.7, liger=True), *BOTH_FLAGS]),
]
MAIN = [
    Job("model/bert/short", networks.BERT, 32, 128, [*speedups(2, 1.2), AS_WITH_GRAPHS, PORTABLE], padded=True),
    Job("model/bert", networks.BERT, 32, 512, [*speedups(1.8, 1.3), PORTABLE], 10, padded=True),
    Job("model/gpt2", networks.GPT2, 16, 1024, [*speedups(2.6, 1.1, peak=0.5), PORTABLE], 25, ["eager_tanh"]),
    Job("model/vit", networks.VIT, 128, 224, speedups(1.5, 1.15), 13),
    Job("model/t5", networks.T5, 32, 512, [*speedups(3, 1.5), against_the_best(1.25)], 30, padded=True),
    Job("model/modernbert", networks.MODERNBERT, 32, 512, speedups(2.2, 1.15, peak=0.75), 14, padded=True),
    language_model("model/llama", networks.LLAMA, *LAZY_LOGITS, NOTHING_TO_SKIP, eager=1.4, peak=0.67),
    language_model("model/qwen3", networks.QWEN3, against_the_best(1.1, liger=True), *LAZY_LOGITS, eager=2, peak=0.6),
    language_model("model/llama/lora", networks.LLAMA_LORA, eager=1.7, peak=0.55),
]
ONE_SEQUENCE = [
    Job(f"model/{network.model_type}{suffix}", network, 1, 128, [NO_SLOWER], weights_dtype=dtype, autocast=autocast)
    for network in (networks.BERT, networks.GPT2)
    for suffix, dtype, autocast in (("", "bfloat16", False), ("/autocast", "float32", True))
]
MINILM = replace(networks.MINILMS[0], head=networks.ENCODER)
MINILM_PAIRS = on_cpu(ragged("model/minilm/embed", MINILM, 16, *PAIRS, gib=0, hand_tuned=""))
MINILM_STEPS = [
    on_cpu(Job(f"model/minilm/{network.model_type}{suffix}", network, batch, length, speedups(eager, 1)))
    for network in networks.MINILMS
    for suffix, batch, length, eager in (("/short", 16, 128, 1.3), ("", 4, 512, 1.6))
]
BEYOND_DENSE = {"model/qwen3_moe": networks.QWEN3_MOE, "model/qwen3_5": networks.QWEN3_5}
NARROWER = {"num_hidden_layers": 4, "hidden_size": 256, "vocab_size": 8192}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_JOBS = [
    *FINE_TUNING,
    *MAIN,
    Job("model/bert/masked", replace(networks.BERT, head=networks.MASKED), 32, 512, [FEW_LABELS], 16),
    Job("model/layers/short", networks.ENCODER_LAYERS, 32, 128, [*speedups(2.2, 1.3), ONE_NODE]),
    Job("model/layers", networks.ENCODER_LAYERS, 32, 512, speedups(1.6, 1.15), 11),
    replace(MAIN[0], name="model/bert/new_lengths", targets=AT_NEW_LENGTHS, gib=7, new_lengths=True),
    *(
        Job(name, network, 4, 1024, [Target(["eager"], "wall", 1 / 1.15)], 24, weights_dtype="bfloat16", autocast=False)
        for name, network in BEYOND_DENSE.items()
    ),
    *(
        on_cpu(Job(f"{name}/narrow", network.changed(**NARROWER), 2, 256, [NO_SLOWER, Target(["eager"], "peak", 1)]))
        for name, network in BEYOND_DENSE.items()
    ),
    Job("model/resnet", networks.RESNET, 128, 224, [NO_SLOWER], 9),
    *(step for job in ONE_SEQUENCE for step in small_steps(job)),
    replace(MINILM_PAIRS, steps=8, targets=ON_THE_CPU),
    replace(MINILM_PAIRS, steps=8, targets=ON_THE_CPU, name="model/minilm/embed_eval", training=False),
    *MINILM_STEPS,
    on_cpu(Job("model/minilm/no_dropout", networks.MINILMS[0].changed(**NO_DROPOUT), 16, 128, [NO_SLOWER])),
    *small_steps(on_cpu(Job("model/bert/two_layers", networks.BERT.changed(num_hidden_layers=2), 1, 128, [NO_SLOWER]))),
]
JOBS = [replace(job, targets=[*job.targets, NEAR_ITS_KERNELS]) if _is_bound_by_kernels(job) else job for job in _JOBS]
