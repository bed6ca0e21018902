// `torch.classes.leanops._Layer`: the settings of a converted Python layer, which each call gives its tensors.

#include <torch/custom_class.h>

#include "ops/plan/description.h"
#include "ops/transformer_layer/layer.h"

namespace leanops::ops::transformer_layer {
namespace {

constexpr const char* kOp = "convert";

struct SublayerSettings {
  double eps;
  Dropout inner, last;
  int64_t heads;
  bool is_causal;

  auto fields() { return std::tuple_cat(std::tie(eps), inner.fields(), last.fields(), std::tie(heads, is_causal)); }
};

struct DescribedLayer : torch::CustomClassHolder {
  DescribedLayer(const c10::IValue& described, const std::string& activation, bool batch_first, bool norm_first)
      : activation(checked_activation(kOp, activation)), batch_first(batch_first), norm_first(norm_first) {
    for (const c10::IValue& each : described.toTupleRef().elements()) {
      sublayers.push_back(plan::described<SublayerSettings>(each.toTupleRef().elements()));
    }
    LEANOPS_CHECK_VALUE(sublayers.size() == 2 || sublayers.size() == 3, kOp, "a layer has 2 or 3 sublayers, but got ",
                        sublayers.size());
  }

  /// For each sublayer, `tensors` has the weight and bias of its first GEMM, of its last, and of its norm. An
  /// attention's mask and padding follow its own. `packings` is empty, or has the tables of each attention's `Packing`.
  at::Tensor run(const at::Tensor& x, const OptionalTensor& memory, const c10::List<OptionalTensor>& tensors,
                 int64_t saving, const std::vector<std::vector<at::Tensor>>& packings) {
    LEANOPS_CHECK_VALUE(tensors.size() == 8 * sublayers.size() - 2 && memory.has_value() == (sublayers.size() == 3),
                        kOp, "a layer of ", sublayers.size(), " sublayers got ", tensors.size(), " tensors");
    size_t position = 0;
    const auto next = [&] { return tensors.get(position++); };
    // Braces evaluate their entries in order.
    const auto affine = [&] { return Affine{or_undefined(next()), next()}; };
    const auto sublayer = [&](const SublayerSettings& own) {
      return Sublayer{affine(), own.last, LayerNorm{affine(), own.eps}};
    };
    const auto attention = [&](const SublayerSettings& own) {
      const Affine in = affine();
      return Attention{sublayer(own), in, own.heads, own.inner, next(), next(), own.is_causal};
    };
    Layer layer{kOp, attention(sublayers[0]), {}, {}, batch_first, norm_first, plan::checked_saving(saving)};
    if (memory) layer.cross_attention = attention(sublayers[1]);
    for (size_t i = 0; i < packings.size(); ++i) {
      const std::vector<at::Tensor>& tables = packings[i];
      LEANOPS_CHECK_VALUE(tables.size() == 4 && i + 1 < sublayers.size(), kOp,
                          "each attention may have a packing of 4 tables, but got ", tables.size());
      (i == 0 ? layer.self_attention : *layer.cross_attention).packing = {tables[0], tables[1], tables[2], tables[3]};
    }
    const Affine in = affine();
    layer.feed_forward = {sublayer(sublayers.back()), in, activation, {}, sublayers.back().inner};
    return transformer_layer::run(layer, x, memory);
  }

  std::vector<SublayerSettings> sublayers;
  Activation activation;
  bool batch_first, norm_first;
};

[[maybe_unused]] const auto layer_class = torch::class_<DescribedLayer>("leanops", "_Layer")
                                              .def(torch::init<c10::IValue, std::string, bool, bool>())
                                              .def("run", &DescribedLayer::run);

}  // namespace
}  // namespace leanops::ops::transformer_layer
