#pragma once

#include "autograd/function.h"
#include "ops/linear/args.h"

namespace leanops::autograd {

struct Linear : DirectFunction<Linear, ops::linear::Args, 4> {
  using Epilogue = ops::bias_dropout_add::BackwardArgs;

  struct Saved : Epilogue {
    ops::gemm::SavedGemm gemm;

    auto fields() { return std::tuple_cat(Epilogue::fields(), gemm.fields()); }
  };

  static Saved saved(const Args& args, const Result& result);

  /// x's gradient may take in `pending`, one that x has already, which is then left undefined.
  static variable_list gradients(Saved saved, const variable_list& grads, const Wanted& wanted,
                                 at::Tensor* pending = nullptr);
};

}  // namespace leanops::autograd
