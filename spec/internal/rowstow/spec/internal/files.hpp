#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "rowstow/spec/units.hpp"

namespace rowstow::internal {

/// The path as errors name it; "-" is "stdin".
std::string source_name(const std::filesystem::path& path);

/// A file's bytes, or standard input's for "-". Throws InputError, also past `limit`.
std::string read_file(const std::filesystem::path& path, Bytes limit);

/// Replaces the file whole or not at all; "-" is standard output. Throws EnvironmentError.
void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace rowstow::internal
