"""The table of whole steps: which models, on which batches, against whom, and to what target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from benchmarks import networks
from benchmarks.model_results import COMPILE, LIGER, StepTarget
from benchmarks.networks import Network

CONTENDERS = {
    "ours": "ours",
    "eager": "eager",
    "eager_tanh": "eager",
    **dict.fromkeys(COMPILE, "compile"),
    **dict.fromkeys(LIGER, "liger"),
    "portable": "ours",
    "known_lengths": "ours",
    "ours_p0": "ours",
}
"""Each contender, and the peer that it is a form of."""


@dataclass(frozen=True)
class StepJob:
    """One step of a model: a line of the report."""

    name: str
    network: Network
    batch: int
    length: int
    """Tokens, or the side of an image."""
    targets: Sequence[StepTarget]
    weights_gib: float = 0.5
    peak_gib: float = 3
    """Roughly what eager takes. With `weights_gib`, it only decides who may use the GPU together."""
    beside: Sequence[str] = ()
    """Contenders to time although no target names them."""
    device: str = "cuda"
    dtype: str = "bfloat16"
    weights_dtype: str = "float32"
    autocast: bool = True
    padded: bool = False
    new_lengths: bool = False
    training: bool = True

    @property
    def shape(self) -> str:
        """Batch by length."""
        return f"{self.batch}x{self.length}"

    @property
    def contenders(self) -> list[str]:
        """Everything that is timed, ours first."""
        named = {"ours", *self.beside, *(name for target in self.targets for name in (target.ours, *target.against))}
        return [name for name in CONTENDERS if name in named]

    def as_run_by(self, contender: str) -> "StepJob":
        """Some contenders differ in their model or their batches."""
        if contender == "eager_tanh":
            return replace(self, network=self.network.changed(activation_function="gelu_pytorch_tanh"))
        if contender == "ours_p0":
            return replace(self, network=replace(self.network, lora_dropout=0.0))
        return replace(self, new_lengths=False) if contender == "known_lengths" else self


def speedups(
    eager: float, compiled: float, *, liger: float | None = None, peak: float | None = None
) -> list[StepTarget]:
    """How many times as fast as each peer we must be, and the share of eager's peak memory that we may take."""
    return [
        StepTarget("wall", ["eager"], 1 / eager),
        StepTarget("wall", COMPILE, 1 / compiled),
        *([StepTarget("wall", LIGER, 1 / liger)] if liger else []),
        *([StepTarget("peak", ["eager"], peak)] if peak else []),
        StepTarget("first step", ["compile"], 1 / 5),
    ]


NO_SLOWER = StepTarget("wall", ["eager"], 1.0)
PORTABLE = StepTarget("wall", ["ours"], 1.05, ours="portable")
FEW_NODES = StepTarget("nodes", [], 8)
AS_AT_KNOWN_LENGTHS = StepTarget("wall", ["known_lengths"], 1.1)
# The margin on memory is for the keys, and the allocator's rounding.
FREE_DROPOUT = [StepTarget("wall", ["ours_p0"], 1.05), StepTarget("peak", ["ours_p0"], 1.005)]


def language_model(name: str, network: Network, eager: float, peak: float, weights_gib: float) -> StepJob:
    """4 x 2048 tokens, with bfloat16 weights. Adapters are float32, and so run under autocast."""
    lora = network.lora_dropout is not None
    targets = [*speedups(eager, 1.15, liger=1.15, peak=peak), *(FREE_DROPOUT if lora else [])]
    return StepJob(name, network, 4, 2048, targets, weights_gib, 33, weights_dtype="bfloat16", autocast=lora)


def on_cpu(name: str, network: Network, batch: int, length: int, targets: Sequence[StepTarget]) -> StepJob:
    """Padded text, in float32."""
    return StepJob(name, network, batch, length, targets, device="cpu", dtype="float32", autocast=False, padded=True)


def small_steps(job: StepJob) -> list[StepJob]:
    """One sequence, in training and in eval."""
    return [replace(job, name=f"{job.name}/small"), replace(job, name=f"{job.name}/small_eval", training=False)]


MAIN_STEPS = [
    StepJob("model/bert/short", networks.BERT, 32, 128, [*speedups(2, 1.2), PORTABLE], padded=True),
    StepJob("model/bert", networks.BERT, 32, 512, [*speedups(1.8, 1.3), PORTABLE], 0.5, 8, padded=True),
    StepJob("model/gpt2", networks.GPT2, 16, 1024, [*speedups(2.6, 1.1, peak=0.5), PORTABLE], 0.5, 23, ["eager_tanh"]),
    StepJob("model/vit", networks.VIT, 128, 224, speedups(1.5, 1.15), 0.5, 11),
    StepJob("model/t5", networks.T5, 32, 512, speedups(3, 1.5), 0.9, 28, padded=True),
    StepJob("model/modernbert", networks.MODERNBERT, 32, 512, speedups(2.2, 1.15, peak=0.75), 0.6, 12, padded=True),
    language_model("model/llama", networks.LLAMA, eager=1.4, peak=0.67, weights_gib=2.4),
    language_model("model/qwen3", networks.QWEN3, eager=2, peak=0.6, weights_gib=1.2),
    language_model("model/llama/lora", networks.LLAMA_LORA, eager=1.7, peak=0.55, weights_gib=2.4),
]
LAYER_STEPS = [
    StepJob("model/layers/short", networks.ENCODER_LAYERS, 32, 128, [*speedups(2.2, 1.3), FEW_NODES]),
    StepJob("model/layers", networks.ENCODER_LAYERS, 32, 512, speedups(1.6, 1.15), 0.5, 10),
]
NEW_LENGTHS = replace(
    MAIN_STEPS[0], name="model/bert/new_lengths", targets=[NO_SLOWER, AS_AT_KNOWN_LENGTHS], peak_gib=5, new_lengths=True
)
CONVOLUTIONS = StepJob("model/resnet", networks.RESNET, 128, 224, [NO_SLOWER], 0.1, 6)
ONE_SEQUENCE = [
    StepJob(f"model/{network.model_type}{suffix}", network, 1, 128, [NO_SLOWER], weights_dtype=dtype, autocast=autocast)
    for network in (networks.BERT, networks.GPT2)
    for suffix, dtype, autocast in (("", "bfloat16", False), ("/autocast", "float32", True))
]
CPU_STEPS = [
    on_cpu(f"model/minilm/{network.model_type}{suffix}", network, batch, length, speedups(eager, 1))
    for network in networks.MINILMS
    for suffix, batch, length, eager in (("/short", 16, 128, 1.3), ("", 4, 512, 1.6))
]
STEP_JOBS = [
    *MAIN_STEPS,
    *LAYER_STEPS,
    NEW_LENGTHS,
    CONVOLUTIONS,
    *(step for job in ONE_SEQUENCE for step in small_steps(job)),
    *CPU_STEPS,
    *small_steps(on_cpu("model/bert/two_layers", networks.BERT.with_layers(2), 1, 128, [NO_SLOWER])),
]
