// The native half of `leanops/_snapshot.py`, which calls these functions by ctypes. The GIL is held throughout.

#include <c10/core/TensorImpl.h>
#include <leanops/export.h>

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

namespace leanops::snapshot {

/// A word of memory, with the value that it had.
struct Word {
  const uint64_t* address;
  uint64_t value;

  bool holds() const { return *address == value; }
};

/// A tensor, with all that a graph's guards ask of it.
class TensorFacts {
 public:
  explicit TensorFacts(const c10::TensorImpl* tensor)
      : tensor_(tensor),
        keys_(tensor->key_set()),
        dtype_(tensor->dtype()),
        device_(tensor->device()),
        requires_grad_(tensor->requires_grad()),
        sizes_(tensor->sizes()),
        strides_(tensor->strides()) {}

  /// The keys come first, since some kinds of tensor have no strides to ask for.
  bool hold() const {
    return tensor_->key_set() == keys_ && tensor_->dtype() == dtype_ && tensor_->device() == device_ &&
           tensor_->requires_grad() == requires_grad_ && tensor_->sizes().equals(sizes_) &&
           tensor_->strides().equals(strides_);
  }

 private:
  const c10::TensorImpl* tensor_;
  c10::DispatchKeySet keys_;
  caffe2::TypeMeta dtype_;
  c10::Device device_;
  bool requires_grad_;
  c10::SmallVector<int64_t, 2> sizes_, strides_;
};

struct Snapshot {
  std::vector<Word> words;
  std::vector<TensorFacts> tensors;

  /// Stops at the first change: what follows it may have been freed. No address depends on an earlier load, so the
  /// processor overlaps the cache misses.
  bool holds() const {
    return std::all_of(words.begin(), words.end(), [](const Word& word) { return word.holds(); }) &&
           std::all_of(tensors.begin(), tensors.end(), [](const TensorFacts& facts) { return facts.hold(); });
  }
};

/// How a Python object starts, in a build with a GIL.
struct Object {
  int64_t references;
  const void* type;
};

namespace {

/// By a dict's address. Snapshots point into it, and Python may still change a dict while the process exits.
std::unordered_map<const void*, uint64_t>& change_counts() {
  static auto* counts = new std::unordered_map<const void*, uint64_t>();
  return *counts;
}

constexpr int dict_modified = 1;  // PyDict_EVENT_MODIFIED
const void* str_type = nullptr;
const Object* (*dict_item)(const void* dict, const Object* key) = nullptr;

}  // namespace

extern "C" {

/// Returns null if a word has changed already, or a tensor has no sizes or strides.
LEANOPS_API Snapshot* leanops_take_snapshot(const Word* words, size_t word_count, const c10::TensorImpl* const* tensors,
                                            size_t tensor_count) {
  try {
    Snapshot snapshot{{words, words + word_count}, {}};
    if (!snapshot.holds()) return nullptr;
    snapshot.tensors = std::vector<TensorFacts>(tensors, tensors + tensor_count);
    return new Snapshot(std::move(snapshot));
  } catch (const std::exception&) {
    return nullptr;
  }
}

LEANOPS_API bool leanops_snapshot_holds(const Snapshot* snapshot) {
  return snapshot->holds();
}

LEANOPS_API void leanops_free_snapshot(const Snapshot* snapshot) {
  delete snapshot;
}

/// The word in which `leanops_count_change` counts the changes of a dict, its death among them.
LEANOPS_API const uint64_t* leanops_change_count(const void* dict) {
  return &change_counts()[dict];
}

/// Takes `PyUnicode_Type` and `PyDict_GetItem`, since the library does not link Python.
LEANOPS_API void leanops_prepare_counting(const void* str, decltype(dict_item) item) {
  str_type = str;
  dict_item = item;
}

/// A `PyDict_WatchCallback`, which runs before the change. Setting an attribute to what it is, as `train()` does in
/// each step, is no change. Only a str can be looked up here, since another key's hash may run Python code.
LEANOPS_API int leanops_count_change(int event, const void* dict, const Object* key, const Object* value) {
  if (event == dict_modified && key->type == str_type && dict_item(dict, key) == value) return 0;
  if (const auto found = change_counts().find(dict); found != change_counts().end()) ++found->second;
  return 0;
}

}  // extern "C"

}  // namespace leanops::snapshot
