#include "ops/cudnn_dropout/saved_state.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "ops/common/checks.h"
#include "ops/common/torch_internals.h"

namespace leanops {
namespace {

constexpr const char* kOwner = "CudnnDropoutState";
constexpr std::array<char, 8> kMagic = {'l', 'e', 'a', 'n', 'd', 'r', 'o', 'p'};
constexpr uint32_t kVersion = 1;

struct Header {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t checksum;  // of everything after it
  int64_t seed;
  uint64_t calls;
  uint64_t generator_bytes;
};
static_assert(sizeof(Header) == 40 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Header is stored as it is in memory");

constexpr auto kCrcTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0xedb88320);
    table[byte] = crc;
  }
  return table;
}();

/// The CRC-32 of ISO 3309, which zlib also computes.
uint32_t checksum_of(const uint8_t* saved, size_t size) {
  uint32_t crc = ~0U;
  for (size_t i = offsetof(Header, seed); i < size; ++i) crc = kCrcTable[(crc ^ saved[i]) & 0xff] ^ (crc >> 8);
  return ~crc;
}

}  // namespace

at::Tensor encode_state(const SavedState& state) {
  const Header header{kMagic, kVersion, 0, state.seed, state.calls, state.generators.size()};
  const size_t size = sizeof(Header) + state.generators.size();
  at::Tensor saved = internals::empty_on_host(static_cast<int64_t>(size), at::kByte);
  auto* bytes = saved.mutable_data_ptr<uint8_t>();
  std::memcpy(bytes, &header, sizeof(Header));
  std::copy(state.generators.begin(), state.generators.end(), bytes + sizeof(Header));
  const uint32_t checksum = checksum_of(bytes, size);
  std::memcpy(bytes + offsetof(Header, checksum), &checksum, sizeof(checksum));
  return saved;
}

SavedState decode_state(const at::Tensor& saved) {
  LEANOPS_CHECK_TYPE(saved.scalar_type() == at::kByte, kOwner, "state must be uint8, but got ",
                     dtype_name(saved.scalar_type()));
  LEANOPS_CHECK_VALUE(saved.dim() == 1, kOwner, "state must be 1-D, but got shape ", saved.sizes());
  LEANOPS_CHECK_VALUE(saved.layout() == at::kStrided && !saved.is_meta(), kOwner,
                      "state must be a dense tensor with data, but got a ", saved.layout(), " one on ", saved.device());
  const at::Tensor on_host = saved.cpu().resolve_neg().contiguous();
  const auto* bytes = on_host.const_data_ptr<uint8_t>();
  const size_t size = on_host.nbytes();

  LEANOPS_CHECK_VALUE(size >= sizeof(Header), kOwner, "state is truncated: it has ", size,
                      " bytes, and its header alone takes ", sizeof(Header));
  Header header{};
  std::memcpy(&header, bytes, sizeof(Header));
  LEANOPS_CHECK_VALUE(header.magic == kMagic && header.version != 0, kOwner,
                      "state is corrupt, or did not come from get_state(): its header is unknown");
  LEANOPS_CHECK_VALUE(header.version <= kVersion, kOwner, "state has format version ", header.version,
                      ", but this leanops reads up to version ", kVersion, "; upgrade leanops");
  const size_t present = size - sizeof(Header);
  LEANOPS_CHECK_VALUE(present == header.generator_bytes, kOwner, "state is ",
                      present < header.generator_bytes ? "truncated" : "corrupt", ": it has ", present,
                      " bytes of generators, but its header says ", header.generator_bytes);
  LEANOPS_CHECK_VALUE(checksum_of(bytes, size) == header.checksum, kOwner,
                      "state is corrupt: its checksum does not match");
  return {header.seed, header.calls, {bytes + sizeof(Header), bytes + size}};
}

}  // namespace leanops
