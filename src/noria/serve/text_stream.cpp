#include "noria/serve/text_stream.h"

#include <algorithm>
#include <utility>

namespace noria::serve {

TextStream::TextStream(const Decoder& decoder, std::span<const std::string> stops, bool keep_stop)
    : decoder_(&decoder), stops_(stops), keep_stop_(keep_stop) {
  for (const std::string& stop : stops) held_bytes_ = std::max(held_bytes_, keep_stop ? 0 : stop.size() - 1);
}

void TextStream::decode(bool last) {
  fresh_from_ = text_.size();
  if (pending_.empty() || !*decoder_) return;
  Tokens window = context_;
  window.insert(window.end(), pending_.begin(), pending_.end());
  const std::string text = (*decoder_)(window);
  if (!last && text.ends_with(kReplacementCharacter)) return;
  const std::size_t known = context_.empty() ? 0 : (*decoder_)(context_).size();
  // Tokens with no text would be no context for the next.
  if (text.size() > known) {
    text_.append(text, known);
    context_ = pending_;
  }
  pending_.clear();
}

std::optional<std::string> TextStream::cut_at_stop() {
  const std::string* found = nullptr;
  std::size_t end = std::string::npos;
  for (const std::string& stop : stops_) {
    const std::size_t start = text_.find(stop, fresh_from_ - std::min(fresh_from_, stop.size() - 1));
    if (start == std::string::npos || start + stop.size() >= end) continue;
    found = &stop;
    end = start + stop.size();
  }
  if (found == nullptr) return std::nullopt;
  text_.resize(keep_stop_ ? end : end - found->size());
  return *found;
}

std::string TextStream::take(bool last) {
  std::size_t end = text_.size() - (last ? 0 : std::min(held_bytes_, text_.size() - taken_));
  while (end > taken_ && continues_a_character(text_[end])) --end;
  const std::size_t start = std::exchange(taken_, end);
  return text_.substr(start, end - start);
}

}  // namespace noria::serve
