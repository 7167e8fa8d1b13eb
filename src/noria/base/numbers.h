#pragma once

#include <charconv>
#include <concepts>
#include <optional>
#include <string_view>

namespace noria {

// Empty unless all of the text is one number that fits the type.
template <std::integral Number>
std::optional<Number> parse_whole(std::string_view text, int base = 10) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

}  // namespace noria
