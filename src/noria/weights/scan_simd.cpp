// The kernels are written for vectors of 128 or 256 bits. They wait for memory, so that wider ones would gain little.
#define HWY_DISABLED_TARGETS (HWY_AVX3 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "noria/weights/scan_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <bit>

#include "noria/weights/scan.h"

HWY_BEFORE_NAMESPACE();
namespace noria::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

const ScanKernels* kernels() { return &reference::kKernels; }

#else

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<std::uint8_t, 32> kU8;
constexpr hn::Repartition<std::uint16_t, decltype(kU8)> kU16;
constexpr hn::Repartition<std::int32_t, decltype(kU8)> kI32;
constexpr hn::Repartition<std::uint32_t, decltype(kU8)> kU32;
constexpr hn::Repartition<std::uint64_t, decltype(kU8)> kU64;
constexpr std::size_t kLanes = hn::MaxLanes(kU8);
// A run of words has one bit for each in a 64-bit mask.
constexpr std::size_t kRunWords = 64;
constexpr std::uint64_t kTopBit = std::uint64_t{1} << 63;
constexpr std::size_t kCacheLine = 64;

HWY_INLINE auto load(const std::byte* bytes) { return hn::LoadU(kU8, reinterpret_cast<const std::uint8_t*>(bytes)); }
HWY_INLINE auto load_pairs(const std::byte* bytes) { return hn::BitCast(kU16, load(bytes)); }

// The low byte of every 16-bit lane of two vectors.
template <class V>
HWY_INLINE auto narrow(V first, V second) {
  return hn::ConcatEven(kU8, hn::BitCast(kU8, second), hn::BitCast(kU8, first));
}

template <std::size_t WordBytes>
HWY_INLINE auto equal_words(const std::byte* a, const std::byte* b) {
  if constexpr (WordBytes == 1) {
    return hn::Eq(load(a), load(b));
  } else {
    return hn::MaskFromVec(narrow(hn::VecFromMask(kU16, hn::Eq(load_pairs(a), load_pairs(b))),
                                  hn::VecFromMask(kU16, hn::Eq(load_pairs(a + kLanes), load_pairs(b + kLanes)))));
  }
}

// A bit for each word of a block, which is set if it has not changed.
using EqualBits = std::array<std::uint64_t, kBlockBytes / kRunWords>;

template <std::size_t WordBytes>
HWY_INLINE void compare_line(const std::byte* before, const std::byte* after, std::uint8_t* equal) {
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kCacheLine; i += kLanes * WordBytes) {
    hn::StoreMaskBits(kU8, equal_words<WordBytes>(before + i, after + i), equal + i / WordBytes / 8);
  }
}

// Finishes a comparison that has set the bits for the first `done` bytes.
template <std::size_t WordBytes>
std::size_t list_changes(Bytes before, Bytes after, std::size_t done, EqualBits& equal, BlockOffsets& offsets) {
  const std::size_t runs = before.size() / WordBytes / kRunWords;
  for (; done < runs * kRunWords * WordBytes; done += kCacheLine) {
    __builtin_prefetch(before.data() + kBlockBytes + done, 0, 2);
    compare_line<WordBytes>(&before[done], &after[done],
                            reinterpret_cast<std::uint8_t*>(equal.data()) + done / WordBytes / 8);
  }
  std::fill(equal.begin() + runs, equal.begin() + kBlockBytes / WordBytes / kRunWords, UINT64_MAX);
  std::uint16_t* out = offsets.data();
  for (std::size_t first = 0; first < runs; first += 64) {
    std::uint64_t quiet = 0;
#pragma GCC unroll 32
    for (std::size_t i = 0; i < 64; i += hn::MaxLanes(kU64)) {
      std::array<std::uint8_t, 8> bits;
      hn::StoreMaskBits(kU64, hn::Eq(hn::LoadU(kU64, &equal[first + i]), hn::Set(kU64, UINT64_MAX)), bits.data());
      quiet |= std::uint64_t{bits[0]} << i;
    }
    for (std::uint64_t busy = ~quiet; busy != 0; busy &= busy - 1) {
      const std::size_t run = first + std::countr_zero(busy);
      // A branch on each change would be mispredicted, so a few are written whether or not they exist. The top bit
      // keeps the compiler from testing for zero, and `volatile` from packing them into a vector.
      std::uint64_t changed = ~equal[run];
      std::uint16_t* const end = out + std::popcount(changed);
      do {
#pragma GCC unroll 3
        for (int i = 0; i < 3; ++i, changed &= changed - 1) {
          *static_cast<volatile std::uint16_t*>(out++) = run * kRunWords + std::countr_zero(changed | kTopBit);
        }
      } while (changed != 0);
      out = end;
    }
  }
  return (out - offsets.data()) + reference::find_changes_from(runs * kRunWords, before, after, WordBytes, out);
}

