#pragma once

// From a call's tensors to the flash kernels' arguments.

#include <ATen/ops/empty.h>

#include "ops/cuda/call.h"
#include "ops/scaled_dot_product_attention/args.h"
#include "ops/scaled_dot_product_attention/cuda/launch.h"

namespace leanops::cuda::attention {

/// Which of the call's dimensions the kernels see as leading: those of the batch that are not 1, then the heads.
class LeadingDims {
 public:
  explicit LeadingDims(at::IntArrayRef weights_shape) {
    int next = kLeading;
    for (auto dim = static_cast<int64_t>(weights_shape.size()) - 3; dim >= 0; --dim) {
      if (next < kLeading && weights_shape[dim] == 1) continue;
      if (--next >= 0) dims_[next] = dim;
    }
    are_few_ = next >= 0;
  }

  bool are_few() const { return are_few_; }

  void sizes_of(at::IntArrayRef shape, int (&sizes)[kLeading]) const {
    for (int d = 0; d < kLeading; ++d) sizes[d] = dims_[d] < 0 ? 1 : static_cast<int>(shape[dims_[d]]);
  }

  Strides strides_of(at::IntArrayRef sizes, at::IntArrayRef strides) const {
    const auto along = [&](int64_t dim) { return dim < 0 || sizes[dim] == 1 ? 0 : strides[dim]; };
    const auto rank = static_cast<int64_t>(sizes.size());
    return {{along(dims_[0]), along(dims_[1]), along(dims_[2])}, along(rank - 2), along(rank - 1)};
  }

  Matrices matrices_of(const at::Tensor& tensor) const {
    if (!tensor.defined()) return {};
    return {const_cast<void*>(tensor.const_data_ptr()), strides_of(tensor.sizes(), tensor.strides())};
  }

 private:
  int64_t dims_[kLeading] = {-1, -1, -1};
  bool are_few_;
};

/// Whether every step but along a row is whole vectors.
inline bool steps_by_vectors(const Strides& strides) {
  return (strides.leading[0] | strides.leading[1] | strides.leading[2] | strides.row) % kVecSize == 0;
}

/// All that the launches of one pass need. Forward leaves backward's part empty.
struct Pass {
  BackwardProblem problem;
  BoolMask mask;
  BiasSums bias_sums;
};

inline void list_pointers(Packing& packing, Pointers& list) {
  list(packing.offsets, packing.starts);
}

inline void list_pointers(Pass& pass, Pointers& list) {
  BackwardProblem& problem = pass.problem;
  list(problem.query.data, problem.key.data, problem.value.data, problem.output.data, problem.logsumexp);
  list(problem.bias.data, static_cast<KeyArgs&>(problem.dropout), pass.mask.matrices.data, pass.bias_sums.buffer);
  list(problem.grad.data, problem.grad_query.data, problem.grad_key.data, problem.grad_value.data);
  list(problem.packed_queries, problem.packed_keys);
}

/// Gathers the arguments of one pass, and keeps alive the copies that it had to make.
class ProblemMaker {
 public:
  explicit ProblemMaker(const ops::attention::Args& args)
      : args_(args), shape_(C10_AS_INTARRAYREF_SLOW(args.weights_shape())), call_(args.query), dims_(shape_) {}

  const LeadingDims& dims() const { return dims_; }

  /// Fills in all that both passes have, but the output and the logsumexp.
  Pass describe() {
    Pass pass{};
    Problem& problem = pass.problem;
    const at::Tensor &query = args_.query, &key = args_.key;
    problem.dtype = dtype_of(query);
    dims_.sizes_of(shape_, problem.leading);
    problem.queries = static_cast<int>(shape_.end()[-2]);
    problem.keys = static_cast<int>(shape_.back());
    problem.width = static_cast<int>(query.size(-1));
    problem.value_width = static_cast<int>(args_.value.size(-1));
    problem.heads_per_key = static_cast<int>(query.size(-3) / key.size(-3));
    problem.is_causal = args_.is_causal;
    problem.scale = static_cast<float>(args_.scale());
    problem.blind_output = args_.masking.is_decomposed ? NAN : 0;
    problem.query = input(query);
    problem.key = input(key);
    problem.value = input(args_.value);
    if (args_.attn_mask && args_.attn_mask->is_floating_point()) problem.bias = bias(without_repeats(*args_.attn_mask));
    problem.dropout = dropout();
    problem.packed_queries = packing(args_.sequences.queries, query);
    problem.packed_keys = packing(args_.sequences.keys, key);
    const auto reach = [](std::optional<int64_t> given) {
      return static_cast<int>(std::min<int64_t>(given.value_or(kLongest), kLongest));
    };
    problem.window = {reach(args_.masking.sliding.left), reach(args_.masking.sliding.right)};
    if (const OptionalTensor& given = bool_mask_of(args_)) {
      const at::Tensor mask = without_repeats(*given);
      pass.mask = {dims_.matrices_of(mask), {}, static_cast<int>(mask.size(-2)), static_cast<int>(mask.size(-1))};
      dims_.sizes_of(mask.sizes(), pass.mask.leading);
      problem.block_mask.fills = args_.masking.fill.has_value();
      problem.block_mask.fill = static_cast<float>(args_.masking.fill.value_or(0));
    }
    return pass;
  }

