#include "noria/serve/text_stream.h"

#include <gtest/gtest.h>

#include <vector>

namespace noria::serve {
namespace {

// Like SentencePiece it drops the space that begins a text. Token 0 is special, and 4 and 5 are the halves of "é".
struct Words {
  std::size_t decoded = 0;
  TextCodec codec;

  Words() {
    codec.decode = [this](const Tokens& tokens) {
      const std::vector<std::string> pieces{"", " one", " two", " three", "\xC3", "\xA9"};
      decoded += tokens.size();
      std::string text;
      for (const Token token : tokens) text += pieces.at(token);
      if (text.ends_with('\xC3')) text.replace(text.size() - 1, 1, kReplacementCharacter);
      return text.substr(text.starts_with(' ') ? 1 : 0);
    };
  }
};

std::vector<std::string> stream(TextStream text, const Tokens& tokens) {
  std::vector<std::string> parts;
  for (const Token token : tokens) {
    const bool last = parts.size() + 1 == tokens.size();
    text.add(token);
    text.decode(last);
    const bool stopped = text.cut_at_stop().has_value();
    parts.push_back(text.take(last || stopped));
    if (stopped) break;
  }
  return parts;
}

using Parts = std::vector<std::string>;

TEST(TextStream, KeepsSpacesAfterSpecialTokensAndCharactersWhole) {
  const Words words;
  EXPECT_EQ(stream({words.codec.decode, {}, false}, {1, 0, 2, 4, 5, 4}),
            (Parts{"one", "", " two", "", "é", std::string(kReplacementCharacter)}));
}

TEST(TextStream, HoldsBackWhatMayBeginAStopString) {
  const Words words;
  const Parts stops{"three", "wo t"};
  EXPECT_EQ(stream({words.codec.decode, stops, false}, {1, 2, 3, 1}), (Parts{"", "one", " t"}));
  EXPECT_EQ(stream({words.codec.decode, stops, true}, {1, 2, 3, 1}), (Parts{"one", " two", " t"}));
  const Parts short_stop{"xy"};
  EXPECT_EQ(stream({words.codec.decode, short_stop, false}, {4, 5, 1}), (Parts{"", "", "é one"}));
}

TEST(TextStream, DecodesAFewTokensForEachNewOne) {
  Words words;
  stream({words.codec.decode, {}, false}, Tokens(1000, 1));
  EXPECT_LE(words.decoded, 3000);
}

}  // namespace
}  // namespace noria::serve
