#pragma once

// Every use of what torch does not promise to extensions goes through here, so a new torch breaks one file at most.

#include <ATen/Context.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <utility>

struct cudnnContext;

namespace leanops::internals {

// Who is watching a call

/// Checkpointing recomputes forward inside a backward pass, and restores only torch's default generators first.
bool is_inside_backward();

/// Whether the private ops are being recorded in an FX graph, as under torch.compile and AOTInductor.
///
/// AOTInductor's runtime (torch 2.11) garbles two kinds of argument to a custom op, and raises no error. It passes None
/// for an empty list, so a traced call gives none. It turns a ScalarType into the next one, so a private forward op
/// takes a dtype as an `int`.
bool is_fx_tracing();

/// Whether `is_fx_tracing`, or new tensors are fake or functional. A user's own dispatch mode only looks on, and does
/// not count.
bool is_tracing();

/// Whether any dispatch mode is active, such as that of a selective checkpoint.
bool is_watched();

/// Whether a torch.func transform is active.
bool is_transforming();

/// Whether the tensor is only a shape, or stands for others: a Python subclass that dispatches, or a transform's.
bool is_wrapper(const at::Tensor& tensor);

/// Whether a tensor of device type CUDA is in fact on an AMD GPU.
bool is_rocm();

// Tensors

/// Has memory even while a tracer copies a module, and is seen by no dispatch mode.
at::Tensor empty_on_host(int64_t length, at::ScalarType dtype);

/// A dense tensor on the storage, made without the dispatcher. `offset` counts elements.
at::Tensor tensor_on(c10::Storage storage, at::ScalarType dtype, int64_t offset, at::IntArrayRef sizes,
                     at::IntArrayRef strides);

/// The tensor itself, or the one that torch.func has wrapped in it. Null if that is undefined, or keeps its values in
/// no storage of its own.
const at::Tensor* holder_of_memory(const at::Tensor& tensor);

/// How far into its storage a tensor that is not empty reaches.
size_t bytes_reached(const at::Tensor& tensor);

/// Returns a view of the same memory, with the bit that negates it lazily flipped.
at::Tensor negated_view(const at::Tensor& tensor);

/// Whether the tensor is a leaf of autograd, or a view of one.
bool is_leaf_or_its_view(const at::Tensor& tensor);

// Autograd

bool has_tangent(const at::Tensor& tensor);

/// Raises what autograd raises for a write in place that it cannot follow.
void check_write_is_differentiable(const at::Tensor& tensor);

/// Whether a tensor that is saved now goes through a pack hook, which may keep it or hand it to others.
bool has_saved_tensor_hooks();

/// Whether the running backward pass leaves its graph for another. True outside backward.
bool retains_graph();

/// Tells autograd of a write, so that an op that saved the tensor refuses its backward.
void count_write(const at::Tensor& tensor);

/// Has a view that was made below autograd share its base's count of writes, as any other view does.
void count_writes_together(const at::Tensor& view, const at::Tensor& base);

/// Returns an alias of the same memory, outside autograd, and with no part in the tensor's count of writes.
at::Tensor unchecked_alias(const at::Tensor& tensor);

/// An empty tensor that holds none of a fresh tensor's memory, and tells `was_written` whether that is written later.
at::Tensor watch_writes(const at::Tensor& fresh);
bool was_written(const at::Tensor& watch);

using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

class WithoutAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

/// While it lives, this thread's matmuls keep their operands' precision: autocast and TF32 are off.
class ExactMatmuls {
  WithoutAutocast without_autocast_;
  at::NoTF32Guard without_tf32_;
};

/// Whether autocast would cast the tensor for a matmul, were it of another dtype.
bool is_under_autocast(const at::Tensor& tensor);

/// The dtype in which autocast gives the tensor to a matmul.
at::ScalarType autocast_dtype(const at::Tensor& tensor);

/// The tensor as autocast gives it to a matmul.
at::Tensor autocast(const at::Tensor& tensor);

/// Calls `body` on what a tensor holds inside the innermost vmap, with the batch first, and wraps the result again.
/// Gives nothing outside vmap.
std::optional<at::Tensor> map_over_batch(const at::Tensor& tensor,
                                         c10::function_ref<at::Tensor(const at::Tensor&)> body);

// Generators and matmuls

/// Whether torch's attention takes this mask beside `is_causal`. None of the operands is a wrapper.
bool attention_joins_masks(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const at::Tensor& attn_mask, double dropout_p, bool enable_gqa);

/// Whether torch's attention would run its fused kernel for the CPU, without dropout. The two functions after this are
/// that kernel's passes, and take an additive mask.
bool runs_cpu_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const std::optional<at::Tensor>& attn_mask, bool is_causal, bool enable_gqa);
std::tuple<at::Tensor, at::Tensor> cpu_attention(const at::Tensor& query, const at::Tensor& key,
                                                 const at::Tensor& value, const std::optional<at::Tensor>& attn_mask,
                                                 bool is_causal, std::optional<double> scale);
std::tuple<at::Tensor, at::Tensor, at::Tensor> cpu_attention_backward(const at::Tensor& grad, const at::Tensor& query,
                                                                      const at::Tensor& key, const at::Tensor& value,
                                                                      const at::Tensor& output,
                                                                      const at::Tensor& logsumexp,
                                                                      const std::optional<at::Tensor>& attn_mask,
                                                                      bool is_causal, std::optional<double> scale);

/// What `torch.nn.attention.sdpa_kernel` allows at present.
struct AttentionBackends {
  bool allows_ours;  // torch's flash and memory-efficient kernels, which ours stand in for, are both on
  bool wants_math;   // the math kernel comes first, or alone
};
AttentionBackends attention_backends();

/// Whether cuBLAS may take float32 matmuls on the tensor cores.
bool allows_tf32();

/// Whether `at::mm` can write the output of such 16-bit matrices in float32, unrounded.
bool has_float32_gemm_output(const at::Tensor& matrix);

/// Whether a matmul of such 16-bit matrices may go to cuBLAS itself: no dispatch mode looks on, and each of torch's
/// settings for such matmuls is at its default.
bool may_bypass_aten_gemm(const at::Tensor& matrix);

/// A number that changes with each setting that steers our ops on a GPU: autocast, and those of matmuls and attention.
int64_t gpu_settings();

/// Whether torch would give a 16-bit GEMM, with or without a bias, to cuBLASLt and not to cuBLAS.
bool prefers_cublaslt(bool has_bias);

/// The workspace that torch allows each library.
size_t cublas_workspace_bytes();
size_t cublaslt_workspace_bytes();

at::Generator default_cpu_generator();

/// The seed and Philox offset of a CUDA generator, by default the device's, which then moves on by `count`.
std::pair<uint64_t, uint64_t> take_philox_offsets(at::Device device, const std::optional<at::Generator>& generator,
                                                  uint64_t count);

/// Returns torch's cuDNN handle for the current device and stream.
cudnnContext* cudnn_handle();

/// c = a b, or c += a b, on one CPU thread. All three are row-major, and `lda`, `ldb` and `ldc` are their row strides.
void small_gemm(int64_t m, int64_t n, int64_t k, int64_t lda, int64_t ldb, int64_t ldc, bool add, const float* a,
                const float* b, float* c);
void small_gemm(int64_t m, int64_t n, int64_t k, int64_t lda, int64_t ldb, int64_t ldc, bool add, const double* a,
                const double* b, double* c);

}  // namespace leanops::internals
