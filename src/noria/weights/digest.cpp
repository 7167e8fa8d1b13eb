#include "noria/weights/digest.h"

#include <bit>
#include <mutex>

#include "noria/base/parallel.h"
#include "noria/weights/words.h"

namespace noria {
namespace {

using Lanes = std::array<std::uint32_t, 4>;
// Words of a row that share a factor.
constexpr std::size_t kStretch = 1024;
constexpr std::size_t kWordsPerTask = 1 << 20;

// The output function of SplitMix64, after its increment.
constexpr std::uint64_t mix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

constexpr auto kKeys = [] {
  std::array<std::array<std::int16_t, kStretch>, 4> keys{};
  for (std::size_t i = 0; i < kStretch; ++i) {
    for (std::size_t lane = 0; lane < 4; ++lane) keys[lane][i] = static_cast<std::int16_t>(mix(i) >> 16 * lane | 1);
  }
  return keys;
}();

// The compiler makes multiply-adds of 16-bit pairs of this.
template <class Word>
Lanes dot_with_keys(Bytes words, std::size_t first_key) {
  std::uint32_t a = 0, b = 0, c = 0, d = 0;
  for (std::size_t i = 0; i < words.size() / sizeof(Word); ++i) {
    const auto word = static_cast<std::int16_t>(load_word<Word>(words, i));
    a += word * kKeys[0][first_key + i];
    b += word * kKeys[1][first_key + i];
    c += word * kKeys[2][first_key + i];
    d += word * kKeys[3][first_key + i];
  }
  return {a, b, c, d};
}

template <class Word>
void add_row(Lanes& lanes, std::uint64_t row_seed, std::size_t column, Bytes words) {
  while (!words.empty()) {
    const Bytes stretch = slice(words, 0, (kStretch - column % kStretch) * sizeof(Word));
    const Lanes sums = dot_with_keys<Word>(stretch, column % kStretch);
    const std::uint64_t low = mix(row_seed + column / kStretch), high = mix(low);
    const auto factors = std::bit_cast<Lanes>(std::array{low, high});
    for (std::size_t lane = 0; lane < 4; ++lane) lanes[lane] += (factors[lane] | 1) * sums[lane];
    column += stretch.size() / sizeof(Word);
    words = words.subspan(stretch.size());
  }
}

}  // namespace

Digest::Digest(const Hash& hash) : lanes_(std::bit_cast<Lanes>(hash)) {}

Digest Digest::of(const TensorView& part, const Shape& offset, const Shape& whole) {
  if (part.data.empty()) return {};
  const WordFormat format = WordFormat::of(part.dtype);
  const std::size_t element_bytes = format.bytes * format.words_per_element;
  const std::size_t row_bytes = element_bytes * (whole.empty() ? 1 : whole.back());
  const std::size_t own_row_bytes = element_bytes * (whole.empty() ? 1 : part.shape.back());
  const Strides strides(Box::whole(whole), {offset, part.shape}, element_bytes);
  const Hash identity = hash_bytes(bytes_of(part.name + ' ' + TensorSpec{"", part.dtype, whole}.describe()));
  const std::uint64_t seed = std::bit_cast<std::array<std::uint64_t, 2>>(identity)[0];

  Digest total;
  std::mutex adding;
  const std::size_t task_bytes = kWordsPerTask * format.bytes;
  parallel_for((part.data.size() + task_bytes - 1) / task_bytes, [&](std::size_t task) {
    Digest sum;
    const std::size_t end = std::min(part.data.size(), (task + 1) * task_bytes);
    for (std::size_t at = task * task_bytes; at < end;) {
      const Bytes row = part.data.subspan(at, std::min(end - at, own_row_bytes - at % own_row_bytes));
      const std::size_t place = strides.place_of(at);
      with_word_type(format, [&]<class Word>(Word) {
        add_row<Word>(sum.lanes_, mix(seed + place / row_bytes), place % row_bytes / sizeof(Word), row);
      });
      at += row.size();
    }
    const std::lock_guard lock(adding);
    total += sum;
  });
  return total;
}

Digest& Digest::operator+=(const Digest& other) {
  for (std::size_t lane = 0; lane < lanes_.size(); ++lane) lanes_[lane] += other.lanes_[lane];
  return *this;
}

Hash Digest::hash() const { return std::bit_cast<Hash>(lanes_); }

}  // namespace noria
