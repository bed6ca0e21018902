#pragma once

// When a pass is replayed: if one with the same signature has been recorded.

#include <mutex>
#include <unordered_map>

#include "ops/plan/recorder.h"

namespace leanops::ops::plan {

/// Everything that decides a pass's launches, but for addresses and keys.
struct Signature {
  c10::SmallVector<int64_t, 512> words;
  at::Device device{at::kCPU};

  /// Has the inputs' sizes, strides, dtypes and alignments, and torch's settings. Gives nothing unless the pass is on
  /// one GPU, with nothing looking on, and outside the capture of a CUDA graph.
  static std::optional<Signature> of(at::TensorList inputs);
};

/// Keeps a `Value` for up to `kMost` signatures. Threads may share it.
template <class Value, size_t kMost>
class SignatureCache {
 public:
  /// Gives nothing for a signature that has not been stored.
  std::optional<std::shared_ptr<const Value>> find(const Signature& signature) {
    const std::lock_guard lock(mutex_);
    const auto [first, last] = entries_.equal_range(hash_of(signature));
    for (auto entry = first; entry != last; ++entry) {
      if (at::IntArrayRef(signature.words).equals(entry->second.first)) return entry->second.second;
    }
    return std::nullopt;
  }

  void store(const Signature& signature, const std::shared_ptr<const Value>& value) {
    const std::lock_guard lock(mutex_);
    const size_t hash = hash_of(signature);
    entries_.erase(hash);
    if (entries_.size() >= kMost) entries_.clear();
    entries_.emplace(hash, Entry{{signature.words.begin(), signature.words.end()}, value});
  }

 private:
  using Entry = std::pair<std::vector<int64_t>, std::shared_ptr<const Value>>;

  static size_t hash_of(const Signature& signature) {
    const auto& words = signature.words;
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)});
  }

  std::mutex mutex_;
  std::unordered_map<size_t, Entry> entries_;
};

}  // namespace leanops::ops::plan
