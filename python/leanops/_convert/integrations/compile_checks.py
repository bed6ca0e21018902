"""Which of transformers' functions may ask `is_compiling()` inside a graph, where Dynamo answers True.

Its other branches on that skip a check of the input, a warning or a cache, and so are not captured. Nor are PEFT's.
"""

from leanops._convert.capture.integration import INTEGRATIONS, Integration

_FEATURE_TESTS = "transformers.utils.import_utils"
"""Its `is_` functions tell which packages and versions there are, and cache the answer."""
_GQA_CHOICE = ("transformers.integrations.sdpa_attention", "use_gqa_in_sdpa")
"""It may read the environment, to choose between two ways of computing the same attention."""
_ASK = ("is_torchdynamo_compiling", "is_torchdynamo_exporting", "is_tracing", "is_fake_tensor")


class CompileChecks(Integration):
    """Sorts transformers' functions by what they do with the answer."""

    def trusts(self, module: str, function: str) -> bool:
        """True for a test of a feature, and for the package `kernels`, which wraps attention if it is installed."""
        if (module, function) == _GQA_CHOICE:
            return True
        return (module == _FEATURE_TESTS and function.startswith("is_")) or module.startswith("kernels.")

    def asks_if_compiling(self, module: str, function: str) -> bool:
        """True for transformers' own spellings of the question."""
        return module == _FEATURE_TESTS and function in _ASK

    def may_ask_if_compiling(self, module: str, function: str) -> bool:
        """True where the answer chooses between kernels that compute the same, or skips a registration."""
        return module.startswith("transformers.integrations.") or function == "_register_model_output_pytree_node"


INTEGRATIONS.append(CompileChecks())
