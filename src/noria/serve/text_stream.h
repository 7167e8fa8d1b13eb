#pragma once

#include <optional>
#include <span>
#include <string>

#include "noria/serve/options.h"

namespace noria::serve {

// Turns a completion's tokens into text as they come, and ends it at a stop string. Each step decodes only the last
// few tokens. The decoder and the stop strings must outlive it.
class TextStream {
 public:
  TextStream(const Decoder& decoder, std::span<const std::string> stops, bool keep_stop);

  void add(Token token) { pending_.push_back(token); }
  // Decodes what has been added. Unless it is the `last` time, half a character waits for its other half.
  void decode(bool last);
  // Looks for a stop string that ends in the text of the last decode(), and cuts the text there.
  std::optional<std::string> cut_at_stop();
  // The text that has not been taken yet. Unless it is the `last` time, what may begin a stop string stays.
  std::string take(bool last);

 private:
  const Decoder* decoder_;
  std::span<const std::string> stops_;
  bool keep_stop_;
  std::size_t held_bytes_ = 0;
  // A token's text can depend on those before it, as a leading space does.
  Tokens context_;
  Tokens pending_;
  std::string text_;
  std::size_t fresh_from_ = 0;
  std::size_t taken_ = 0;
};

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

inline bool continues_a_character(char byte) { return (byte & 0xC0) == 0x80; }

}  // namespace noria::serve
