// Embeds texts with a converted all-MiniLM-L6-v2, from the file that trace_embedder.py writes.
//
// usage: embed MODEL DEVICE                          reads a text's token ids from each line, and prints its embedding
//        embed MODEL DEVICE BATCH LENGTH [OTHER...]  times the model on random tokens, and any others beside it

#include <torch/script.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

namespace {

constexpr int64_t kPadding = 0;  // the id of [PAD]

/// Copying the embeddings to the host waits for the device.
torch::Tensor embed(torch::jit::Module& model, const torch::Tensor& tokens, const torch::Tensor& is_real) {
  return model.forward({tokens, is_real}).toTensor().cpu();
}

/// The texts as one batch, padded on the right.
torch::Tensor read_tokens(std::istream& input) {
  std::vector<torch::Tensor> texts;
  for (std::string line; std::getline(input, line);) {
    std::istringstream words(line);
    const std::vector<int64_t> ids(std::istream_iterator<int64_t>(words), {});
    TORCH_CHECK(words.eof() && !ids.empty(), "line ", texts.size() + 1, " must hold token ids, but is \"", line, '"');
    texts.push_back(torch::tensor(ids));
  }
  TORCH_CHECK(!texts.empty(), "there must be a line of token ids, but the input is empty");
  return torch::pad_sequence(texts, /*batch_first=*/true, kPadding);
}

void print_embeddings(torch::jit::Module& model, const torch::Tensor& tokens) {
  for (const torch::Tensor& row : embed(model, tokens, tokens != kPadding).unbind()) {
    const auto values = row.accessor<float, 1>();
    for (int64_t i = 0; i < values.size(0); ++i) std::cout << values[i] << (i + 1 < values.size(0) ? ' ' : '\n');
  }
}

/// The models take turns, so that a drift in the host's speed falls on all alike.
void print_times(std::vector<torch::jit::Module>& models, const torch::Tensor& tokens) {
  using Clock = std::chrono::steady_clock;
  constexpr int kCallsATurn = 5;
  const torch::Tensor is_real = tokens != kPadding;
  std::vector<std::vector<std::chrono::duration<double, std::milli>>> times(models.size());
  const auto take_turns = [&] {
    for (size_t i = 0; i < models.size(); ++i) {
      for (int call = 0; call < kCallsATurn; ++call) {
        const auto start = Clock::now();
        embed(models[i], tokens, is_real);
        times[i].emplace_back(Clock::now() - start);
      }
    }
  };
  take_turns();  // TorchScript optimises a model during its first calls.
  for (auto& each : times) each.clear();
  for (const auto end = Clock::now() + std::chrono::seconds(2); Clock::now() < end;) take_turns();
  for (auto& each : times) {
    std::sort(each.begin(), each.end());
    std::cout << each[each.size() / 2].count() << " ms, the median of " << each.size() << " calls\n";
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3 && argc < 5) {
    std::cerr << "usage: embed MODEL DEVICE [BATCH LENGTH [OTHER...]]\n";
    return 2;
  }
  const torch::Device device(argv[2]);
  std::vector<torch::jit::Module> models{torch::jit::load(argv[1], device)};
  for (int i = 5; i < argc; ++i) models.push_back(torch::jit::load(argv[i], device));
  const c10::InferenceMode inference;
  if (argc == 3) {
    print_embeddings(models[0], read_tokens(std::cin).to(device));
  } else {
    print_times(models, torch::randint(1, 1000, {std::stoll(argv[3]), std::stoll(argv[4])}, torch::kLong).to(device));
  }
  return 0;
} catch (const c10::Error& error) {
  std::cerr << "embed: " << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << "embed: " << error.what() << '\n';
  return 1;
}
