// Usage: call_layers CALL RESULT
// Runs an encoder layer, then a decoder layer on its output, on the (seed, parameters, inputs) in the file CALL.
// Writes the output and the parameters' gradients to the file RESULT.

#include <leanops/nn/transformer_layers.h>
#include <torch/csrc/autograd/autograd.h>

#include "pickle_files.h"

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const auto call = load_pickle(argv[1]).toTuple();
  const auto values = call->elements()[1].toGenericDict(), inputs = call->elements()[2].toGenericDict();
  const auto input = [&](const char* name) { return inputs.at(name).toTensor(); };

  const int64_t width = input("src").size(-1), heads = 2;
  leanops::nn::TransformerEncoderLayer encoder(width, heads);
  leanops::nn::TransformerDecoderLayer decoder(width, heads);
  torch::nn::Module both;
  both.register_module("encoder", encoder);
  both.register_module("decoder", decoder);
  std::vector<at::Tensor> parameters;
  for (const auto& value : values) {
    parameters.push_back(both.named_parameters()[value.key().toStringRef()]);
    parameters.back().set_data(value.value().toTensor());
  }

  at::manual_seed(call->elements()[0].toInt());
  const at::Tensor memory = encoder(input("src"), at::Tensor(), input("padding"));
  const at::Tensor y = decoder->forward(input("tgt"), memory, input("tgt_mask"), {}, {}, input("padding"));
  std::vector<c10::IValue> results{y.detach()};
  for (at::Tensor& gradient : torch::autograd::grad({y}, parameters, {input("upstream")})) {
    results.emplace_back(std::move(gradient));
  }
  save_pickle(c10::ivalue::Tuple::create(std::move(results)), argv[2]);
}
