// Trains a small transformer to reverse a row of digits, on the GPU if there is one. Fails if it does not learn.
//
// usage: train [DEVICE]

#include <leanops/leanops.h>
#include <torch/cuda.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/optim/adam.h>

#include <iostream>

namespace {

constexpr int64_t kDigits = 10, kLength = 8, kBatch = 32, kWidth = 32, kHeads = 4;
constexpr int kLayers = 2, kSteps = 150;
constexpr double kP = 0.05;

class Reverser : public torch::nn::Module {
 public:
  Reverser() {
    const auto options = torch::nn::TransformerEncoderLayerOptions(kWidth, kHeads)
                             .dim_feedforward(2 * kWidth)
                             .dropout(kP)
                             .activation(torch::kGELU);
    // With torch::nn in the place of leanops::nn, this line builds LibTorch's own layers.
    for (int i = 0; i < kLayers; ++i) layers_->push_back(leanops::nn::TransformerEncoderLayer(options));
  }

  /// Maps digits [length, batch] to logits [length, batch, digits].
  torch::Tensor forward(const torch::Tensor& digits) {
    const torch::Tensor x = dropout_(leanops::norm(embed_(digits) + positions_()));
    return leanops::linear(layers_->forward(x), head_->weight, head_->bias);
  }

 private:
  torch::nn::Embedding embed_ = register_module("embed", torch::nn::Embedding(kDigits, kWidth));
  leanops::nn::Value positions_ = register_module(
      "positions", leanops::nn::Value(leanops::nn::ValueOptions(torch::randn({kLength, 1, kWidth})).frozen(false)));
  leanops::nn::Dropout dropout_ = register_module("dropout", leanops::nn::Dropout(kP));
  torch::nn::Sequential layers_ = register_module("layers", torch::nn::Sequential());
  torch::nn::Linear head_ = register_module("head", torch::nn::Linear(kWidth, kDigits));
};

torch::Tensor random_digits(int64_t batch, torch::Device device) {
  return torch::randint(kDigits, {kLength, batch}, torch::dtype(torch::kLong).device(device));
}

torch::Tensor loss_on(Reverser& model, const torch::Tensor& digits) {
  return torch::cross_entropy_loss(model.forward(digits).flatten(0, 1), digits.flip(0).flatten());
}

double held_out_loss(Reverser& model, const torch::Tensor& digits) {
  const torch::NoGradGuard no_grad;
  model.eval();
  const auto loss = loss_on(model, digits).item<double>();
  model.train();
  return loss;
}

}  // namespace

int main(int argc, char** argv) try {
  const torch::Device device(argc > 1 ? argv[1] : torch::cuda::is_available() ? "cuda" : "cpu");
  torch::manual_seed(0);
  Reverser model;
  model.to(device);
  torch::optim::Adam optimizer(model.parameters(), /*lr=*/5e-3);

  const torch::Tensor held_out = random_digits(256, device);
  const double before = held_out_loss(model, held_out);
  for (int step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    loss_on(model, random_digits(kBatch, device)).backward();
    optimizer.step();
  }
  const double after = held_out_loss(model, held_out);

  std::cout << "held-out loss on " << device << ": " << before << " at first, " << after << " after " << kSteps
            << " steps\n";
  return after < before / 10 ? 0 : 1;
} catch (const c10::Error& error) {
  std::cerr << "train: " << error.what_without_backtrace() << '\n';
  return 1;
}
