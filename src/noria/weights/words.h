#pragma once

#include <cstdint>
#include <cstring>

#include "noria/base/bytes.h"
#include "noria/weights/dtype.h"

namespace noria {

// The codec sees any tensor as words of one or two bytes. A float that fits a word lends it its exponent; every other
// word has exponent 0.
struct WordFormat {
  std::size_t bytes = 1;
  unsigned exponent_shift = 0;
  unsigned exponent_mask = 0;
  // Above 1 for dtypes wider than a word.
  std::size_t words_per_element = 1;

  unsigned exponent(unsigned word) const { return (word >> exponent_shift) & exponent_mask; }

  static WordFormat of(Dtype dtype) {
    switch (dtype) {
      case Dtype::kBF16:
        return {2, 7, 255};
      case Dtype::kF16:
        return {2, 10, 31};
      case Dtype::kF8E4M3:
      case Dtype::kF8E4M3Fnuz:
        return {1, 3, 15};
      case Dtype::kF8E5M2:
      case Dtype::kF8E5M2Fnuz:
        return {1, 2, 31};
      case Dtype::kF8E8M0:
        return {1, 0, 255};
      default:
        return dtype_bits(dtype) < 16 ? WordFormat{} : WordFormat{2, 0, 0, dtype_bits(dtype) / 16};
    }
  }
};

// Calls `body` with a zero of the type of the format's words.
template <class Body>
decltype(auto) with_word_type(const WordFormat& format, const Body& body) {
  return format.bytes == 2 ? body(std::uint16_t{}) : body(std::uint8_t{});
}

// Tensors in files need not be aligned.
template <class Word>
Word load_word(Bytes words, std::size_t index) {
  Word word;
  std::memcpy(&word, words.data() + index * sizeof word, sizeof word);
  return word;
}

template <class Word>
void store_word(MutableBytes words, std::size_t index, Word word) {
  std::memcpy(words.data() + index * sizeof word, &word, sizeof word);
}

// The elements that some changed words, given in rising order, belong to. Packed 4- and 6-bit types count in bytes.
inline std::size_t count_elements(std::span<const std::uint16_t> changed_words, const WordFormat& format) {
  if (format.words_per_element == 1) return changed_words.size();
  std::size_t count = 0;
  std::size_t last = SIZE_MAX;
  for (const std::size_t word : changed_words) {
    count += word / format.words_per_element != last;
    last = word / format.words_per_element;
  }
  return count;
}

}  // namespace noria
