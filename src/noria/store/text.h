#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace noria::store {

inline std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpace);
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

// The whole number that follows the first `marker` in the text.
inline std::optional<std::uint64_t> number_after(std::string_view text, std::string_view marker) {
  const std::size_t place = text.find(marker);
  if (place == std::string_view::npos) return std::nullopt;
  std::uint64_t number = 0;
  const auto result = std::from_chars(text.data() + place + marker.size(), text.data() + text.size(), number);
  return result.ec == std::errc() ? std::optional(number) : std::nullopt;
}

}  // namespace noria::store
