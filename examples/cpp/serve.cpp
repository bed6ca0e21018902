// Serves a scripted model from several threads, and checks each answer against the one that a single thread gets. It
// includes no leanops header: linking leanops::leanops is what lets the model find its ops.
//
// usage: serve MODEL [DEVICE]    MODEL takes a float32 tensor of shape [batch, model.features]; see export_model.py

#include <torch/script.h>

#include <atomic>
#include <future>
#include <iostream>
#include <vector>

namespace {

constexpr int kThreads = 4, kRequests = 200;

torch::Tensor answer(torch::jit::Module& model, const torch::Tensor& request) {
  const c10::InferenceMode inference;  // Like grad mode, it is set for each thread.
  return model.forward({request}).toTensor();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 3) {
    std::cerr << "usage: serve MODEL [DEVICE]\n";
    return 2;
  }
  const torch::Device device(argc > 2 ? argv[2] : "cpu");
  torch::jit::Module model = torch::jit::load(argv[1], device);
  model.eval();
  const int64_t features = model.attr("features").toInt();

  std::vector<torch::Tensor> requests(kRequests), answers(kRequests);
  for (int i = 0; i < kRequests; ++i) requests[i] = torch::randn({1 + i % 16, features}, device);

  std::atomic<int> next = 0;
  std::vector<std::future<void>> workers(kThreads);
  for (auto& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (int i = next++; i < kRequests; i = next++) answers[i] = answer(model, requests[i]);
    });
  }
  for (auto& worker : workers) worker.get();

  int right = 0;
  for (int i = 0; i < kRequests; ++i) right += answers[i].allclose(answer(model, requests[i]), 1e-4, 1e-5);
  std::cout << right << " of " << kRequests << " answers from " << kThreads << " threads equal one thread's\n";
  return right == kRequests ? 0 : 1;
} catch (const c10::Error& error) {
  std::cerr << "serve: " << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << "serve: " << error.what() << '\n';
  return 1;
}
