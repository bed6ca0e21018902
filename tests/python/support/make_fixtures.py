"""Writes tests/fixtures/<version>/: a small file in each stored format, which every later release must open.

Run it once for a release that adds an op or a module, or changes a format, after listing what is new in `RELEASES`:

    PYTHONPATH=python python tests/python/support/make_fixtures.py [VERSION]

It replaces no file. To add a format to an earlier release, build that commit elsewhere and put its python/ on the path.

A cuDNN state that has met a GPU takes megabytes, so test_stored_formats.py makes that one as it runs.
"""

import copy
import io
import math
import pickle
import sys
import tarfile
import zipfile
from pathlib import Path

import torch

import leanops
import rare_models
import stored_models
from module_table import MODULES, WIDTH, batch

FIXTURES = Path(__file__).parents[2] / "fixtures"
VALUE = [[0.1, -0.0, math.inf], [-math.inf, math.nan, 1000.0]]


def seeded_call(model, x):
    torch.manual_seed(5)
    return model(x).detach()


def save_without_source_paths(script, path):
    """TorchScript's debug records hold the paths of the machine that saved the file. It loads without them."""
    with (
        zipfile.ZipFile(io.BytesIO(script.save_to_buffer())) as whole,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as kept,
    ):
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(name, whole.read(name))


def save_without_stack_traces(program, path):
    """They hold the paths of this machine."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def saved(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return file.getvalue()


def converted_model_files(row):
    """The stock model, each variant by pickle and by torch.save, and their outputs."""
    torch.manual_seed(0)
    stock, inputs, outputs = row.stock(0.1, dtype=torch.float32), row.arguments(dtype=torch.float32), {}
    few_numbers = 0.3 * torch.randn(101)  # so that the weights compress
    for index, parameter in enumerate(stock.parameters()):
        parameter.data = few_numbers[(7 * index + torch.arange(parameter.numel())) % 101].view_as(parameter).clone()
    yield "stock.pt", saved(stock)
    for variant in stored_models.VARIANTS:
        model = stored_models.converted(copy.deepcopy(stock), variant, row.batch_dim)
        outputs[variant] = stored_models.seeded_output(model, inputs)
        yield f"{variant}.pkl", pickle.dumps(model)
        yield f"{variant}.pt", saved(model)
    yield "expected.pt", saved({"inputs": inputs, "outputs": outputs, "batch_dim": row.batch_dim})


def write_converted_models(path):
    from model_table import MODELS  # It needs transformers.

    with tarfile.open(path, "x:xz") as archive:
        for row in stored_models.ROWS[path.parent.name]:
            for name, content in converted_model_files(MODELS.get(row) or stored_models.further_rows()[row]):
                entry = tarfile.TarInfo(f"{row}/{name}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))


def write_modules(path):
    folder = path.parent
    x = batch(rows=1)
    models = torch.nn.ModuleDict({row.name: row.build() for row in MODULES})
    for model in models.values():
        model(x)  # so that a cuDNN state is saved in mid-stream

    save_without_source_paths(torch.jit.script(models), path)
    torch.save({name: model.state_dict() for name, model in models.items()}, folder / "state_dicts.pt")
    state = models["cudnn_dropout_seeded"].layer.state
    (folder / "cudnn_state.bin").write_bytes(bytes(state.get_state().tolist()))
    outputs = {name: seeded_call(model, x) for name, model in models.items()}
    torch.save({"input": x, "outputs": outputs}, folder / "expected.pt")
    value = leanops.nn.Value(VALUE, dtype=torch.bfloat16, frozen=False)
    (folder / "value.json").write_text(value.to_json() + "\n", encoding="utf-8")


class StatelessModules(torch.nn.Module):
    """Every module that an exporter takes."""

    def __init__(self):
        super().__init__()
        models = (row.build() for row in MODULES)
        self.models = torch.nn.ModuleList(model for model in models if getattr(model.layer, "state", None) is None)

    def forward(self, x):
        return torch.cat([model(x) for model in self.models], -1)


class TransformerOps(torch.nn.Module):
    """The ops that have no module, with every option off its default, and torch's layers as `convert` leaves them."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.down, self.up = (
            torch.nn.Parameter(torch.randn(shape) / 3) for shape in ((WIDTH, WIDTH), WIDTH, (3, WIDTH), (WIDTH, 3))
        )
        self.encoder = leanops.convert(torch.nn.TransformerEncoderLayer(WIDTH, 2, 12, 0.2, "gelu"))
        self.decoder = leanops.convert(torch.nn.TransformerDecoderLayer(WIDTH, 2, 12, 0.2, norm_first=True))

    def forward(self, x):
        query, key = leanops.rotary(x, x.flip(-1), x[0, :, :4].cos(), x[0, :, :4].sin(), interleaved=True)
        target = torch.arange(x.size(1)).expand(x.size(0), -1)
        outputs = [
            leanops.linear(x, self.weight, self.bias, x, 0.3, activation="gelu_tanh"),
            leanops.lora_linear(x, self.weight, self.bias, self.down, self.up, 0.75, 0.3),
            leanops.norm(
                x, self.weight[0], self.bias, norm="rms", eps=0.25, weight_offset=1.0, out_dtype=torch.float32
            ),
            leanops.gated(x, x.flip(-1), 0.3, activation="gelu"),
            query,
            key,
            leanops.cross_entropy(x, target, ignore_index=2, reduction="none", label_smoothing=0.1).unsqueeze(-1),
            self.decoder(x, self.encoder(x)),
        ]
        return torch.cat(outputs, -1)


