#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "input.hpp"
#include "rowstow/profiler/trace_reader.hpp"

namespace rowstow::profiler {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// The shape and type of a row-major array of integers.
struct ArrayHeader {
  std::size_t value_bytes = 8;
  bool is_signed = true;
  std::endian byte_order = std::endian::little;
  /// Values per sample.
  std::size_t width = 1;
  /// A raw file does not say.
  std::optional<std::uint64_t> samples;
};

/// Consumes the header of a .npy file; a raw file is described by the options alone.
ArrayHeader read_array_header(Input& input, const TraceOptions& options);

}  // namespace rowstow::profiler
