#include <ATen/Parallel.h>

#include "ops/common/rows.h"
#include "ops/cpu/levels.h"
#include "ops/cpu/runs.h"
#include "ops/math/rotary.h"
#include "ops/rotary/args.h"

namespace leanops::cpu::CPU_CAPABILITY {
namespace {

/// Where the rows of [batch, heads, L, channels] start.
struct HeadStrides {
  explicit HeadStrides(const at::Tensor& tensor)
      : batch(stride_at(tensor, -4)), head(stride_at(tensor, -3)), position(stride_at(tensor, -2)) {}

  int64_t offset(int64_t b, int64_t h, int64_t p) const { return b * batch + h * head + p * position; }

  int64_t batch, head, position;
};

/// Holds one row in the compute type, with room for whole vectors after it.
template <class T>
class PairedRow {
 public:
  using V = Vec<T>;

  PairedRow(int64_t width, int64_t pairs, bool interleaved)
      : values_(width + 2 * V::size()), pairs_(pairs), interleaved_(interleaved) {}

  T* data() { return values_.data(); }

  LEANOPS_INLINE math::Pairs<V> load(int64_t pair) const {
    const T* row = values_.data();
    if (!interleaved_) return {V::loadu(row + pair), V::loadu(row + pairs_ + pair)};
    const auto apart = at::vec::deinterleave2(V::loadu(row + 2 * pair), V::loadu(row + 2 * pair + V::size()));
    return {apart.first, apart.second};
  }

  LEANOPS_INLINE void store(int64_t pair, const math::Pairs<V>& values) {
    const int count = static_cast<int>(std::min<int64_t>(pairs_ - pair, V::size()));
    if (!interleaved_) {
      values.first.store(data() + pair, count);
      values.second.store(data() + pairs_ + pair, count);
      return;
    }
    const auto joined = at::vec::interleave2(values.first, values.second);
    joined.first.store(data() + 2 * pair, std::min<int>(2 * count, V::size()));
    if (2 * count > V::size()) joined.second.store(data() + 2 * pair + V::size(), 2 * count - V::size());
  }

 private:
  std::vector<T> values_;
  int64_t pairs_;
  bool interleaved_;
};

template <class T>
void rotate_heads(const ops::rotary::Args& args, const at::Tensor& input, const at::Tensor& output) {
  if (input.numel() == 0) return;
  const int64_t heads = size_at(input, -3), length = input.size(-2), width = input.size(-1);
  const int64_t pairs = args.cos.size(-1) / 2;
  const HeadStrides in_at(input), out_at(output), cos_at(args.cos), sin_at(args.sin);
  const Runs in(input), all_cos(args.cos), all_sin(args.sin);
  const Target out(output);
  // Rows go in memory order. Where heads are innermost, they share one reading of cos and sin.
  const int64_t together = out_at.head < out_at.position ? heads : 1, apart = heads / together;
  const int64_t groups = size_at(input, -4) * apart * length;
  at::parallel_for(0, groups, divide_up(kGrain, together * width), [&](int64_t begin, int64_t end) {
    PairedRow<T> x(width, pairs, args.interleaved), cos = x, sin = x;
    for (int64_t group = begin; group < end; ++group) {
      const int64_t p = group % length, first_head = group / length % apart, b = group / length / apart;
      all_cos.read(pairs ? cos_at.offset(b, 0, p) : 0, cos.data(), 2 * pairs);
      all_sin.read(pairs ? sin_at.offset(b, 0, p) : 0, sin.data(), 2 * pairs);
      for (int64_t h = first_head; h < first_head + together; ++h) {
        in.read(in_at.offset(b, h, p), x.data(), width);
        for (int64_t pair = 0; pair < pairs; pair += Vec<T>::size()) {
          const auto sines = args.transposed ? math::transposed_sines(sin.load(pair)) : sin.load(pair);
          x.store(pair, math::apply_rope<VecMath>(x.load(pair), cos.load(pair), sines));
        }
        out.write(out_at.offset(b, h, p), x.data(), width);
      }
    }
  });
}

void run_rotary(const ops::rotary::Args& args, const ops::rotary::Args::Result& out) {
  const bool in_double = compute_dtype(args.query, args.key, args.cos, args.sin) == at::kDouble;
  const auto rotate = in_double ? rotate_heads<double> : rotate_heads<float>;
  rotate(args, args.query, std::get<0>(out));
  rotate(args, args.key, std::get<1>(out));
}

}  // namespace
}  // namespace leanops::cpu::CPU_CAPABILITY

namespace leanops::cpu {

template <>
void run_at<kLevel>(const ops::rotary::Args& args, const ops::rotary::Args::Result& out) {
  CPU_CAPABILITY::run_rotary(args, out);
}

}  // namespace leanops::cpu
