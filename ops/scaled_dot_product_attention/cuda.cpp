#include "ops/common/private_op.h"
#include "ops/scaled_dot_product_attention/blockwise.h"
#include "ops/scaled_dot_product_attention/cuda/problem.h"
#include "ops/scaled_dot_product_attention/kernel_choice.h"
#include "ops/scaled_dot_product_attention/packed.h"

namespace leanops::ops::attention {
namespace {

namespace flash = cuda::attention;
using cuda::divide_up;

constexpr int64_t kMostBlocks = int64_t{1} << 30;

/// Besides `has_flash_kernel`, the few layouts and sizes that are left to the blockwise path. It has the same mask.
bool runs_flash(const Args& args) {
  const at::Tensor &query = args.query, &key = args.key;
  if (!has_flash_kernel(args) || query.numel() == 0 || args.value.numel() == 0) return false;
  const at::DimVector shape(C10_AS_INTARRAYREF_SLOW(args.weights_shape()));
  const int64_t queries = shape.end()[-2], keys = shape.back();
  const int64_t heads = c10::multiply_integers(shape.begin(), shape.end() - 2);
  if (heads == 0 || queries == 0 || keys == 0) return false;  // No good offsets put tokens there.
  const int64_t down = divide_up(queries, flash::kTile), across = divide_up(keys, flash::kTile);
  // Only a mask makes a kernel count all tiles of a padded batch.
  const int64_t blocks = args.sequences.are_given() && !args.attn_mask ? std::max(down, across) : down * across;
  const bool is_countable =
      std::max({queries, keys, query.size(-2), key.size(-2)}) < flash::kLongest && heads < kMostBlocks / blocks;
  const bool indexes_keys_in_order = args.mask.index_map.empty() || keys == 1 || args.mask.index_map.end()[-2] == 1;
  const bool needs_two_block_masks = args.masking.sliding.is_given() && bool_mask_of(args);
  return is_countable && indexes_keys_in_order && !needs_two_block_masks && key.size(-3) == args.value.size(-3) &&
         flash::LeadingDims(shape).are_few();
}

/// A kernel of its own makes the dropout mask in two thirds of the time, and backward then makes it only once. That
/// is not worth a launch for a small call, and must not outweigh query, key and value: memory stays linear.
int64_t bytes_of_stored_dropout_bits(const flash::Problem& problem) {
  constexpr int64_t kFewestTiles = 2048;
  const int64_t across = divide_up(problem.keys, flash::kTile);
  const int64_t padded_tiles = problem.heads() * divide_up(problem.queries, flash::kTile) * across;
  const int64_t tiles = problem.query_tiles() * across;
  if (!problem.dropout.drops || std::min(tiles, padded_tiles) < kFewestTiles || padded_tiles >= kMostBlocks) return 0;
  const int64_t bytes = tiles * static_cast<int64_t>(sizeof(flash::DropoutBits));
  const int64_t elements = int64_t{problem.packed_queries.tokens} * problem.width +
                           int64_t{problem.packed_keys.tokens} * (problem.width + problem.value_width);
  return bytes <= 2 * (problem.is_packed() ? problem.leading[2] : problem.heads()) * elements ? bytes : 0;
}

void allocate_tiles(flash::BlockMask& block_mask, int64_t tiles, const cuda::Launch& launch) {
  constexpr size_t kTileBytes = sizeof(flash::TileBits) + sizeof(flash::TileState);
  block_mask.bits = static_cast<flash::TileBits*>(launch.scratch(tiles * kTileBytes));
  block_mask.tile_states = reinterpret_cast<flash::TileState*>(block_mask.bits + tiles);
}

void make_block_mask(flash::Problem& problem, const flash::BoolMask& mask, const cuda::Launch& launch) {
  flash::BlockMask& block_mask = problem.block_mask;
  int64_t tiles = 1;
  const auto step_over = [&](int64_t count) { return count == 1 ? 0 : std::exchange(tiles, tiles * count); };
  block_mask.strides.column = step_over(divide_up(mask.columns, flash::kTile));
  block_mask.strides.row = step_over(divide_up(mask.rows, flash::kTile));
  for (int d = flash::kLeading - 1; d >= 0; --d) block_mask.strides.leading[d] = step_over(mask.leading[d]);
  allocate_tiles(block_mask, tiles, launch);
  flash::launch_make_block_mask(problem, mask, launch);
}

/// The tiles along a diagonal are alike, so they share their memory.
void make_window_mask(flash::Problem& problem, const cuda::Launch& launch) {
  flash::BlockMask& block_mask = problem.block_mask;
  const int64_t below = divide_up(problem.queries, flash::kTile) - 1;
  allocate_tiles(block_mask, below + divide_up(problem.keys, flash::kTile), launch);
  block_mask.bits += below;
  block_mask.tile_states += below;
  block_mask.strides = {{}, -1, 1};
  flash::launch_make_window_mask(problem, launch);
}

/// Makes the pass's block mask and its stored dropout bits, if it has them.
flash::BackwardProblem with_masks(const flash::Pass& pass, const cuda::Launch& launch) {
  flash::BackwardProblem problem = pass.problem;
  if (pass.mask.matrices.data) make_block_mask(problem, pass.mask, launch);
  if (std::min(problem.window.left, problem.window.right) < flash::kLongest) make_window_mask(problem, launch);
  if (const int64_t bytes = bytes_of_stored_dropout_bits(problem)) {
    problem.dropout.stored = static_cast<flash::DropoutBits*>(launch.scratch(bytes));
    flash::launch_make_dropout_bits(problem, launch);
  }
  return problem;
}

void launch_forward_pass(const flash::Pass& pass, const cuda::Launch& launch) {
  // Only a plan has masks beside offsets. Those are the converter's, and not worth a launch in each layer.
  const bool has_mask = pass.mask.matrices.data || pass.problem.bias.data;
  if (pass.problem.is_packed() && !has_mask) flash::launch_check_offsets(pass.problem, launch);
  flash::launch_forward(with_masks(pass, launch), launch);
}

void launch_backward_pass(const flash::Pass& pass, const cuda::Launch& launch) {
  flash::BackwardProblem problem = with_masks(pass, launch);
  problem.terms = static_cast<flash::QueryTerms*>(launch.scratch(problem.query_tiles() * sizeof(flash::QueryTerms)));
  flash::launch_grad_query(problem, launch);
  if (problem.grad_key.data || problem.grad_value.data) flash::launch_grad_keys(problem, launch);
  if (pass.bias_sums.buffer.data) flash::launch_grad_bias(problem, pass.bias_sums, launch);
}

void on_cuda(const Args& args, const Args::Result& out) {
  if (!runs_flash(args)) return blockwise_forward(args, out);
  flash::ProblemMaker maker(args);
  flash::Pass pass = maker.describe();
  pass.problem.output = maker.output(std::get<0>(out));
  pass.problem.logsumexp = std::get<1>(out).mutable_data_ptr<float>();
  maker.launch(launch_forward_pass, pass);
}

/// Fills in the pass's `bias_sums`, and returns the tensor that gets them: the gradient itself, or its parts.
at::Tensor describe_bias_sums(const at::Tensor& gradient, flash::Pass& pass, const flash::LeadingDims& dims) {
  const flash::Problem& problem = pass.problem;
  flash::BiasSums& sums = pass.bias_sums;
  dims.sizes_of(gradient.sizes(), sums.leading);
  sums.sums_rows = gradient.size(-2) != problem.queries;
  sums.sums_columns = gradient.size(-1) != problem.keys;
  sums.rows = sums.sums_rows ? flash::kTile : problem.queries;
  sums.columns = sums.sums_columns ? flash::kTile : problem.keys;
  // A small bias is summed in parts, to fill the GPU.
  constexpr int64_t kBlocksPerMultiprocessor = 6, kFewestVisits = 4;
  const auto tiles_of = [](int64_t rows, int64_t columns) {
    return divide_up(rows, flash::kTile) * divide_up(columns, flash::kTile);
  };
  const int64_t matrices = int64_t{sums.leading[0]} * sums.leading[1] * sums.leading[2];
  const int64_t blocks = matrices * tiles_of(sums.rows, sums.columns);
  const int64_t visits = problem.heads() * tiles_of(problem.queries, problem.keys) / blocks;
  const int64_t multiprocessors = at::cuda::getDeviceProperties(gradient.get_device())->multiProcessorCount;
  sums.parts = static_cast<int>(
      std::clamp<int64_t>(multiprocessors * kBlocksPerMultiprocessor / blocks, 1, divide_up(visits, kFewestVisits)));

  const bool is_direct = sums.parts == 1 && !sums.sums_rows && !sums.sums_columns && gradient.is_contiguous();
  at::DimVector shape(gradient.sizes().slice(0, gradient.dim() - 2));
  shape.insert(shape.begin(), sums.parts);
  shape.append({sums.rows, sums.columns});
  at::Tensor parts = is_direct ? gradient : at::empty(shape, gradient.options().dtype(at::kFloat));
  sums.buffer = {parts.mutable_data_ptr(), cuda::dtype_of(parts)};
  return parts;
}

at::Tensor output_again(const Args& args) {
  const Args::Result out = args.allocate();
  on_cuda(args, out);
  return std::get<0>(out);
}

void backward_on_cuda(const BackwardArgs& args, const Gradients& out) {
  if (!runs_flash(args)) return blockwise_backward(args, out);
  const at::Tensor output = args.output ? *args.output : output_again(args), logsumexp = args.logsumexp.contiguous();
  flash::ProblemMaker maker(args);
  flash::Pass pass = maker.describe();
  flash::BackwardProblem& problem = pass.problem;
  problem.output = maker.input(output);
  problem.logsumexp = const_cast<float*>(logsumexp.const_data_ptr<float>());
  problem.grad = maker.input(args.grad);
  problem.grad_query = maker.output(out.query);
  problem.grad_key = maker.output(out.key);
  problem.grad_value = maker.output(out.value);
  const at::Tensor& of_bias = out.attn_mask;
  const at::Tensor parts = of_bias.defined() ? describe_bias_sums(of_bias, pass, maker.dims()) : of_bias;
  maker.launch(launch_backward_pass, pass);
  if (!parts.is_same(of_bias)) {
    of_bias.copy_(parts.numel() == of_bias.numel() ? parts[0] : parts.sum_to_size(of_bias.sizes()));
  }
}

void packed_backward_on_cuda(const PackedBackwardArgs& /*args*/, const PackedGradients& out) {
  backward_on_cuda(out.split_args, out.split);
}

}  // namespace

bool flash_kernels_are_built(at::Device device) {
  const c10::DeviceIndex index = device.index();
  if (index < 0 || index >= c10::cuda::device_count()) return false;  // A fake tensor may be on any.
  enum Answer : uint8_t { kNotAsked, kNo, kYes };
  static std::atomic<Answer> answers[INT8_MAX + 1];
  if (answers[index] == kNotAsked) {
    const c10::cuda::CUDAGuard guard(device);
    answers[index] = flash::kernels_are_built() ? kYes : kNo;
  }
  return answers[index] == kYes;
}

TORCH_LIBRARY_IMPL(leanops, CUDA, library) {
  implement<Args, on_cuda>(library);
  implement<BackwardArgs, backward_on_cuda>(library);
  implement<PackedBackwardArgs, packed_backward_on_cuda>(library);
}

}  // namespace leanops::ops::attention