std::size_t find_changes(Bytes before, Bytes after, std::size_t word_bytes, BlockOffsets& offsets) {
  EqualBits equal;
  return (word_bytes == 2 ? list_changes<2> : list_changes<1>)(before, after, 0, equal, offsets);
}

// One segment's worth of HashLanes::add_segments.
class SegmentHash {
 public:
  HWY_INLINE explicit SegmentHash(const HashLanes& hash) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kVectors; ++i) {
      lanes_[i] = hn::Load(kU64, &hash.lanes[i * hn::MaxLanes(kU64)]);
      inputs_[i] = hn::Zero(kU64);
    }
  }

  HWY_INLINE void add_stripe(const std::byte* stripe, const std::byte* key) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kVectors; ++i) {
      const Vector input = hn::BitCast(kU64, load(stripe + i * kLanes));
      const Vector keyed = hn::Xor(input, hn::BitCast(kU64, load(key + i * kLanes)));
      lanes_[i] = hn::Add(lanes_[i], low_product(keyed, hn::ShiftRight<32>(keyed)));
      inputs_[i] = hn::Add(inputs_[i], input);
    }
  }

  // Each lane gets its neighbour's inputs only now, in one exchange for all the stripes.
  HWY_INLINE void scramble_into(HashLanes& hash, const std::byte* key) const {
    const Vector factor = hn::Set(kU64, HashLanes::kScrambleFactor);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kVectors; ++i) {
      const Vector sum = hn::Add(lanes_[i], hn::Shuffle01(inputs_[i]));
      const Vector keyed = hn::Xor(hn::Xor(sum, hn::ShiftRight<47>(sum)), hn::BitCast(kU64, load(key + i * kLanes)));
      const Vector high = hn::ShiftLeft<32>(low_product(hn::ShiftRight<32>(keyed), factor));
      hn::Store(hn::Add(low_product(keyed, factor), high), kU64, &hash.lanes[i * hn::MaxLanes(kU64)]);
    }
  }

 private:
  using Vector = hn::Vec<decltype(kU64)>;
  static constexpr std::size_t kVectors = HashLanes::kStripeBytes / kLanes;

  static HWY_INLINE Vector low_product(Vector a, Vector b) {
    return hn::MulEven(hn::BitCast(kU32, a), hn::BitCast(kU32, b));
  }

  Vector lanes_[kVectors];
  Vector inputs_[kVectors];
};

template <std::size_t WordBytes>
std::size_t hash_and_find_changes_in(Bytes before, Bytes after, BlockOffsets& offsets, std::size_t segments,
                                     std::array<HashLanes, 2>& hashes) {
  static_assert(HashLanes::kStripeBytes == kCacheLine);
  constexpr std::size_t kAhead = 2048;
  const std::byte* const secret = HashLanes::secret().data();
  EqualBits equal;
  auto* bits = reinterpret_cast<std::uint8_t*>(equal.data());
  const std::byte* old_line = before.data();
  const std::byte* new_line = after.data();
  for (std::size_t segment = 0; segment < segments; ++segment) {
    SegmentHash old_hash(hashes[0]);
    SegmentHash new_hash(hashes[1]);
    for (const std::byte* key = secret; key < secret + HashLanes::kScrambleKey; key += 8) {
      __builtin_prefetch(old_line + kAhead, 0, 3);
      __builtin_prefetch(new_line + kAhead, 0, 3);
      old_hash.add_stripe(old_line, key);
      new_hash.add_stripe(new_line, key);
      compare_line<WordBytes>(old_line, new_line, bits);
      old_line += kCacheLine;
      new_line += kCacheLine;
      bits += kCacheLine / WordBytes / 8;
    }
    old_hash.scramble_into(hashes[0], secret + HashLanes::kScrambleKey);
    new_hash.scramble_into(hashes[1], secret + HashLanes::kScrambleKey);
  }
  return list_changes<WordBytes>(before, after, segments * HashLanes::kSegmentBytes, equal, offsets);
}

