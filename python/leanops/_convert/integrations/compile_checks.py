"""Which of transformers' functions may ask `is_compiling()` inside a graph, where Dynamo answers True.

Its other branches on that skip a check of the input, a warning or a cache, and so are not captured. Nor are PEFT's.
"""

from leanops._convert.capture.integration import INTEGRATIONS, Integration

_FEATURE_TESTS = "transformers.utils.import_utils"
"""Its `is_` functions tell which packages and versions there are, and cache the answer."""
_ASK = ("is_torchdynamo_compiling", "is_torchdynamo_exporting", "is_tracing", "is_fake_tensor")
_CHOOSE_BETWEEN_EQUALS = {
    ("transformers.integrations.moe", "_can_use_grouped_mm"),
    ("transformers.utils.generic", "_register_model_output_pytree_node"),
}


class CompileChecks(Integration):
    """Sorts transformers' functions by what they do with the answer."""

    def trusts(self, module: str, function: str) -> bool:
        """True for a test of a feature, and for a choice between kernels that compute the same."""
        return (module == _FEATURE_TESTS and function.startswith("is_")) or (module, function) in _CHOOSE_BETWEEN_EQUALS

    def asks_if_compiling(self, module: str, function: str) -> bool:
        """True for transformers' own spellings of the question."""
        return module == _FEATURE_TESTS and function in _ASK


INTEGRATIONS.append(CompileChecks())
