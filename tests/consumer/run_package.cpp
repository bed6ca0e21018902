// Usage: run_package PACKAGE CALL RESULT
// Runs an AOTInductor package on the (seed, inputs) in the file CALL, and writes its outputs to the file RESULT.
// Includes no leanops header: the package finds the ops by name.

#include <ATen/Context.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "pickle_files.h"

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  torch::inductor::AOTIModelPackageLoader package(argv[1]);
  const auto call = load_pickle(argv[2]).toTuple();
  std::vector<at::Tensor> inputs;
  for (const c10::IValue& input : call->elements()[1].toListRef()) inputs.push_back(input.toTensor());

  at::manual_seed(call->elements()[0].toInt());
  const std::vector<at::Tensor> outputs = package.run(inputs);
  save_pickle(c10::ivalue::Tuple::create(std::vector<c10::IValue>(outputs.begin(), outputs.end())), argv[3]);
}