std::size_t hash_and_find_changes(Bytes before, Bytes after, std::size_t word_bytes, BlockOffsets& offsets,
                                  std::size_t segments, std::array<HashLanes, 2>& hashes) {
  const auto kernel = word_bytes == 2 ? hash_and_find_changes_in<2> : hash_and_find_changes_in<1>;
  return kernel(before, after, offsets, segments, hashes);
}

// Each word shifted right, in a byte of its own. Bits above the exponent are left for the caller to mask.
template <std::size_t WordBytes>
HWY_INLINE auto shifted_words(const std::byte* words, int shift) {
  const auto first = hn::ShiftRightSame(load_pairs(words), shift);
  if constexpr (WordBytes == 1) {
    return hn::BitCast(kU8, first);
  } else {
    return narrow(first, hn::ShiftRightSame(load_pairs(words + kLanes), shift));
  }
}

// Replaces each value by the total of those before it, and writes the total of all after the last.
// Four at a time: [a, b, c, d] -> [a, a+b, b+c, c+d] -> [a, a+b, a+b+c, a+b+c+d].
HWY_INLINE void accumulate(std::int32_t* values, std::size_t count) {
  constexpr hn::Full128<std::int32_t> kFour;
  auto carry = hn::Zero(kFour);
  for (std::size_t i = 0; i < count; i += 4) {
    const auto own = hn::Load(kFour, values + i);
    auto sums = hn::Add(own, hn::ShiftLeftLanes<1>(kFour, own));
    sums = hn::Add(sums, hn::ShiftLeftLanes<2>(kFour, sums));
    hn::Store(hn::Add(hn::Sub(sums, own), carry), kFour, values + i);
    carry = hn::Add(carry, hn::Broadcast<3>(sums));
  }
  values[count] = hn::GetLane(carry);
}

// A byte shuffle looks up 16 bytes, so the hazards' low and high bytes have a table each.
class HazardLookup {
 public:
  using Vector = hn::Vec<decltype(kU8)>;

  explicit HazardLookup(const HazardTable& table)
      : mask_(hn::Set(kU8, table.format.exponent_mask)), first_(hn::Set(kU8, table.first_exponent)) {
    alignas(16) std::array<std::uint8_t, kClasses> low;
    alignas(16) std::array<std::uint8_t, kClasses> high;
    for (std::size_t i = 0; i < kClasses; ++i) {
      low[i] = table.hazards[i] & 0xff;
      high[i] = table.hazards[i] >> 8;
    }
    low_ = hn::LoadDup128(kU8, low.data());
    high_ = hn::LoadDup128(kU8, high.data());
  }

  HWY_INLINE Vector classes(Vector shifted) const {
    return hn::Min(hn::SaturatedSub(hn::And(shifted, mask_), first_), hn::Set(kU8, kClasses - 1));
  }

  // The total for each eight classes, in a 64-bit lane. A class with its top bit set counts for nothing.
  HWY_INLINE auto sums(Vector classes) const {
    return hn::Add(hn::SumsOf8(hn::TableLookupBytesOr0(low_, classes)),
                   hn::ShiftLeft<8>(hn::SumsOf8(hn::TableLookupBytesOr0(high_, classes))));
  }

 private:
  Vector mask_;
  Vector first_;
  Vector low_;
  Vector high_;
};

template <std::size_t WordBytes>
void sum_hazards_in(Bytes block, const HazardTable& table, BlockHazards& result, const std::byte* upcoming) {
  const HazardLookup lookup(table);
  const int shift = static_cast<int>(table.format.exponent_shift);
  const auto group_sums = [&](std::size_t word) HWY_ATTR {
    const auto classes = lookup.classes(shifted_words<WordBytes>(&block[word * WordBytes], shift));
    hn::Store(classes, kU8, &result.classes[word]);
    return hn::BitCast(kI32, lookup.sums(classes));
  };

  const std::size_t words = block.size() / WordBytes / kRunWords * kRunWords;
  for (std::size_t word = 0; word < words; word += 2 * kLanes) {
    for (std::size_t line = 0; line < 2 * kLanes * WordBytes; line += kCacheLine) {
      __builtin_prefetch(upcoming + word * WordBytes + line, 0, 2);
    }
    const auto sums = hn::ConcatEven(kI32, group_sums(word + kLanes), group_sums(word));
    hn::Store(sums, kI32, &result.sums[word / kGroupWords]);
  }
  accumulate(result.sums.data(), words / kGroupWords);
  reference::sum_hazards_from(words, block, table, result);
}

