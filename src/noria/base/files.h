#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "noria/base/bytes.h"

namespace noria {

// Throws NotFound if there is no such file.
std::string read_file(const std::filesystem::path& path);
// At most `size` bytes, from `offset` on.
void read_file(const std::filesystem::path& path, const ByteSink& sink, std::size_t offset = 0,
               std::size_t size = SIZE_MAX);

// Creates or replaces the file, and its folders. A reader, or a crash, sees the old content or all of the new.
void write_file(const std::filesystem::path& path, std::string_view content);
void write_file(const std::filesystem::path& path, const ByteSource& content);

// Like write_file, but returns false and changes nothing if the file exists.
[[nodiscard]] bool create_file(const std::filesystem::path& path, const ByteSource& content);

// A hidden, unused name beside `path`, under which to prepare its content.
std::filesystem::path partial_path(const std::filesystem::path& path);

}  // namespace noria
