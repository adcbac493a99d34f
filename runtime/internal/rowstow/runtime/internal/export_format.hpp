#pragma once

// What an export adds to safetensors: the names of its tensors, its metadata, and rows of int8.

#include <span>

#include "rowstow/runtime/export.hpp"
#include "rowstow/runtime/internal/safetensors.hpp"

namespace rowstow::runtime {

// After a table's name. A full export has the table's rows under the name itself.
inline constexpr const char *kKeysSuffix = ".keys", *kMapSuffix = ".map", *kRowsSuffix = ".rows",
                            *kChangedSuffix = ".changed", *kEvictedSuffix = ".evicted",
                            *kRemappedSuffix = ".remapped";

// In the metadata. A checksum's key ends with its tensor's name.
inline constexpr const char *kExportVersionKey = "rowstow.version", *kExportVersion = "1",
                            *kExportStepKey = "rowstow.step", *kExportIdKey = "rowstow.id",
                            *kExportBaseKey = "rowstow.base",
                            *kExportChecksumKey = "rowstow.checksum.";

/// A sum over a tensor's rows, so that ranks can share the work.
class TensorChecksum {
 public:
  explicit TensorChecksum(const TensorEntry& tensor);

  void add(std::int64_t first_row, std::int64_t rows, const void* bytes);
  std::uint64_t sum() const { return sum_; }

 private:
  Bytes row_bytes_;
  std::uint64_t seed_, sum_ = 0;
};
std::string checksum_text(std::uint64_t sum);

inline bool is_export(const SafetensorsFile& file) {
  return file.metadata().contains(kExportVersionKey);
}
/// Throws InputError unless the file is an export that this version reads.
ExportInfo export_info_of(const SafetensorsFile& file);
/// Throws InputError unless `delta` follows the weights with this id and step.
void check_delta(const SafetensorsFile& delta, const std::string& id, std::int64_t step);
/// Of some of a tensor's rows. It calls `alive` often.
std::uint64_t checksum_of_rows(const SafetensorsFile& file, const TensorEntry& tensor,
                               std::int64_t first, std::int64_t end,
                               const std::function<void()>& alive);
/// Throws InputError unless an export has this checksum for the tensor.
void check_checksum(const SafetensorsFile& file, const TensorEntry& tensor, std::uint64_t sum);
/// A list of integers beside a table's rows, or null.
const TensorEntry* find_list(const SafetensorsFile& file, const std::string& name);

/// Of a table's rows in the type; it has no place in a file yet.
TensorEntry rows_entry(std::string name, ExportType type, Extent size);
/// Returns the first weight that the type cannot hold, if there is one.
std::optional<float> encode_row(std::span<const float> row, ExportType type, std::byte* to);

/// The weights in each of the tensor's rows; absent unless it is a matrix of weights.
std::optional<std::int64_t> weight_columns(const TensorEntry& tensor);
/// Widens some columns of a row of such a matrix.
using RowDecoder = void (*)(const std::byte* row, std::int64_t columns, std::int64_t first,
                            std::span<float> to);
RowDecoder row_decoder(const TensorEntry& tensor);

}  // namespace rowstow::runtime
