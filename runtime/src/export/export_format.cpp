#include "rowstow/runtime/internal/export_format.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "rowstow/runtime/internal/hash.hpp"
#include "rowstow/runtime/internal/numbers.hpp"

namespace rowstow {
namespace runtime {
namespace {

using std::int64_t;

/// What follows the bytes of a row of int8.
struct RowScale {
  float scale, bias;
};
constexpr int64_t kScaleBytes = sizeof(RowScale);

/// PyTorch's `embedding_bag_byte_prepack`, to the bit.
std::optional<float> quantise_row(std::span<const float> row, std::byte* to) {
  const float least = std::ranges::min(row);
  const float most = std::ranges::max(row);
  const float range = most - least;
  const RowScale scale{range / 255, least};
  if (!std::isfinite(255 * scale.scale + least)) return most > -least ? most : least;
  const float inverse = 255 / (range + 1e-8F);
  // Beside this a float has no fraction, so the sum is rounded to the nearest, and to even.
  constexpr float kWhole = 0x1p23F;
  for (const float value : row) {
    *to++ =
        static_cast<std::byte>(ops::same_bits<std::uint32_t>((value - least) * inverse + kWhole));
  }
  std::memcpy(to, &scale, sizeof scale);
  return std::nullopt;
}

template <class Format>
void decode_floats(const std::byte* row, int64_t /*columns*/, int64_t first, std::span<float> to) {
  for (float& value : to) {
    typename Format::Bits bits{};
    std::memcpy(&bits, row + first++ * sizeof bits, sizeof bits);
    value = Format::widen(bits);
  }
}

struct Fp64 {
  using Bits = double;
  static float widen(double bits) { return static_cast<float>(bits); }
};

void decode_int8(const std::byte* row, int64_t columns, int64_t first, std::span<float> to) {
  RowScale scale{};
  std::memcpy(&scale, row + columns, sizeof scale);
  for (float& value : to) {
    value = static_cast<float>(std::to_integer<int>(row[first++])) * scale.scale + scale.bias;
  }
}

std::string metadata_text(const SafetensorsFile& file, const std::string& key) {
  const auto found = file.metadata().find(key);
  return found == file.metadata().end() ? "" : found->second;
}

}  // namespace

TensorChecksum::TensorChecksum(const TensorEntry& tensor)
    : row_bytes_(tensor.row_bytes), seed_(hash_of(tensor.name + tensor.described())) {}

void TensorChecksum::add(int64_t first_row, int64_t rows, const void* bytes) {
  for (int64_t i = 0; i < rows; ++i) {
    sum_ += hash_of(static_cast<const std::byte*>(bytes) + i * row_bytes_, row_bytes_,
                    ops::mix(seed_ + static_cast<std::uint64_t>(first_row + i)));
  }
}

std::string checksum_text(std::uint64_t sum) { return fmt::format("{:016x}", sum); }

ExportInfo export_info_of(const SafetensorsFile& file) {
  if (!is_export(file)) file.refuse("is not an export of rowstow", "name a file that it exported");
  if (const std::string version = metadata_text(file, kExportVersionKey);
      version != kExportVersion) {
    file.refuse(fmt::format("is an export of version {}, which this rowstow cannot read", version),
                "upgrade rowstow");
  }
  ExportInfo info{.step = -1,
                  .id = metadata_text(file, kExportIdKey),
                  .base = metadata_text(file, kExportBaseKey),
                  .bytes = file.size()};
  const std::string step = metadata_text(file, kExportStepKey);
  std::from_chars(step.data(), step.data() + step.size(), info.step);
  if (info.step < 0 || info.id.empty()) file.refuse_as_damaged("the metadata is damaged");
  for (const auto& [name, tensor] : file.tensors()) {
    const bool has_rows = weight_columns(tensor).has_value();
    if ((!has_rows && find_list(file, name) == nullptr) ||
        !file.metadata().contains(kExportChecksumKey + name)) {
      file.refuse(fmt::format("tensor {} is not as it was exported", name),
                  "copy the file again; if you changed it, save it without its metadata");
    }
    info.tables += has_rows;
    info.rows += has_rows ? tensor.rows() : 0;
  }
  // A tensor can have been left out, too.
  for (const auto& [key, sum] : file.metadata()) {
    if (!key.starts_with(kExportChecksumKey)) continue;
    const std::string name = key.substr(std::strlen(kExportChecksumKey));
    if (file.find(name) != nullptr) continue;
    file.refuse(fmt::format("tensor {} was exported, and is missing", name),
                "copy the file again; if you changed it, save it without its metadata");
  }
  return info;
}

void check_delta(const SafetensorsFile& delta, const std::string& id, int64_t step) {
  const ExportInfo info = export_info_of(delta);
  if (info.base.empty()) delta.refuse("is a full export, not a delta", "start from it afresh");
  if (info.base == id) return;
  delta.refuse(fmt::format("this delta, of step {}, follows the export {}, not {} of step {}",
                           info.step, info.base, id, step),
               "apply each delta once, in the order in which they were written, or start from a "
               "newer full export");
}

std::uint64_t checksum_of_rows(const SafetensorsFile& file, const TensorEntry& tensor,
                               int64_t first, int64_t end, const std::function<void()>& alive) {
  TensorChecksum checksum(tensor);
  const int64_t most = std::max<int64_t>(kMiB / tensor.row_bytes, 1);
  std::vector<std::byte> bytes(std::min(most, end - first) * tensor.row_bytes);
  for (; first < end; first += most) {
    const int64_t rows = std::min(most, end - first);
    file.read(tensor, first, rows, bytes.data());
    checksum.add(first, rows, bytes.data());
    alive();
  }
  return checksum.sum();
}

void check_checksum(const SafetensorsFile& file, const TensorEntry& tensor, std::uint64_t sum) {
  if (metadata_text(file, kExportChecksumKey + tensor.name) == checksum_text(sum)) return;
  file.refuse(
      fmt::format("the checksum of tensor {} does not match: the file was altered", tensor.name),
      "copy the file again; if you changed it, save it without its metadata");
}

const TensorEntry* find_list(const SafetensorsFile& file, const std::string& name) {
  const TensorEntry* tensor = file.find(name);
  const bool is_list = tensor != nullptr && tensor->shape.size() == 1 &&
                       (tensor->type == "I32" || tensor->type == "I64");
  return is_list ? tensor : nullptr;
}

TensorEntry rows_entry(std::string name, ExportType type, Extent size) {
  constexpr std::array kTypes{"F32", "F16", "BF16", "U8"};
  static_assert(kTypes.size() == names_of(ExportType{}).size());
  const char* stored = kTypes[static_cast<std::size_t>(type)];
  const int64_t columns = size.columns + (type == ExportType::kInt8 ? kScaleBytes : 0);
  return {std::move(name), stored, {size.rows, columns}, 0, columns * tensor_type_bytes(stored)};
}

std::optional<float> encode_row(std::span<const float> row, ExportType type, std::byte* to) {
  const auto finite = [](float value) { return std::isfinite(value); };
  if (const auto bad = std::ranges::find_if_not(row, finite); bad != row.end()) return *bad;
  if (type == ExportType::kInt8) return quantise_row(row, to);
  static_assert(static_cast<int>(ExportType::kBf16) == static_cast<int>(DataType::kBf16));
  return ops::with_type(static_cast<DataType>(type), [&](auto format) -> std::optional<float> {
    for (const float value : row) {
      const auto bits = format.narrow(value);
      if (!finite(format.widen(bits))) return value;
      std::memcpy(to, &bits, sizeof bits);
      to += sizeof bits;
    }
    return std::nullopt;
  });
}

std::optional<int64_t> weight_columns(const TensorEntry& tensor) {
  if (tensor.shape.size() != 2 || row_decoder(tensor) == nullptr) return std::nullopt;
  const int64_t columns = tensor.shape[1] - (tensor.type == "U8" ? kScaleBytes : 0);
  return columns > 0 ? std::optional(columns) : std::nullopt;
}

RowDecoder row_decoder(const TensorEntry& tensor) {
  if (tensor.type == "F32") return decode_floats<ops::Fp32>;
  if (tensor.type == "F16") return decode_floats<ops::Fp16>;
  if (tensor.type == "BF16") return decode_floats<ops::Bf16>;
  if (tensor.type == "F64") return decode_floats<Fp64>;
  return tensor.type == "U8" ? decode_int8 : nullptr;
}

}  // namespace runtime

ExportInfo read_export_info(const std::filesystem::path& file) {
  return runtime::export_info_of(runtime::SafetensorsFile(file));
}

}  // namespace rowstow