  Matrices input(const at::Tensor& tensor) {
    if (const Matrices given = dims_.matrices_of(tensor); is_vectorized(given)) return given;
    return dims_.matrices_of(copies_.emplace_back(vectorized_like(tensor).copy_(tensor)));
  }

  /// If the kernels cannot write it as it lies, they write a stand-in that `launch` copies over.
  Matrices output(const at::Tensor& tensor) {
    if (const Matrices given = dims_.matrices_of(tensor); !given.data || is_vectorized(given)) return given;
    return dims_.matrices_of(stand_ins_.emplace_back(tensor, vectorized_like(tensor)).second);
  }

  void launch(void (*launcher)(const Pass&, const Launch&), const Pass& pass) {
    call_.launch(launcher, pass);
    for (const auto& [tensor, stand_in] : stand_ins_) tensor.copy_(stand_in);
  }

 private:
  static bool is_vectorized(const Matrices& matrices) {
    return reinterpret_cast<uintptr_t>(matrices.data) % 16 == 0 && matrices.strides.column == 1 &&
           matrices.strides.row <= INT32_MAX && steps_by_vectors(matrices.strides);
  }

  static at::Tensor vectorized_like(const at::Tensor& tensor) {
    at::DimVector padded(tensor.sizes());
    padded.back() = divide_up(padded.back(), kVecSize) * kVecSize;
    const at::Tensor rows = at::empty(padded, tensor.options());
    return padded.back() == tensor.size(-1) ? rows : rows.narrow(-1, 0, tensor.size(-1));
  }

  /// Undoes `expand`.
  static at::Tensor without_repeats(at::Tensor mask) {
    for (int64_t dim = 0; dim < mask.dim(); ++dim) {
      if (mask.stride(dim) == 0 && mask.size(dim) > 1) mask = mask.narrow(dim, 0, 1);
    }
    return mask;
  }

  Bias bias(const at::Tensor& mask) {
    // A float32 bias is read where it lies, more slowly, and loses no digit.
    const bool is_staged = mask.scalar_type() == args_.query.scalar_type() && mask.size(-1) > 1;
    return {is_staged ? input(mask) : dims_.matrices_of(mask), dtype_of(mask), is_staged,
            args_.masking.rounds_sum_with(mask)};
  }

  Packing packing(const ops::attention::Packing& given, const at::Tensor& operand) {
    const auto entries = [&](const OptionalTensor& vector) {
      return vector ? copies_.emplace_back(vector->contiguous()).const_data_ptr<int32_t>() : nullptr;
    };
    return {entries(given.offsets), entries(given.starts), static_cast<int>(operand.size(-2))};
  }

  Dropout dropout() {
    const Mask& mask = args_.mask;
    const std::vector<c10::SymInt> symbolic_map = explicit_index_map(mask.index_map, c10::fromIntArrayRefSlow(shape_));
    const at::IntArrayRef index_map = C10_AS_INTARRAYREF_SLOW(symbolic_map);
    const Strides index = dims_.strides_of(shape_, index_map);
    return {call_.key(mask),
            nullptr,
            mask.drops(),
            !steps_by_vectors(index) || index_map.back() % kVecSize != 0,
            index,
            index_map.back(),
            static_cast<float>(math::scale_of(mask.p)),
            static_cast<float>(1 - mask.p)};
  }

  const ops::attention::Args& args_;
  at::DimVector shape_;  // of the weights
  Call call_;
  LeadingDims dims_;
  c10::SmallVector<at::Tensor, 4> copies_;
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 1> stand_ins_;
};

}  // namespace leanops::cuda::attention
