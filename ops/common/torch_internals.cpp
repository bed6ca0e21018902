#include "ops/common/torch_internals.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_fused_sdp_choice_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/env.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/version.h>

#include "ops/common/public_op.h"

#ifdef LEANOPS_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/tunable/Tunable.h>
#include <ATen/cudnn/Handle.h>
#endif

namespace leanops::internals {
namespace {

using Mode = c10::impl::TorchDispatchModeKey;

bool is_active(Mode mode) {
  return c10::impl::TorchDispatchModeTLS::get_mode(mode).has_value();
}

/// Code that asks for the address of a wrapper's memory then gets this error, and not null. Torch offers that to Python
/// only in its builds with CUDA.
void forbid_memory(const at::Tensor& wrapper, std::string_view message) {
  TORCH_CHECK_VALUE(wrapper.has_storage() && wrapper.storage().data() == nullptr,
                    "leanops._forbid_memory: wrapper must have a storage without memory");
  wrapper.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(std::string(message));
}

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  define_query(library, "_forbid_memory(Tensor wrapper, str message) -> ()", TORCH_FN(forbid_memory));
}

}  // namespace

bool is_inside_backward() {
  return torch::autograd::get_current_graph_task_id() != -1;
}

bool is_fx_tracing() {
  return is_active(Mode::PROXY);
}

bool is_tracing() {
  return is_active(Mode::PROXY) || is_active(Mode::FAKE) || is_active(Mode::FUNCTIONAL);
}

bool is_watched() {
  return c10::impl::TorchDispatchModeTLS::any_modes_set();
}

bool is_transforming() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

bool is_wrapper(const at::Tensor& tensor) {
  return !(tensor.key_set() & at::kTensorSubclassLike).empty();
}

bool is_rocm() {
  return at::detail::getCUDAHooks().hasROCM();
}

at::Tensor empty_on_host(int64_t length, at::ScalarType dtype) {
  return at::detail::empty_cpu({length}, dtype);
}

at::Tensor tensor_on(c10::Storage storage, at::ScalarType dtype, int64_t offset, at::IntArrayRef sizes,
                     at::IntArrayRef strides) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

const at::Tensor* holder_of_memory(const at::Tensor& tensor) {  // NOLINT(misc-no-recursion): once for each transform
  if (!tensor.defined()) return nullptr;
  if (!is_wrapper(tensor)) {
    return (tensor.is_cpu() || tensor.is_cuda()) && tensor.has_storage() && !tensor._is_zerotensor() ? &tensor
                                                                                                     : nullptr;
  }
  if (const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor)) return holder_of_memory(wrapper->value());
  if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) return holder_of_memory(batched->value());
  return nullptr;
}

size_t bytes_reached(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
}

at::Tensor negated_view(const at::Tensor& tensor) {
  return tensor._neg_view();
}

bool is_leaf_or_its_view(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base().is_leaf() : tensor.is_leaf();
}

bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}

void check_write_is_differentiable(const at::Tensor& tensor) {
  torch::autograd::check_inplace(tensor, /*requires_grad=*/true);
}

bool has_saved_tensor_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

bool retains_graph() {
  return torch::autograd::get_current_graph_task_keep_graph();
}

void count_write(const at::Tensor& tensor) {
  torch::autograd::impl::bump_version(tensor);
}

void count_writes_together(const at::Tensor& view, const at::Tensor& base) {
  if (view.is_same(base) || view.is_inference() || base.is_inference()) return;
  torch::autograd::impl::set_version_counter(view, torch::autograd::impl::version_counter(base));
}

at::Tensor unchecked_alias(const at::Tensor& tensor) {
  return tensor.variable_data();
}

at::Tensor watch_writes(const at::Tensor& fresh) {
  at::Tensor watch = empty_on_host(0, at::kByte);
  torch::autograd::impl::set_version_counter(watch, torch::autograd::impl::version_counter(fresh));
  return watch;
}

