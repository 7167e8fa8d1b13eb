#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace noria {

// Throws NotFound if there is no such file.
std::string read_file(const std::filesystem::path& path);

// Creates or replaces the file, and its folders. A reader, or a crash, sees the old content or all of the new.
void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace noria
