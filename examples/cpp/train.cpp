// Trains a residual network on leanops layers to fit a wave, on the GPU if there is one. Fails if it does not learn.
//
// usage: train [DEVICE]

#include <leanops/leanops.h>
#include <torch/cuda.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <iostream>

namespace {

constexpr int64_t kInputs = 2, kWidth = 32, kBatch = 128;
constexpr int kSteps = 300;
constexpr double kP = 0.05;

/// Only the matrix product: the leanops layer after it adds the bias.
torch::nn::Linear product(int64_t inputs, int64_t outputs) {
  return torch::nn::Linear(torch::nn::LinearOptions(inputs, outputs).bias(false));
}

class Network : public torch::nn::Module {
 public:
  torch::Tensor forward(const torch::Tensor& x) {
    const torch::Tensor residual = embed_(x) + start_->forward({x.size(0)});
    const auto [normed, total] = add_and_norm_(narrow_(activate_(widen_(residual))), residual);
    return shift_(head_(dropout_(normed)));
  }

 private:
  torch::nn::Linear embed_ = register_module("embed", product(kInputs, kWidth));
  leanops::nn::Value start_ =
      register_module("start", leanops::nn::Value(leanops::nn::ValueOptions(torch::randn({kWidth})).frozen(false)));
  torch::nn::Linear widen_ = register_module("widen", product(kWidth, 4 * kWidth));
  leanops::nn::BiasDropoutAdd activate_ = register_module(
      "activate", leanops::nn::BiasDropoutAdd(leanops::nn::BiasDropoutAddOptions(4 * kWidth).p(kP).activation("gelu")));
  torch::nn::Linear narrow_ = register_module("narrow", product(4 * kWidth, kWidth));
  leanops::nn::BiasDropoutAddNorm add_and_norm_ =
      register_module("add_and_norm", leanops::nn::BiasDropoutAddNorm(kWidth, kP));
  leanops::nn::Dropout dropout_ = register_module("dropout", leanops::nn::Dropout(kP));
  torch::nn::Linear head_ = register_module("head", product(kWidth, 1));
  leanops::nn::Bias shift_ = register_module("shift", leanops::nn::Bias(1));
};

torch::Tensor loss_on(Network& network, const torch::Tensor& x) {
  return torch::mse_loss(network.forward(x), x.sum(-1, /*keepdim=*/true).sin());
}

double held_out_loss(Network& network, const torch::Tensor& x) {
  const torch::NoGradGuard no_grad;
  network.eval();
  const auto loss = loss_on(network, x).item<double>();
  network.train();
  return loss;
}

}  // namespace

int main(int argc, char** argv) try {
  const torch::Device device(argc > 1 ? argv[1] : torch::cuda::is_available() ? "cuda" : "cpu");
  torch::manual_seed(0);
  Network network;
  network.to(device);
  torch::optim::Adam optimizer(network.parameters(), /*lr=*/3e-3);

  const torch::Tensor held_out = torch::randn({1024, kInputs}, device);
  const double before = held_out_loss(network, held_out);
  for (int step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    loss_on(network, torch::randn({kBatch, kInputs}, device)).backward();
    optimizer.step();
  }
  const double after = held_out_loss(network, held_out);

  std::cout << "held-out loss on " << device << ": " << before << " at first, " << after << " after " << kSteps
            << " steps\n";
  return after < before / 4 ? 0 : 1;
} catch (const c10::Error& error) {
  std::cerr << "train: " << error.what_without_backtrace() << '\n';
  return 1;
}
