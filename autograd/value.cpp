#include <numeric>

#include "autograd/function.h"
#include "ops/value/args.h"

namespace leanops::autograd {

struct Value : Function<Value, ops::value::Args> {
  static constexpr bool is_traceable = true;

  struct Saved {
    int64_t batch_dims;

    auto fields() { return std::tie(batch_dims); }
  };

  static Saved saved(const Args& args, const at::Tensor& /*y*/) {
    return {static_cast<int64_t>(args.batch_shape.size())};
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted) {
    if (!wanted[0]) return {};
    std::vector<int64_t> batch_dims(saved.batch_dims);
    std::iota(batch_dims.begin(), batch_dims.end(), 0);
    at::Tensor grad = grads[0];
    // To `sum`, no dimensions means all of them.
    if (!batch_dims.empty())
      grad = grad.sum(at::IntArrayRef(batch_dims), /*keepdim=*/false, compute_dtype(wanted[0], grad));
    return {grad.to(*wanted[0])};
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  differentiate<Value::Args, Value::record>(library);
}

}  // namespace leanops::autograd
