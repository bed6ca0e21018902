// Times forward and backward through a stack of our encoder layers, and of LibTorch's, by the wall clock.

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <leanops/nn/transformer_layers.h>
#include <torch/cuda.h>
#include <torch/nn/modules/container/sequential.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <map>
#include <string>
#include <vector>

namespace {

constexpr double kP = 0.1, kTarget = 4;
constexpr const char* kUsage =
    "usage: leanops_benchmark [--device cpu|cuda] [--layers N] [--batch N] [--length N] [--width N] [--heads N] "
    "[--repeats N]";

struct Size {
  int64_t layers = 12, batch = 32, length = 128, width = 768, heads = 12;

  bool is_the_targets() const { return numbers() == Size().numbers(); }
  std::array<int64_t, 5> numbers() const { return {layers, batch, length, width, heads}; }
};

struct Settings : Size {
  at::Device device = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  int64_t repeats = 0;
};

int64_t positive_number(const std::string& option, const std::string& text) {
  int64_t number = 0;
  const char* end = text.data() + text.size();
  TORCH_CHECK(std::from_chars(text.data(), end, number).ptr == end && number > 0, option,
              " must be a positive integer, but got ", text);
  return number;
}

Settings parse(const std::vector<std::string>& words) {
  Settings settings;
  const std::map<std::string, int64_t*> numbers{{"--layers", &settings.layers}, {"--batch", &settings.batch},
                                                {"--length", &settings.length}, {"--width", &settings.width},
                                                {"--heads", &settings.heads},   {"--repeats", &settings.repeats}};
  for (size_t i = 0; i < words.size(); i += 2) {
    const std::string& option = words[i];
    TORCH_CHECK(option == "--device" || numbers.count(option), "there is no option ", option, "\n", kUsage);
    TORCH_CHECK(i + 1 < words.size(), option, " needs a value");
    const std::string& value = words[i + 1];
    if (option == "--device") {
      TORCH_CHECK(value == "cpu" || value == "cuda", "--device must be cpu or cuda, but got ", value);
      TORCH_CHECK(value == "cpu" || torch::cuda::is_available(), "--device is cuda, but there is no GPU");
      settings.device = at::Device(value);
    } else {
      *numbers.at(option) = positive_number(option, value);
    }
  }
  if (settings.repeats == 0) settings.repeats = settings.device.is_cuda() ? 50 : 5;
  return settings;
}

class Contender {
 public:
  template <class Layer>
  static Contender of(const char* name, const Settings& settings) {
    const auto options = torch::nn::TransformerEncoderLayerOptions(settings.width, settings.heads)
                             .dim_feedforward(4 * settings.width)
                             .dropout(kP)
                             .activation(torch::kGELU);
    Contender contender;
    contender.name_ = name;
    at::manual_seed(0);
    for (int64_t i = 0; i < settings.layers; ++i) contender.layers_->push_back(Layer(options));
    contender.layers_->to(settings.device);
    return contender;
  }

  /// Runs a step, and returns its milliseconds.
  double step(const at::Tensor& x, const at::Tensor& upstream) {
    if (x.is_cuda()) torch::cuda::synchronize();
    const auto began = std::chrono::steady_clock::now();
    at::autocast::set_autocast_enabled(at::kCUDA, x.is_cuda());
    const at::Tensor y = layers_->forward(x.detach().requires_grad_());
    at::autocast::set_autocast_enabled(at::kCUDA, false);
    // As in training, where an optimizer outdates the casts that autocast keeps.
    at::autocast::clear_cache();
    y.backward(upstream);
    layers_->zero_grad();
    if (x.is_cuda()) torch::cuda::synchronize();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - began).count();
  }

  void record(double milliseconds) {
    times_.insert(std::upper_bound(times_.begin(), times_.end(), milliseconds), milliseconds);
  }

  double median() const { return (times_[(times_.size() - 1) / 2] + times_[times_.size() / 2]) / 2; }

  void print() const {
    std::cout << std::left << std::setw(10) << name_ << std::right << std::setw(10) << median() << " ms  ("
              << times_.front() << " to " << times_.back() << ")\n";
  }

 private:
  const char* name_ = nullptr;
  torch::nn::Sequential layers_;
  std::vector<double> times_;  // sorted
};

void compare(const Settings& settings) {
  const bool on_gpu = settings.device.is_cuda();
  std::array contenders{Contender::of<leanops::nn::TransformerEncoderLayer>("leanops", settings),
                        Contender::of<torch::nn::TransformerEncoderLayer>("LibTorch", settings)};
  std::cout << "Forward and backward, " << settings.layers << " layers of width " << settings.width << " with "
            << settings.heads << " heads, " << settings.batch << " x " << settings.length << ", dropout " << kP << ", "
            << (on_gpu ? "GPU, autocast to bfloat16" : c10::str("CPU, float32, threads: ", at::get_num_threads()))
            << ". Median of " << settings.repeats << ":\n"
            << std::flush;

  at::autocast::set_autocast_dtype(at::kCUDA, at::kBFloat16);
  const at::Tensor x = at::randn({settings.length, settings.batch, settings.width}, settings.device);
  const at::Tensor upstream = at::randn_like(x);
  const int64_t warm_up = on_gpu ? 5 : 1;
  // They take turns, so that a change in the machine's load falls on both.
  for (int64_t round = -warm_up; round < settings.repeats; ++round) {
    for (Contender& contender : contenders) {
      const double milliseconds = contender.step(x, upstream);
      if (round >= 0) contender.record(milliseconds);
    }
  }

  std::cout << std::fixed << std::setprecision(2);
  for (const Contender& contender : contenders) contender.print();
  const double speedup = contenders[1].median() / contenders[0].median();
  std::cout << speedup << "x LibTorch's speed. Target " << kTarget << "x: " << (speedup >= kTarget ? "met" : "missed")
            << (settings.is_the_targets() ? "" : " (it is set for the default sizes)") << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words == std::vector<std::string>{"--help"}) {
    std::cout << kUsage << '\n';
  } else {
    compare(parse(words));
  }
} catch (const c10::Error& error) {
  std::cerr << "leanops_benchmark: " << error.what_without_backtrace() << '\n';
  return 1;
}