void sum_hazards(Bytes block, const HazardTable& table, BlockHazards& result, const std::byte* upcoming) {
  (table.format.bytes == 2 ? sum_hazards_in<2> : sum_hazards_in<1>)(block, table, result, upcoming);
}

// As shifted_words, but two vectors' words take turns, which spares the moves across lanes.
template <std::size_t WordBytes>
HWY_INLINE auto shuffled_words(const std::byte* words, int shift) {
  const auto first = hn::BitCast(kU8, hn::ShiftRightSame(load_pairs(words), shift));
  if constexpr (WordBytes == 1) {
    return first;
  } else {
    return hn::OddEven(hn::BitCast(kU8, hn::ShiftLeft<8>(hn::ShiftRightSame(load_pairs(words + kLanes), shift))),
                       first);
  }
}

// Row w has the top bit set in the lanes where shuffled_words puts word w and those after it.
template <std::size_t WordBytes>
constexpr auto kBlanks = [] {
  std::array<std::uint8_t, kLanes * kLanes> blanks{};
  for (std::size_t i = 0; i < blanks.size(); ++i) {
    const std::size_t lane = i % kLanes;
    blanks[i] = lane / WordBytes + lane % WordBytes * kLanes / 2 >= i / kLanes ? 0x80 : 0;
  }
  return blanks;
}();

// The running sum stays spread over a vector's lanes, which are added up only for the few words that are asked for.
template <std::size_t WordBytes>
std::int32_t find_starts_in(Bytes block, const HazardTable& table, std::span<const std::uint16_t> words,
                            std::int32_t* starts, const std::byte* upcoming) {
  const HazardLookup lookup(table);
  const int shift = static_cast<int>(table.format.exponent_shift);
  const std::size_t whole = block.size() / WordBytes / kLanes * kLanes;
  alignas(64) std::array<std::uint8_t, kBlockBytes / WordBytes> classes;
  alignas(64) std::array<std::uint64_t, kBlockBytes / WordBytes / 8> earlier;
  auto total = hn::Zero(kU64);
#pragma GCC unroll 4
  for (std::size_t word = 0; word < whole; word += kLanes) {
    __builtin_prefetch(upcoming + word * WordBytes, 0, 2);
    const auto own = lookup.classes(shuffled_words<WordBytes>(&block[word * WordBytes], shift));
    hn::Store(own, kU8, &classes[word]);
    hn::Store(total, kU64, &earlier[word / 8]);
    total = hn::Add(total, lookup.sums(own));
  }
  std::size_t done = 0;
  for (; done < words.size() && words[done] < whole; ++done) {
    const std::size_t lane = words[done] % kLanes;
    const std::size_t word = words[done] - lane;
    const auto before = hn::Or(hn::Load(kU8, &classes[word]), hn::LoadU(kU8, &kBlanks<WordBytes>[lane * kLanes]));
    starts[done] = hn::GetLane(hn::SumOfLanes(kU64, hn::Add(hn::Load(kU64, &earlier[word / 8]), lookup.sums(before))));
  }
  const std::int32_t sum = hn::GetLane(hn::SumOfLanes(kU64, total));
  return reference::find_starts_from(whole, sum, block, table, words.subspan(done), starts + done);
}

std::int32_t find_starts(Bytes block, const HazardTable& table, std::span<const std::uint16_t> words,
                         std::int32_t* starts, const std::byte* upcoming) {
  return (table.format.bytes == 2 ? find_starts_in<2> : find_starts_in<1>)(block, table, words, starts, upcoming);
}

std::size_t find_group(const BlockHazards& block, std::size_t from, std::int32_t point) {
  const auto limit = hn::Set(kI32, point);
  for (;; from += kScanSlack) {
    std::size_t above = 0;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kScanSlack; i += hn::MaxLanes(kI32)) {
      above += hn::CountTrue(kI32, hn::Gt(hn::LoadU(kI32, &block.sums[from + 1 + i]), limit));
    }
    if (above != 0) return from + kScanSlack - above;
  }
}

const ScanKernels* kernels() {
  static constexpr ScanKernels kKernels = {find_changes, hash_and_find_changes, sum_hazards, find_starts, find_group};
  return &kKernels;
}

#endif

}  // namespace noria::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace noria {

HWY_EXPORT(kernels);

const ScanKernels& scan_kernels() { return *HWY_DYNAMIC_DISPATCH(kernels)(); }

}  // namespace noria
#endif
