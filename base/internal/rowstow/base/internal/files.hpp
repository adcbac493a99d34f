#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace rowstow::internal {

/// The path as errors name it; "-" is "stdin".
std::string source_name(const std::filesystem::path& path);

/// A file's bytes, or standard input's for "-". Throws InputError, also past `limit` bytes.
std::string read_file(const std::filesystem::path& path, std::int64_t limit);

/// Replaces the file whole or not at all; "-" is standard output. Throws EnvironmentError.
void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace rowstow::internal
