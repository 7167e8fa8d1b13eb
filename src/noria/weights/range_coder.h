#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "noria/base/bytes.h"

// A range coder with 64 bits of state that moves 32 bits at a time. A symbol is an interval of [0, 2^bits), with bits
// at most 24.
namespace noria {

inline constexpr std::uint64_t kMinRange = std::uint64_t{1} << 32;

// The chance that a flag is clear, in 65536ths. It moves by a half at first and by 1/128 in the end.
class FlagModel {
 public:
  FlagModel() = default;
  // Starts from a guess that is worth as much as `seen` flags, at most 64.
  FlagModel(std::uint32_t chance, std::uint16_t seen) : chance_(chance), seen_(seen), rate_(std::bit_width(seen)) {}

  std::uint32_t chance() const { return chance_; }
  void learn(bool flag) {
    chance_ = flag ? chance_ - (chance_ >> rate_) : chance_ + ((65536 - chance_) >> rate_);
    if (seen_ < 64) [[unlikely]]
      rate_ = std::bit_width(++seen_);
  }

 private:
  std::uint32_t chance_ = 32768;
  std::uint16_t seen_ = 1;
  std::uint16_t rate_ = 1;
};

class RangeEncoder {
 public:
  // The buffer starts empty and outlives the encoder. Were it a member, the encoder could not stay in registers.
  explicit RangeEncoder(std::vector<std::uint32_t>& buffer) : words_(&buffer) {}

  void put(std::uint32_t begin, std::uint32_t end, unsigned bits) {
    const std::uint64_t unit = range_ >> bits;
    narrow(unit * begin, unit * (end - begin));
  }

  void put_bits(std::uint32_t value, unsigned bits) { put(value, value + 1, bits); }

  // put_bits(bit, 1) without the multiplications.
  void put_bit(bool bit) { narrow(range_ >> 1 & -std::uint64_t{bit}, range_ >> 1); }

  void put_flag(bool flag, FlagModel& model) {
    put(flag ? model.chance() : 0, flag ? 65536 : model.chance(), 16);
    model.learn(flag);
  }

  // Ends on the roundest number in the range, and leaves its trailing zeros for the decoder to supply.
  std::string finish() {
    raise_low(-low_ & (std::bit_floor(range_) - 1));
    shift_out();
    shift_out();
    for (std::uint32_t& word : *words_) word = __builtin_bswap32(word);
    const std::string_view code = text_of(std::as_bytes(std::span(*words_)));
    return std::string(code.substr(0, code.find_last_not_of('\0') + 1));
  }

 private:
  void raise_low(std::uint64_t amount) { carry_ += __builtin_add_overflow(low_, amount, &low_); }

  void narrow(std::uint64_t skipped, std::uint64_t range) {
    raise_low(skipped);
    range_ = range;
    if (range_ < kMinRange) [[unlikely]] {
      shift_out();
      range_ <<= 32;
    }
  }

  // The range is less than 2^64, so at most one carry comes between two words, and none before the first.
  void shift_out() {
    append(*words_, carry_, low_ >> 32);
    low_ <<= 32;
    carry_ = 0;
  }

  [[gnu::noinline]] static void append(std::vector<std::uint32_t>& words, std::uint32_t carry, std::uint32_t word) {
    for (auto last = words.rbegin(); last != words.rend() && __builtin_add_overflow(*last, carry, &*last);) ++last;
    words.push_back(word);
  }

  std::vector<std::uint32_t>* words_;
  std::uint32_t carry_ = 0;
  std::uint64_t low_ = 0;
  std::uint64_t range_ = UINT64_MAX;
};

// Any input decodes to something, so the caller must check what it gets.
class RangeDecoder {
 public:
  explicit RangeDecoder(Bytes input) : input_(input) {
    code_ = read() << 32;
    code_ |= read();
  }

  // A point inside the next symbol, which the caller then names to take().
  std::uint32_t peek(unsigned bits) const {
    return std::min<std::uint64_t>(code_ / (range_ >> bits), (std::uint64_t{1} << bits) - 1);
  }

  void take(std::uint32_t begin, std::uint32_t end, unsigned bits) {
    const std::uint64_t unit = range_ >> bits;
    narrow(unit * begin, unit * (end - begin));
  }

  std::uint32_t get_bits(unsigned bits) {
    const std::uint32_t value = peek(bits);
    take(value, value + 1, bits);
    return value;
  }

  // get_bits(1) without the division.
  bool get_bit() {
    const std::uint64_t half = range_ >> 1;
    const bool bit = code_ >= half;
    narrow(half & -std::uint64_t{bit}, half);
    return bit;
  }

  bool get_flag(FlagModel& model) {
    const bool flag = code_ >= (range_ >> 16) * model.chance();
    take(flag ? model.chance() : 0, flag ? 65536 : model.chance(), 16);
    model.learn(flag);
    return flag;
  }

 private:
  void narrow(std::uint64_t skipped, std::uint64_t range) {
    code_ -= skipped;
    range_ = range;
    if (range_ < kMinRange) {
      code_ = code_ << 32 | read();
      range_ <<= 32;
    }
  }

  std::uint64_t read() {
    std::uint32_t big_endian = 0;
    const std::size_t available = std::min(input_.size(), sizeof big_endian);
    if (available == sizeof big_endian) {
      std::memcpy(&big_endian, input_.data(), sizeof big_endian);
    } else {
      for (std::size_t i = 0; i < available; ++i) big_endian |= std::to_integer<std::uint32_t>(input_[i]) << (8 * i);
    }
    input_ = input_.subspan(available);
    return __builtin_bswap32(big_endian);
  }

  Bytes input_;
  std::uint64_t code_ = 0;
  std::uint64_t range_ = UINT64_MAX;
};

}  // namespace noria
