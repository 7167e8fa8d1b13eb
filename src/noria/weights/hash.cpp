#include "noria/weights/hash.h"

#include <fmt/format.h>
#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
// Redirects the calls below to versions that pick AVX2 or AVX-512 at run time.
#include <xxh_x86dispatch.h>
#endif

#include <charconv>
#include <cstring>
#include <new>

namespace noria {
namespace {

Hash canonical(XXH128_hash_t value) {
  XXH128_canonical_t form;
  XXH128_canonicalFromHash(&form, value);
  Hash hash;
  std::memcpy(hash.bytes.data(), form.digest, hash.bytes.size());
  return hash;
}

XXH3_state_t* state_of(void* state) { return static_cast<XXH3_state_t*>(state); }

// The library picks its instructions in the first long call, without a lock. This makes that call before any thread.
[[maybe_unused]] const Hash kFirstCall = hash_bytes(std::array<std::byte, 1024>{});

}  // namespace

std::string Hash::hex() const { return fmt::format("{:02x}", fmt::join(bytes, "")); }

std::optional<Hash> Hash::parse(std::string_view hex) {
  Hash hash;
  if (hex.size() != 2 * hash.bytes.size() || hex.find_first_not_of("0123456789abcdef") != std::string_view::npos) {
    return std::nullopt;
  }
  for (std::size_t i = 0; i < hash.bytes.size(); ++i) {
    std::from_chars(hex.data() + 2 * i, hex.data() + 2 * i + 2, hash.bytes[i], 16);
  }
  return hash;
}

Hasher::Hasher() : state_(XXH3_createState(), [](void* state) { XXH3_freeState(state_of(state)); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_128bits_reset(state_of(state_.get()));
}

void Hasher::update(Bytes bytes) { XXH3_128bits_update(state_of(state_.get()), bytes.data(), bytes.size()); }

Hash Hasher::finish() const { return canonical(XXH3_128bits_digest(state_of(state_.get()))); }

Hash hash_bytes(Bytes bytes) { return canonical(XXH3_128bits(bytes.data(), bytes.size())); }

}  // namespace noria
