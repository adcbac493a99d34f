#include "array_header.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <vector>

#include "columns.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::profiler {
namespace {

constexpr std::size_t kMaxHeaderBytes = std::size_t{1} << 16;

[[noreturn]] void refuse(const Input& input, std::string_view fault,
                         const std::string& hint = "write it again with numpy.save") {
  throw InputError(fmt::format("{}: {}", input.name(), fault), hint);
}

/// The header's text: a Python dict, after the magic, a version and a little-endian length.
std::string take_dict(Input& input) {
  const std::string_view start = input.peek(kMaxHeaderBytes);
  constexpr std::size_t kLengthAt = kNpyMagic.size() + 2;
  if (!start.starts_with(kNpyMagic) || start.size() < kLengthAt + 4) {
    refuse(input, "is not a .npy file");
  }
  const int version = static_cast<unsigned char>(start[kNpyMagic.size()]);
  if (version < 1 || version > 3) refuse(input, fmt::format("unknown .npy version {}", version));
  const std::size_t dict_at = kLengthAt + (version == 1 ? 2 : 4);
  std::size_t length = 0;
  for (std::size_t i = dict_at; i-- > kLengthAt;) {
    length = length << 8U | static_cast<unsigned char>(start[i]);
  }
  if (dict_at + length > std::min(start.size(), kMaxHeaderBytes)) {
    refuse(input, "the .npy header is cut short, or longer than 64 KiB");
  }
  std::string dict(start.substr(dict_at, length));
  input.consume(dict_at + length);
  std::erase(dict, ' ');
  std::ranges::replace(dict, '"', '\'');
  return dict;
}

/// The dict from this key's value on.
std::string_view value_of(const Input& input, std::string_view dict, std::string_view key) {
  const std::string label = fmt::format("'{}':", key);
  const std::size_t at = dict.find(label);
  if (at == dict.npos) refuse(input, fmt::format("the .npy header has no '{}'", key));
  return dict.substr(at + label.size());
}

std::vector<std::uint64_t> parse_shape(const Input& input, std::string_view text) {
  std::vector<std::uint64_t> shape;
  const char* at = text.data();
  const char* const end = at + text.size();
  while (at != end && *at == (shape.empty() ? '(' : ',')) {
    std::uint64_t extent = 0;
    const auto parsed = std::from_chars(++at, end, extent);
    if (parsed.ec != std::errc()) break;
    shape.push_back(extent);
    at = parsed.ptr;
  }
  if (at == end || *at != ')') refuse(input, "the .npy header has a malformed shape");
  return shape;
}

ArrayHeader read_npy_header(Input& input) {
  const std::string dict = take_dict(input);
  std::string_view type = value_of(input, dict, "descr");
  type = type.starts_with('\'') ? type.substr(1, type.find('\'', 1) - 1) : "a record type";
  const auto among = [](char c, std::string_view set) { return set.find(c) != set.npos; };
  if (type.size() != 3 || !among(type[0], "<>|") || !among(type[1], "iu") ||
      !among(type[2], "1248")) {
    refuse(input, fmt::format("the array's type is {}, not an integer type", in_quotes(type)),
           "save array.astype('int64')");
  }
  const auto shape = parse_shape(input, value_of(input, dict, "shape"));
  if (shape.empty() || shape.size() > 2) {
    refuse(input, fmt::format("the array has {} dimensions, not 1 or 2", shape.size()),
           "reshape it to (samples,) or (samples, columns)");
  }
  const std::uint64_t width = shape.size() == 2 ? shape[1] : 1;
  if (value_of(input, dict, "fortran_order").starts_with("True") && width > 1 && shape[0] > 1) {
    refuse(input, "the array is stored by columns, so it cannot be streamed by samples",
           "save numpy.ascontiguousarray(array)");
  }
  return {.value_bytes = static_cast<std::size_t>(type[2] - '0'),
          .is_signed = type[1] == 'i',
          .byte_order = type[0] == '>' ? std::endian::big : std::endian::little,
          .width = width,
          .samples = shape[0]};
}

ArrayHeader raw_header(const TraceOptions& options) {
  using enum TraceFormat;
  const auto is = [&](auto... formats) { return ((options.format == formats) || ...); };
  return {.value_bytes = is(kInt8, kUint8)     ? 1U
                         : is(kInt16, kUint16) ? 2U
                         : is(kInt32, kUint32) ? 4U
                                               : 8U,
          .is_signed = is(kInt8, kInt16, kInt32, kInt64),
          .width = static_cast<std::size_t>(options.width)};
}

}  // namespace

ArrayHeader read_array_header(Input& input, const TraceOptions& options) {
  const ArrayHeader header =
      options.format == TraceFormat::kNpy ? read_npy_header(input) : raw_header(options);
  if (header.width < 1 || header.width > TraceReader::kMaxColumns) {
    refuse(input,
           fmt::format("a sample has {} columns; it must have 1 to {}",
                       static_cast<std::int64_t>(header.width), TraceReader::kMaxColumns),
           "an array's shape is (samples, columns)");
  }
  return header;
}

}  // namespace rowstow::profiler
