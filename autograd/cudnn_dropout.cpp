#include "autograd/function.h"
#include "ops/cudnn_dropout/args.h"
#include "ops/cudnn_dropout/state_class.h"

namespace leanops::autograd {

/// The gradient of each of the three ops is a replay of its mask.
template <class OpArgs>
struct CudnnDropout : Function<CudnnDropout<OpArgs>, OpArgs> {
  using Saved = ops::cudnn_dropout::ReplayArgs;

  static Saved saved(const OpArgs& args, const typename OpArgs::Result& result) {
    if constexpr (std::is_same_v<OpArgs, Saved>) {
      return {{}, args.p, args.mask, args.stride};
    } else {
      return {{}, args.p, std::get<1>(result), std::get<0>(result).sym_strides().vec()};
    }
  }

  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& /*wanted*/) {
    saved.x = grads[0];
    return {call(saved)};
  }

  static typename OpArgs::Result refuse(const OpArgs& /*args*/) { ops::cudnn_dropout::refuse_tangent(); }

  static void differentiate(torch::Library& library) {
    register_at<OpArgs, by_what_is_needed<OpArgs, CudnnDropout::record, refuse>>(library, c10::DispatchKey::Autograd);
  }
};

TORCH_LIBRARY_FRAGMENT(leanops, library) {
  state_class();
  CudnnDropout<ops::cudnn_dropout::SeededArgs>::differentiate(library);
  CudnnDropout<ops::cudnn_dropout::StatefulArgs>::differentiate(library);
  CudnnDropout<ops::cudnn_dropout::ReplayArgs>::differentiate(library);
}

}  // namespace leanops::autograd