bool was_written(const at::Tensor& watch) {
  return watch._version() != 0;
}

bool is_under_autocast(const at::Tensor& tensor) {
  const at::DeviceType device = tensor.device().type();
  return at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device) &&
         at::autocast::is_eligible(tensor, device);
}

at::ScalarType autocast_dtype(const at::Tensor& tensor) {
  return is_under_autocast(tensor) ? at::autocast::get_autocast_dtype(tensor.device().type()) : tensor.scalar_type();
}

at::Tensor autocast(const at::Tensor& tensor) {
  if (!tensor.defined() || !is_under_autocast(tensor)) return tensor;
  return at::autocast::cached_cast(autocast_dtype(tensor), tensor, tensor.device().type());
}

std::optional<at::Tensor> map_over_batch(const at::Tensor& tensor,
                                         c10::function_ref<at::Tensor(const at::Tensor&)> body) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  if (!layer) return std::nullopt;
  const auto [inner, batch_dim] = at::functorch::unwrapTensorAtLevel(tensor, layer->layerId());
  if (!batch_dim) return body(tensor);
  return at::functorch::makeBatched(body(inner.movedim(*batch_dim, 0)), std::optional<int64_t>(0), layer->layerId());
}

bool attention_joins_masks(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const at::Tensor& attn_mask, double dropout_p, bool enable_gqa) {
  // 2.16 refuses the pair whatever the kernel, and no version in between has been tried.
  constexpr bool kMayJoin = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR <= 11;
  return kMayJoin && at::_fused_sdp_choice(query, key, value, attn_mask, dropout_p, /*is_causal=*/true, std::nullopt,
                                           enable_gqa) != static_cast<int64_t>(at::SDPBackend::math);
}

bool runs_cpu_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const std::optional<at::Tensor>& attn_mask, bool is_causal, bool enable_gqa) {
  if (!query.is_cpu()) return false;
  const int64_t choice =
      at::cpu::_fused_sdp_choice(query, key, value, attn_mask, 0, is_causal, std::nullopt, enable_gqa);
  return choice == static_cast<int64_t>(at::SDPBackend::flash_attention);
}

std::tuple<at::Tensor, at::Tensor> cpu_attention(const at::Tensor& query, const at::Tensor& key,
                                                 const at::Tensor& value, const std::optional<at::Tensor>& attn_mask,
                                                 bool is_causal, std::optional<double> scale) {
  return at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal, attn_mask, scale);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> cpu_attention_backward(const at::Tensor& grad, const at::Tensor& query,
                                                                      const at::Tensor& key, const at::Tensor& value,
                                                                      const at::Tensor& output,
                                                                      const at::Tensor& logsumexp,
                                                                      const std::optional<at::Tensor>& attn_mask,
                                                                      bool is_causal, std::optional<double> scale) {
  return at::_scaled_dot_product_flash_attention_for_cpu_backward(grad, query, key, value, output, logsumexp, 0,
                                                                  is_causal, attn_mask, scale);
}

AttentionBackends attention_backends() {
  at::Context& context = at::globalContext();
  const bool flash = context.userEnabledFlashSDP(), efficient = context.userEnabledMemEfficientSDP();
  const bool is_math_alone = !flash && !efficient && !context.userEnabledCuDNNSDP();
  const bool wants_math =
      context.userEnabledMathSDP() && (is_math_alone || context.sDPPriorityOrder()[0] == at::SDPBackend::math);
  return {flash && efficient && !wants_math, wants_math};
}

bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

bool has_float32_gemm_output([[maybe_unused]] const at::Tensor& matrix) {
#ifdef LEANOPS_WITH_CUDA
  if (!matrix.is_cuda()) return false;
  if (matrix.scalar_type() == at::kHalf && at::globalContext().allowFP16AccumulationCuBLAS()) return false;
  return matrix.element_size() == 2 && at::cuda::getDeviceProperties(matrix.get_device())->major >= 8;
#else
  return false;
#endif
}

