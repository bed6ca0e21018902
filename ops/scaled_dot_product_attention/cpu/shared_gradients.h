#pragma once

// Gradients that several heads add to. They add in a fixed order, so no bit depends on the number of threads.

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <map>

#include "ops/scaled_dot_product_attention/cpu/matrices.h"

namespace leanops::cpu::CPU_CAPABILITY {

/// Overwrites the first part. ATen's sum may choose its order by the number of threads.
inline void sum_in_order(const at::Tensor& total, const at::Tensor& parts, int64_t dim) {
  const at::Tensor first = parts.select(dim, 0);
  for (int64_t part = 1; part < parts.size(dim); ++part) first.add_(parts.select(dim, part));
  total.copy_(first);
}

/// The gradient of key or value. If query heads share its heads, each of them writes a part of its own.
class GroupedGradient {
 public:
  GroupedGradient(const at::Tensor& gradient, const at::Tensor& query, at::ScalarType dtype)
      : gradient_(gradient), parts_(gradient) {
    if (!gradient.defined() || gradient.size(-3) == query.size(-3)) return;
    at::DimVector shape(gradient.sizes());
    shape.end()[-3] = query.size(-3);
    parts_ = at::empty(shape, gradient.options().dtype(dtype));
  }

  const at::Tensor& parts() const { return parts_; }

  void finish() const {
    if (!parts_.is_same(gradient_)) sum_in_order(gradient_, parts_.unflatten(-3, {gradient_.size(-3), -1}), -3);
  }

 private:
  at::Tensor gradient_, parts_;
};

/// The gradient of attn_mask, which decides who does which heads: those that add to one matrix must take turns. A mask
/// of few matrices gets several partial sums, so that there is still work for many threads.
class MaskGradient {
 public:
  struct Task {
    std::vector<int64_t> heads;
    Heads sums;
  };

  MaskGradient(const at::Tensor& gradient, at::IntArrayRef weights_shape, int64_t heads, at::ScalarType dtype)
      : gradient_(gradient) {
    if (!gradient.defined()) {
      for (int64_t head = 0; head < heads; ++head) tasks_.push_back({{head}, Heads(gradient, weights_shape)});
      return;
    }
    const int64_t matrices = gradient.numel() / (gradient.size(-2) * gradient.size(-1));
    const int64_t parts = std::clamp<int64_t>(kEnoughTasks / matrices, 1, heads / matrices);
    at::DimVector shape(gradient.sizes());
    shape.insert(shape.begin(), parts);
    parts_ = at::zeros(shape, gradient.options().dtype(dtype));
    const Heads first_part(parts_[0], weights_shape);
    std::map<int64_t, std::vector<int64_t>> heads_at;
    for (int64_t head = 0; head < heads; ++head) heads_at[first_part.offset_of(head)].push_back(head);
    for (const auto& [offset, sharers] : heads_at) {
      for (int64_t part = 0; part < parts; ++part) {
        const auto start_of = [&, &all = sharers](int64_t number) {
          return all.begin() + heads / matrices * number / parts;
        };
        tasks_.push_back({{start_of(part), start_of(part + 1)}, Heads(parts_[part], weights_shape)});
      }
    }
  }

  const std::vector<Task>& tasks() const { return tasks_; }

  void finish() const {
    if (gradient_.defined()) sum_in_order(gradient_, parts_, 0);
  }

 private:
  static constexpr int64_t kEnoughTasks = 16;

  at::Tensor gradient_, parts_;
  std::vector<Task> tasks_;
};

}  // namespace leanops::cpu::CPU_CAPABILITY
