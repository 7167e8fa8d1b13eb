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

template <std::size_t WordBytes>
std::size_t find_changes_in(Bytes before, Bytes after, BlockOffsets& offsets) {
  const std::size_t words = before.size() / WordBytes / kRunWords * kRunWords;
  // This loop is kept short, so that many loads are on their way at once.
  std::array<std::uint64_t, kBlockBytes / kRunWords> equal;
  for (std::size_t word = 0; word < words; word += kLanes) {
    hn::StoreMaskBits(kU8, equal_words<WordBytes>(&before[word * WordBytes], &after[word * WordBytes]),
                      reinterpret_cast<std::uint8_t*>(equal.data()) + word / 8);
  }
  std::uint16_t* out = offsets.data();
  for (std::size_t run = 0; run < words; run += kRunWords) {
    // Memory would be idle during this loop, so it fetches what usually comes next.
    for (std::size_t line = 0; line < kRunWords * WordBytes; line += kCacheLine) {
      __builtin_prefetch(before.data() + kBlockBytes + run * WordBytes + line, 0, 2);
    }
    // A branch on each change would be mispredicted, so a few are written whether or not they exist. The top bit keeps
    // the compiler from testing for zero.
    std::uint64_t changed = ~equal[run / kRunWords];
    std::uint16_t* const end = out + std::popcount(changed);
    do {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i, changed &= changed - 1) *out++ = run + std::countr_zero(changed | kTopBit);
    } while (changed != 0);
    out = end;
  }
  return (out - offsets.data()) + reference::find_changes_from(words, before, after, WordBytes, out);
}

std::size_t find_changes(Bytes before, Bytes after, std::size_t word_bytes, BlockOffsets& offsets) {
  return word_bytes == 2 ? find_changes_in<2>(before, after, offsets) : find_changes_in<1>(before, after, offsets);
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
template <class D>
class HazardLookup {
 public:
  explicit HazardLookup(const HazardTable& table) {
    alignas(16) std::array<std::uint8_t, kClasses> low;
    alignas(16) std::array<std::uint8_t, kClasses> high;
    for (std::size_t i = 0; i < kClasses; ++i) {
      low[i] = table.hazards[i] & 0xff;
      high[i] = table.hazards[i] >> 8;
    }
    low_ = hn::LoadDup128(D(), low.data());
    high_ = hn::LoadDup128(D(), high.data());
  }

  // The total for each eight classes, in a 64-bit lane. A class with its top bit set counts for nothing.
  HWY_INLINE auto sums(hn::Vec<D> classes) const {
    return hn::Add(hn::SumsOf8(hn::TableLookupBytesOr0(low_, classes)),
                   hn::ShiftLeft<8>(hn::SumsOf8(hn::TableLookupBytesOr0(high_, classes))));
  }

 private:
  hn::Vec<D> low_;
  hn::Vec<D> high_;
};

template <std::size_t WordBytes>
void sum_hazards_in(Bytes block, const HazardTable& table, BlockHazards& result, const std::byte* upcoming) {
  const HazardLookup<std::remove_const_t<decltype(kU8)> > lookup(table);
  const int shift = static_cast<int>(table.format.exponent_shift);
  const auto mask = hn::Set(kU8, table.format.exponent_mask);
  const auto first = hn::Set(kU8, table.first_exponent);
  const auto last = hn::Set(kU8, kClasses - 1);
  const auto group_sums = [&](std::size_t word) HWY_ATTR {
    const auto exponents = hn::And(shifted_words<WordBytes>(&block[word * WordBytes], shift), mask);
    const auto classes = hn::Min(hn::SaturatedSub(exponents, first), last);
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

void find_starts(const BlockHazards& block, const HazardTable& table, std::span<const std::uint16_t> words,
                 std::int32_t* starts) {
  using D = hn::Full128<std::uint8_t>;
  // Eight bytes from the right place in this blank a word's class and those after it in the group.
  static constexpr auto kBlanks = [] {
    std::array<std::uint8_t, 3 * kGroupWords> blanks{};
    std::fill(blanks.begin() + kGroupWords, blanks.end(), 0x80);
    return blanks;
  }();
  const HazardLookup<D> lookup(table);
  for (const std::size_t word : words) {
    const std::size_t lane = word % kGroupWords;
    const auto earlier =
        hn::Or(hn::LoadU(D(), &block.classes[word - lane]), hn::LoadU(D(), &kBlanks[kGroupWords - lane]));
    *starts++ = block.sums[word / kGroupWords] + hn::GetLane(lookup.sums(earlier));
  }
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
  static constexpr ScanKernels kKernels = {find_changes, sum_hazards, find_starts, find_group};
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
