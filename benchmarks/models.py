"""The models whose whole steps are timed, and their targets."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Network:
    """A stock model without its head, with random weights, at dropout 0.1."""

    family: str
    layers: int
    vocabulary: int
    device: str
    dtype: str

    def build(self) -> nn.Module:
        """Made on its device."""
        import transformers  # It takes seconds to load, and the ops' benchmarks do without it.

        sizes = {"num_hidden_layers": self.layers, "vocab_size": self.vocabulary}
        with torch.device(self.device):
            model: nn.Module = (
                transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
                if self.family == "bert"
                else transformers.GPT2Model(transformers.GPT2Config(**sizes, use_cache=False))
            )
        return model.to(getattr(torch, self.dtype))


@dataclass(frozen=True)
class StepJob:
    """One step of a model.

    `speedups` holds how many times faster than each peer we must be, and `saving` the fraction of what eager saves for
    backward that we must do without.
    """

    name: str
    family: str
    device: str
    dtype: str
    speedups: Mapping[str, float] = field(default_factory=dict)
    saving: float | None = None
    layers: int = 12
    batch: int = 32
    length: int = 512
    vocabulary: int = 30522
    autocast: bool = False
    training: bool = True
    compiles: bool = True

    @property
    def shape(self) -> str:
        """Batch by length."""
        return f"{self.batch}x{self.length}"

    @property
    def times_kernels(self) -> bool:
        """Whether the targets are for the GPU's time. A slow host would hide it, whatever the contender."""
        return self.device == "cuda" and self.batch > 1

    @property
    def network(self) -> Network:
        """Under autocast the weights are float32."""
        return Network(
            self.family, self.layers, self.vocabulary, self.device, "float32" if self.autocast else self.dtype
        )

    def forward(self, model: nn.Module) -> Callable[[], Tensor]:
        """The model's forward pass on random tokens, with no padding."""
        tokens = torch.randint(1, self.vocabulary, (self.batch, self.length), device=self.device)

        def call() -> Tensor:
            cast = torch.autocast(self.device, getattr(torch, self.dtype)) if self.autocast else None
            with cast or contextlib.nullcontext(), torch.set_grad_enabled(self.training):
                output: Tensor = model(input_ids=tokens).last_hidden_state
            return output

        return call

    def step(self, model: nn.Module) -> Callable[[], None]:
        """Forward, and in training backward from a random gradient. There is no optimiser."""
        forward, parameters = self.forward(model), list(model.parameters())
        upstream = torch.randn(self.batch, self.length, parameters[0].size(-1), device=self.device).to(parameters[0])

        def call() -> None:
            output = forward()
            if self.training:
                torch.autograd.grad(output, parameters, upstream)

        return call


def _with_small_steps(job: StepJob) -> list[StepJob]:
    small = replace(job, speedups={"eager": 1.0}, saving=None, batch=1, length=128, compiles=False)
    return [
        job,
        replace(small, name=f"{job.name}/small"),
        replace(small, name=f"{job.name}/small_eval", training=False),
    ]


_BERT = StepJob("model/bert", "bert", "cuda", "bfloat16", {"eager": 1.2, "compile": 1.0}, saving=0.05)
_GPT2 = StepJob("model/gpt2", "gpt2", "cuda", "bfloat16", {"eager": 1.55, "compile": 1.1}, saving=0.4, vocabulary=50257)
_LARGE = (
    _BERT,
    replace(_BERT, name="model/bert/autocast", autocast=True),
    _GPT2,
    replace(_GPT2, name="model/gpt2/autocast", autocast=True),
    StepJob("model/bert/two_layers", "bert", "cpu", "float32", {"eager": 1.1}, saving=0.55, layers=2, batch=8),
)
STEP_JOBS = [job for large in _LARGE for job in _with_small_steps(large)]
