// Includes no leanops header: the ops are there because the library is loaded.

#include "replay.h"

#include <ATen/Context.h>
#include <torch/csrc/jit/serialization/import.h>

#include "pickle_files.h"

void replay(const std::string& folder) {
  torch::jit::Module model = torch::jit::load(folder + "/model.pt");
  const auto call = load_pickle(folder + "/call.pt").toTuple();
  const at::Tensor x = call->elements()[1].toTensor().requires_grad_();

  at::manual_seed(call->elements()[0].toInt());
  const at::Tensor y = model.forward({x}).toTensor();
  y.backward(call->elements()[2].toTensor());

  std::vector<c10::IValue> results{y.detach(), x.grad()};
  for (const at::Tensor& parameter : model.parameters()) {
    if (parameter.requires_grad()) results.emplace_back(parameter.grad());
  }
  save_pickle(c10::ivalue::Tuple::create(results), folder + "/result.pt");
}