class RaggedOps(torch.nn.Module):
    """The ops that skip padding and ignored rows, with every option off its default."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = (torch.nn.Parameter(torch.randn(shape) / 3) for shape in ((11, WIDTH), 11))

    def forward(self, x):
        heads, length = x.flatten(0, 1).unflatten(-1, (2, -1)), x.size(1)
        offsets = torch.arange(3, dtype=torch.int32) * length
        attended = leanops.varlen_attention(
            heads, heads.flip(-1), heads, offsets, offsets, length, length, 0.3, True, window=(2, 0), scale=0.4
        )
        target = torch.arange(length).expand(x.size(0), -1)
        loss = leanops.linear_cross_entropy(
            x,
            self.weight,
            target,
            self.bias,
            ignore_index=2,
            reduction="none",
            label_smoothing=0.1,
            scale=0.5,
            softcap=3.0,
        )
        return torch.cat([attended.reshape(x.shape), loss.unsqueeze(-1)], -1)


def write_programs(path, model_class, scripted=False):
    torch.manual_seed(0)
    model, x = model_class(), batch(rows=2)
    save_without_stack_traces(torch.export.export(model, (x,)), path)
    if scripted:
        save_without_source_paths(torch.jit.script(model), path.with_name("scripted_ops.pt"))
    torch.save({"input": x, "output": seeded_call(model, x)}, path.with_name("program_expected.pt"))


def write_fused_programs(path):
    """A converted decoder, traced and exported with its fused ops, and the stock model's output at another shape."""
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1}
            config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, use_cache=False)
            self.model = transformers.LlamaForCausalLM(config)

        def forward(self, tokens):
            return self.model(tokens, attention_mask=tokens > 0).logits

    torch.manual_seed(0)
    model, example, tokens = Logits().eval(), torch.randint(11, (2, 5)), torch.randint(11, (3, 7))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    torch.save({"input": tokens, "output": seeded_call(model, tokens)}, path.with_name("fused_expected.pt"))
    leanops.convert(model)
    with leanops.fused_tracing():
        save_without_source_paths(torch.jit.trace(model, example), path)
        program = torch.export.export(model, (example,), dynamic_shapes=[[torch.export.Dim.DYNAMIC] * 2])
    save_without_stack_traces(program, path.with_name("fused_exported.pt2"))


def write_rare_models(path):
    """For each variant, a pickle and the output that it must give."""
    models = {variant: rare_models.converted(variant) for variant in ("plain", "portable", "sharded")}
    torch.save({name: (pickle.dumps(model), rare_models.seeded_output(model)) for name, model in models.items()}, path)


def write_model_with_flags(path):
    """The pickle of a decoder with both flags, a ragged batch, and the stock model's loss on it."""
    from padded_batches import real_positions  # It needs transformers.

    torch.manual_seed(0)
    model = stored_models.further_rows()["llama"].stock(0.0, dtype=torch.float32)
    model.config.use_cache = False
    tokens, is_real = torch.randint(model.config.vocab_size, (3, 9)), real_positions((9, 2, 5))
    inputs = {"input_ids": tokens, "attention_mask": is_real.long(), "labels": tokens.where(is_real, -100)}
    loss = model(**inputs).loss.detach()
    torch.save((pickle.dumps(leanops.convert(model, skip_padding=True, lazy_logits=True)), inputs, loss), path)


# What each release added, by the first file that a writer makes.
RELEASES = {
    "0.1.0": {
        "scripted_modules.pt": write_modules,
        "converted_models.tar.xz": write_converted_models,
        "exported.pt2": lambda path: write_programs(path, StatelessModules),
    },
    "0.2.0": {
        "converted_models.tar.xz": write_converted_models,
        "rare_models.pt": write_rare_models,
        "exported.pt2": lambda path: write_programs(path, TransformerOps, scripted=True),
    },
    "0.3.0": {
        "converted_models.tar.xz": write_converted_models,
        "rare_models.pt": write_rare_models,
        "model_with_flags.pt": write_model_with_flags,
        "exported.pt2": lambda path: write_programs(path, RaggedOps, scripted=True),
        "fused_traced.pt": write_fused_programs,
    },
}


def main(version=leanops.__version__):
    folder = FIXTURES / version
    folder.mkdir(exist_ok=True)
    for name, write in RELEASES[version].items():
        if not (folder / name).exists():
            write(folder / name)


if __name__ == "__main__":
    main(*sys.argv[1:])
