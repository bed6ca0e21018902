#include "ops/packing/packing.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/llvmMathExtras.h>

#include "ops/common/checks.h"
#include "ops/common/private_op.h"
#include "ops/packing/take_rows.h"

namespace leanops::ops::packing {
namespace {

constexpr int64_t kMaskRank = 4;
/// Beside a key whose bias is above `kSeen`, one at or below `kHidden` has a weight of exactly 0. The usual -10000 is
/// -9984 in bfloat16.
constexpr double kHidden = -9000, kSeen = -4000;

/// Gives it the weights' rank, and undoes `expand`.
at::Tensor compact(at::Tensor mask) {
  while (mask.dim() < kMaskRank) mask = mask.unsqueeze(0);
  for (int64_t dim = 0; dim < kMaskRank; ++dim) {
    if (mask.stride(dim) == 0 && mask.size(dim) > 1) mask = mask.narrow(dim, 0, 1);
  }
  return mask.detach();
}

/// The keys that some query sees, and the queries that see only a finite fill, and so read every key.
std::pair<at::Tensor, at::Tensor> seen_and_blind(const Visibility& visibility, int64_t length) {
  at::Tensor bias, visible;
  for (const OptionalTensor& given : {visibility.mask, visibility.padding}) {
    if (!given) continue;
    const at::Tensor mask = compact(*given);
    if (mask.is_floating_point()) {
      bias = mask;
    } else {
      visible = visible.defined() ? visible.logical_and(mask) : mask;
    }
  }
  if (visibility.is_causal && visibility.is_self) {
    const at::Tensor earlier =
        at::ones({1, 1, length, length}, (bias.defined() ? bias : visible).options().dtype(at::kBool)).tril_();
    visible = visible.defined() ? visible.logical_and(earlier) : earlier;
  }
  if (!bias.defined()) {
    const at::Tensor seen = visible.any({1, 2});
    return {seen, visibility.has_fill ? visible.any(3).all(1).logical_not() : seen.new_zeros({1, 1})};
  }
  if (visible.defined()) bias = bias.where(visible, visibility.has_fill ? kHidden : -HUGE_VAL);
  const at::Tensor highest = bias.amax(3);
  return {bias.amax({1, 2}).le(kHidden).logical_not(), highest.le(kSeen).logical_and(highest.gt(-INFINITY)).any(1)};
}

/// Rounds up by a few percent on a GPU, so that the choices of GEMM kernels and the replays are used again.
int64_t rounded_count(int64_t real, int64_t most, at::Device device) {
  if (device.is_cpu()) return real;
  const int64_t step = std::max<int64_t>(static_cast<int64_t>(c10::llvm::PowerOf2Ceil(real)) / 32, 8);
  return std::min((real + step - 1) / step * step, most);
}

at::Tensor spans_op(const OptionalTensor& mask, const OptionalTensor& padding, bool is_causal, bool has_fill,
                    bool is_self, int64_t batch, int64_t length) {
  return real_spans({mask, padding, is_causal, has_fill, is_self}, batch, length);
}

std::tuple<std::vector<at::Tensor>, bool> packing_op(const at::Tensor& spans, int64_t length, bool batch_first,
                                                     at::Device device) {
  const Packing packing = Packing::of(spans, length, batch_first, device);
  return {{packing.padded_rows, packing.packed_rows, packing.offsets, packing.starts}, packing.is_worthwhile()};
}

}  // namespace

at::Tensor real_spans(const Visibility& visibility, int64_t batch, int64_t length) {
  at::Tensor result = at::empty({batch, 2}, at::kLong);
  auto spans = result.accessor<int64_t, 2>();
  for (int64_t row = 0; row < batch; ++row) spans[row][0] = 0, spans[row][1] = length;
  if ((!visibility.mask && !visibility.padding) || batch == 0 || length == 0) return result;

  auto [seen, blind] = seen_and_blind(visibility, length);
  if (!visibility.is_self) blind = blind.any(1, /*keepdim=*/true);
  const at::Tensor both = at::stack({seen.expand({batch, length}), blind.expand({batch, length})}).cpu().contiguous();
  for (int64_t row = 0; row < batch; ++row) {
    const bool* is_seen = both.const_data_ptr<bool>() + row * length;
    const bool* is_blind = is_seen + batch * length;
    // In a causal model, the last pad before a text predicts its first token.
    const int64_t start = std::max<int64_t>(std::find(is_seen, is_seen + length, true) - is_seen - 1, 0);
    int64_t end = length;
    while (end > 0 && !is_seen[end - 1]) --end;
    if (end == 0 || std::find(is_blind + start, is_blind + end, true) != is_blind + end) continue;
    spans[row][0] = start, spans[row][1] = end;
  }
  return result;
}

Packing Packing::of(const at::Tensor& spans, int64_t length, bool batch_first, at::Device device) {
  LEANOPS_CHECK_VALUE(spans.is_cpu() && spans.scalar_type() == at::kLong && spans.dim() == 2 && spans.size(1) == 2, kOp,
                      "spans must be int64 [batch, 2] on the CPU, but got ", spans.sizes());
  const int64_t batch = spans.size(0);
  LEANOPS_CHECK_VALUE(length >= 0 && length <= INT32_MAX / std::max<int64_t>(batch, 1), kOp,
                      "a batch must have fewer than 2^31 positions, but got ", batch, " x ", length);
  const auto span = spans.accessor<int64_t, 2>();
  int64_t real = 0;
  for (int64_t row = 0; row < batch; ++row) {
    LEANOPS_CHECK_VALUE(0 <= span[row][0] && span[row][0] <= span[row][1] && span[row][1] <= length, kOp,
                        "a span must lie within the length, ", length, ", but got ", span[row][0], " to ",
                        span[row][1]);
    real += span[row][1] - span[row][0];
  }
  const int64_t count = rounded_count(real, batch * length, device);

  // One copy takes all four to the device. Each starts at a multiple of 16 bytes.
  const std::array sizes{count, batch * length, batch + 1, batch};
  std::array<int64_t, sizes.size() + 1> places{};
  for (size_t i = 0; i < sizes.size(); ++i) places[i + 1] = places[i] + (sizes[i] + 3) / 4 * 4;
  const c10::InferenceMode for_backward_too(false);
  const at::Tensor tables = at::full({places.back()}, -1, at::kInt);
  const auto table = [&](size_t i) { return tables.mutable_data_ptr<int32_t>() + places[i]; };
  int32_t *padded_rows = table(0), *packed_rows = table(1), *offsets = table(2), *starts = table(3);
  int64_t fillers = count - real, next = 0;
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t start = span[row][0], end = span[row][1];
    const int64_t after = std::min(fillers, length - end), before = std::min(fillers - after, start);
    fillers -= after + before;
    offsets[row] = static_cast<int32_t>(next);
    starts[row] = static_cast<int32_t>(start - before);
    next += before;
    for (int64_t position = start; position < end; ++position, ++next) {
      const int64_t place = batch_first ? row * length + position : position * batch + row;
      padded_rows[next] = static_cast<int32_t>(place);
      packed_rows[place] = static_cast<int32_t>(next);
    }
    next += after;
  }
  offsets[batch] = static_cast<int32_t>(next);

  const at::Tensor moved = tables.to(device);
  const auto part = [&](size_t i) { return moved.narrow(0, places[i], sizes[i]); };
  return {part(0).view({1, count}), batch_first ? part(1).view({batch, length}) : part(1).view({length, batch}),
          part(2), part(3)};
}

bool Packing::is_worthwhile() const {
  const int64_t skipped = packed_rows.numel() - padded_rows.numel();
  return skipped > 0 && skipped >= packed_rows.numel() / 16;
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_query(library,
               "_real_spans(Tensor? mask, Tensor? padding, bool is_causal, bool has_fill, bool is_self, int batch, "
               "int length) -> Tensor",
               TORCH_FN(spans_op));
  define_query(library, "_packing(Tensor spans, int length, bool batch_first, Device device) -> (Tensor[], bool)",
               TORCH_FN(packing_op));
}

}  // namespace leanops::ops::packing
