// Includes no leanops header: the ops are there because the library is loaded.

#include "replay.h"

#include <ATen/Context.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iterator>
#include <vector>

namespace {

c10::IValue load(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return torch::jit::pickle_load({std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>()});
}

void save(const c10::IValue& value, const std::string& path) {
  const std::vector<char> bytes = torch::jit::pickle_save(value);
  std::ofstream(path, std::ios::binary).write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
}

}  // namespace

void replay(const std::string& folder) {
  torch::jit::Module model = torch::jit::load(folder + "/model.pt");
  const auto call = load(folder + "/call.pt").toTuple();
  const at::Tensor x = call->elements()[1].toTensor().requires_grad_();

  at::manual_seed(call->elements()[0].toInt());
  const at::Tensor y = model.forward({x}).toTensor();
  y.backward(call->elements()[2].toTensor());

  std::vector<c10::IValue> results{y.detach(), x.grad()};
  for (const at::Tensor& parameter : model.parameters()) {
    if (parameter.requires_grad()) results.emplace_back(parameter.grad());
  }
  save(c10::ivalue::Tuple::create(results), folder + "/result.pt");
}
