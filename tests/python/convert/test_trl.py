"""TRL's trainers train a converted model as they train the stock one, and its layers stay whole."""

import copy
from collections import Counter

import pytest
import torch

import leanops
from architectures import build, transformers
from own_models import warnings_in

trl = pytest.importorskip("trl", reason="needs trl")
datasets = pytest.importorskip("datasets", reason="needs datasets")
peft = pytest.importorskip("peft", reason="needs peft")
pytestmark = pytest.mark.slow

WORDS = ["<bos>", "<pad>", "<eos>", *(f"w{index}" for index in range(58))]
STEPS = 6


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = tokenizers.AddedToken("<eos>", special=True)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token=special)


def texts(seed):
    """Of several lengths, so that each batch has another."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 12, (2 * STEPS,), generator=generator).tolist()
    rows = (torch.randint(3, len(WORDS), (length,), generator=generator) for length in lengths)
    return [" " + " ".join(WORDS[index] for index in row) for row in rows]


def trained(trainer, settings, model, columns, folder, **options):
    """The loss of each step, and the weights at the end."""
    arguments = settings(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        optim="sgd",
        learning_rate=0.05,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict({name: texts(seed) for seed, name in enumerate(columns)})
    torch.manual_seed(1)
    job = trainer(model, args=arguments, train_dataset=data, processing_class=tokenizer(), **options)
    job.train()
    losses = [entry["loss"] for entry in job.state.log_history if "loss" in entry]
    assert len(losses) == STEPS
    return torch.tensor(losses), {name: x.detach() for name, x in job.model.named_parameters()}


def assert_trains_as_stock(*job, **options):
    trainer, settings, stock, *rest = job
    model = leanops.convert(copy.deepcopy(stock))
    actual = trained(trainer, settings, model, *rest, **copy.deepcopy(options))
    torch.testing.assert_close(actual, trained(trainer, settings, stock, *rest, **options), rtol=1e-3, atol=1e-4)


def captures_of_layers(captures):
    """Also that none of their parts was captured."""
    kinds = Counter(type(call.args[3]).__name__ for call in captures.call_args_list)
    assert not [kind for kind in kinds if kind.endswith(("Attention", "MLP", "Block"))]
    return sum(count for kind, count in kinds.items() if kind.endswith("DecoderLayer"))


def test_supervised_fine_tuning_of_experts_with_the_routers_loss(tmp_path, captures, caplog):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    stock = build("qwen3_moe", "CausalLM", output_router_logits=True, **sizes)
    assert_trains_as_stock(trl.SFTTrainer, trl.SFTConfig, stock, ["prompt", "completion"], tmp_path)
    assert 0 < captures_of_layers(captures) <= 4
    assert not warnings_in(caplog)


def test_preference_tuning_of_adapters(tmp_path, captures, caplog):
    stock = build("llama", "CausalLM", intermediate_size=56)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    columns = ["prompt", "chosen", "rejected"]
    assert_trains_as_stock(trl.DPOTrainer, trl.DPOConfig, stock, columns, tmp_path, peft_config=lora)
    # The policy, and the reference's first and later layers, each at the first length and then at any.
    assert 0 < captures_of_layers(captures) <= 6
    assert not warnings_in(caplog)
