#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

namespace noria {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

// Receives a stream piece by piece. A piece is valid only during the call.
using ByteSink = std::function<void(Bytes)>;
// Writes a whole stream to the sink.
using ByteSource = std::function<void(const ByteSink&)>;

inline Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view text_of(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }
inline ByteSource source_of(Bytes bytes) {
  return [bytes](const ByteSink& sink) { sink(bytes); };
}

// Up to `limit` items from `offset` on.
template <class T>
std::span<T> slice(std::span<T> items, std::size_t offset, std::size_t limit) {
  return items.subspan(offset, std::min(limit, items.size() - offset));
}

}  // namespace noria
