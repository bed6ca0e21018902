"""The rows of both tables, in the two forms that tests of torch's features need: one at a time, or as one model."""

import torch
from torch.export import Dim
from torch.utils._pytree import tree_map

import leanops
from agreement import gradients, leaves, random_like, step
from module_table import MODULES, SHAPE, batch
from op_table import MAIN, ROWS, named

# A cuDNN state lies outside torch's generators. test_cudnn_dropout.py covers what it refuses.
STATELESS_MODULES = [row for row in MODULES if getattr(row.build().layer, "state", None) is None]
# For tracing, which is slow: each kernel, and each op at least once.
_FIRST_OF_EACH_OP = {row.op: row for row in reversed(ROWS)}.values()
SPREAD = [row for row in ROWS if row in (*MAIN, *_FIRST_OF_EACH_OP, *named("dropout_shared"))]
# Probing the C++ compiler for vectors, and optimising, would take most of a compilation's time.
QUICK_INDUCTOR = {
    "cpp.vec_isa_ok": False,
    "cpp_cache_precompile_headers": False,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}


class ModuleCall:
    """A module's row, called as an op's row is: its parameters are inputs too."""

    def __init__(self, row):
        self.model = row.build()
        self.name, self.drops, self.takes_key = f"nn.{row.name}", row.mask is not None, row.mask == "key"
        self.elementwise = row.mask_shape == SHAPE
        self.parameters = dict(self.model.named_parameters())

    def __repr__(self):
        return self.name

    def __call__(self, x, *parameters):
        return (torch.func.functional_call(self.model, dict(zip(self.parameters, parameters, strict=True)), x),)

    def with_factors_in(self, dtype, inputs):
        return inputs if self.elementwise else [tensor.to(dtype) for tensor in inputs]

    def sample(self, *, device="cpu", dtype=torch.float32):
        return tuple(tensor.detach().to(device, dtype, copy=True) for tensor in (batch(), *self.parameters.values()))


CALLS = [*ROWS, *map(ModuleCall, STATELESS_MODULES)]
WITHOUT_CUDNN = [row for row in CALLS if row.takes_key or not row.drops]


def is_portable(row):
    return isinstance(row, ModuleCall) and getattr(row.model.layer, "portable", False)


def seeded(call, *arguments, **options):
    """The result of a call, always from the same random state."""
    torch.manual_seed(3)
    return call(*arguments, **options)


def seeded_step(call, inputs):
    """Outputs and gradients, then the next keys, which show where the generators were left."""
    return (*seeded(step, call, inputs), leanops.new_key(), leanops.new_key(inputs[0].device))


class SideBySide(torch.nn.Module):
    """Rows on independent branches, so that one compilation serves them all. Inputs and outputs go by row name."""

    def __init__(self, ops=(), modules=(), device="cpu"):
        super().__init__()
        self.ops, self.device = list(ops), device
        self.layers = torch.nn.ModuleDict({f"nn_{row.name}": row.build(device) for row in modules})

    def forward(self, inputs):
        outputs = [(row.name, row(*inputs[row.name])) for row in self.ops]
        outputs += [(name, (layer(*inputs[name]),)) for name, layer in self.layers.items()]
        # Last first, which invites a compiler to run the branches in another order.
        return dict(reversed(outputs))

    def sample(self, scale=1):
        """Inputs, with `scale` times the usual length in every dimension of an op's and in a module's batch."""
        inputs = {row.name: row.sample([scale * size for size in row.shape], device=self.device) for row in self.ops}
        return inputs | {name: (batch(self.device, scale * SHAPE[0]),) for name in self.layers}

    def step(self, form, scale=1, seed=0):
        """`seeded_step` of `form`, which is this model or one made from it, by name."""
        inputs = {name: leaves(tensors) for name, tensors in self.sample(scale).items()}
        torch.manual_seed(seed)
        results = form(inputs)
        outputs = [output for name in inputs for output in results[name]]
        tunable = {f"{name}[{i}]": tensor for name in inputs for i, tensor in enumerate(inputs[name])}
        tunable |= {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
        grads = gradients(outputs, tunable.values(), random_like(outputs))
        return {
            **results,
            "gradients": dict(zip(tunable, grads, strict=True)),
            "next keys": (leanops.new_key(), leanops.new_key(self.device)),
        }

    def exported(self, *, dynamic=False, **options):
        inputs = self.sample(scale=2)
        shapes = (tree_map(lambda tensor: [Dim.AUTO] * tensor.dim(), inputs),) if dynamic else None
        return torch.export.export(self, (inputs,), dynamic_shapes=shapes, **options)

    @torch.no_grad()
    def package(self, path):
        """Compiles the model with AOTInductor, for any size, and returns the package's path."""
        program = self.exported(dynamic=True)
        return torch._inductor.aoti_compile_and_package(
            program, package_path=str(path), inductor_configs=QUICK_INDUCTOR
        )