bool may_bypass_aten_gemm([[maybe_unused]] const at::Tensor& matrix) {
#ifdef LEANOPS_WITH_CUDA
  if (!has_float32_gemm_output(matrix) || is_watched()) return false;
  const at::Context& context = at::globalContext();
  const bool is_half = matrix.scalar_type() == at::kHalf;
  return (is_half ? context.allowFP16ReductionCuBLAS() : context.allowBF16ReductionCuBLAS()) ==
             at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK &&
         !context._SMCarveout_EXPERIMENTAL() && !at::cuda::tunable::getTuningContext()->IsTunableOpEnabled();
#else
  return false;
#endif
}

int64_t gpu_settings() {
  int64_t settings = 0;
#ifdef LEANOPS_WITH_CUDA
  const auto add = [&](auto setting, int bits) { settings = settings << bits | static_cast<int64_t>(setting); };
  const at::Context& context = at::globalContext();
  add(at::autocast::get_autocast_dtype(at::kCUDA), 8);
  add(context.allowFP16ReductionCuBLAS(), 4);
  add(context.allowBF16ReductionCuBLAS(), 4);
  const AttentionBackends backends = attention_backends();
  for (const bool flag : {at::autocast::is_autocast_enabled(at::kCUDA), context.allowFP16AccumulationCuBLAS(),
                          context._SMCarveout_EXPERIMENTAL().has_value(), backends.allows_ours, backends.wants_math,
                          at::cuda::tunable::getTuningContext()->IsTunableOpEnabled(), allows_tf32()}) {
    add(flag, 1);
  }
#endif
  return settings;
}

at::Generator default_cpu_generator() {
  return at::detail::getDefaultCPUGenerator();
}

#ifdef LEANOPS_WITH_CUDA
std::pair<uint64_t, uint64_t> take_philox_offsets(at::Device device, const std::optional<at::Generator>& generator,
                                                  uint64_t count) {
  auto* state = at::get_generator_or_default<at::CUDAGeneratorImpl>(
      generator, at::cuda::detail::getDefaultCUDAGenerator(device.index()));
  const std::lock_guard<std::mutex> lock(state->mutex_);
  return state->philox_engine_inputs(count);
}

bool prefers_cublaslt(bool has_bias) {
  static const bool kAvoidsItForBias = c10::utils::get_env("DISABLE_ADDMM_CUDA_LT") == "1";
  return has_bias ? !kAvoidsItForBias : at::globalContext().blasPreferredBackend() == at::BlasBackend::Cublaslt;
}

size_t cublas_workspace_bytes() {
  return at::cuda::getChosenWorkspaceSize();
}

size_t cublaslt_workspace_bytes() {
  return at::cuda::getCUDABlasLtWorkspaceSize();
}

cudnnContext* cudnn_handle() {
  return at::native::getCudnnHandle();
}
#endif

void small_gemm(int64_t m, int64_t n, int64_t k, int64_t lda, int64_t ldb, int64_t ldc, bool add, const float* a,
                const float* b, float* c) {
  at::native::cpublas::brgemm(m, n, k, lda, ldb, ldc, add, a, b, c, /*is_vnni=*/false);
}

void small_gemm(int64_t m, int64_t n, int64_t k, int64_t lda, int64_t ldb, int64_t ldc, bool add, const double* a,
                const double* b, double* c) {
  const auto matrix = [](const double* data, int64_t rows, int64_t columns, int64_t stride) {
    return at::from_blob(const_cast<double*>(data), {rows, columns}, {stride, 1}, at::kDouble);
  };
  at::Tensor result = matrix(c, m, n, ldc);
  at::cpu::addmm_(result, matrix(a, m, k, lda), matrix(b, k, n, ldb), /*beta=*/add ? 1 : 0);
}

}  // namespace leanops::internals
