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

/// For a command: from now on `read_file` refuses this file, which a result will replace. A spec
/// names further inputs, so they cannot all be known beforehand. Call it before threads start.
void reserve_for_output(const std::filesystem::path& path);

/// Replaces the file whole or not at all; "-" is standard output. Throws EnvironmentError.
void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace rowstow::internal
