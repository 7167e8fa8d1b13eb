#include "noria/weights/hash_lanes.h"

#include <bit>

#include "noria/weights/words.h"

namespace noria {
namespace {

using Lanes = decltype(HashLanes::lanes);

void add_stripe(Lanes& lanes, Bytes stripe, Bytes key) {
  for (std::size_t i = 0; i < lanes.size(); ++i) {
    const std::uint64_t keyed = load_word<std::uint64_t>(stripe, i) ^ load_word<std::uint64_t>(key, i);
    lanes[i] += load_word<std::uint64_t>(stripe, i ^ 1) + (keyed >> 32) * (keyed & UINT32_MAX);
  }
}

void add_stripes(Lanes& lanes, Bytes stripes) {
  const Bytes secret = HashLanes::secret();
  for (std::size_t i = 0; i < stripes.size() / HashLanes::kStripeBytes; ++i) {
    add_stripe(lanes, stripes.subspan(i * HashLanes::kStripeBytes), secret.subspan(8 * i));
  }
}

std::uint64_t merge_lanes(const Lanes& lanes, Bytes key, std::uint64_t sum) {
  for (std::size_t i = 0; i < lanes.size(); i += 2) {
    const auto product = static_cast<__uint128_t>(lanes[i] ^ load_word<std::uint64_t>(key, i)) *
                         (lanes[i + 1] ^ load_word<std::uint64_t>(key, i + 1));
    sum += static_cast<std::uint64_t>(product ^ product >> 64);
  }
  sum = (sum ^ sum >> 37) * 0x165667919E3779F9;
  return sum ^ sum >> 32;
}

}  // namespace

Bytes HashLanes::secret() {
  // XXH3's default secret.
  alignas(64) static constexpr std::array<std::uint64_t, 24> kSecret = {
      0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072, 0x78E5C0CC4EE679CB,
      0x2172FFCC7DD05A82, 0x8E2443F7744608B8, 0x4C263A81E69035E0, 0xCB00C391BB52283C, 0xA32E531B8B65D088,
      0x4EF90DA297486471, 0xD8ACDEA946EF1938, 0x3F349CE33F76FAA8, 0x1D4F0BC7C7BBDCF9, 0x3159B4CD4BE0518A,
      0x647378D9C97E9FC8, 0xC3EBD33483ACC5EA, 0xEB6313FAFFA081C5, 0x49DAF0B751DD0D17, 0x9E68D429265516D3,
      0xFCA1477D58BE162B, 0xCE31D07AD1B8F88F, 0x280416958F3ACB45, 0x7E404BBBCAFBD7AF};
  return std::as_bytes(std::span(kSecret));
}

void HashLanes::add_segments(Bytes segments) {
  const Bytes key = secret().subspan(kScrambleKey);
  for (; !segments.empty(); segments = segments.subspan(kSegmentBytes)) {
    add_stripes(lanes, segments.first(kSegmentBytes));
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      lanes[i] = (lanes[i] ^ lanes[i] >> 47 ^ load_word<std::uint64_t>(key, i)) * kScrambleFactor;
    }
  }
}

Hash HashLanes::finish(Bytes end, std::size_t input_bytes) const {
  const Lanes first = HashLanes().lanes;
  Lanes last = lanes;
  const std::size_t rest = (input_bytes - 1) % kSegmentBytes + 1;
  add_stripes(last, end.last(rest).first(rest - 1));
  add_stripe(last, end.last(kStripeBytes), secret().last(kStripeBytes + 7));
  const std::array halves = {
      __builtin_bswap64(merge_lanes(last, secret().last(kStripeBytes + 11), ~(input_bytes * first[2]))),
      __builtin_bswap64(merge_lanes(last, secret().subspan(11), input_bytes * first[1]))};
  return {std::bit_cast<decltype(Hash::bytes)>(halves)};
}

}  // namespace noria
