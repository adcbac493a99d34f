#pragma once

// Reads a safetensors file of any origin.

#include <map>

#include "rowstow/runtime/internal/shard_file.hpp"

namespace rowstow::runtime {

/// The format's own limit.
inline constexpr Bytes kMaxHeaderBytes = 100'000'000;

struct TensorEntry {
  std::string name, type;
  std::vector<std::int64_t> shape;
  /// From the start of the file.
  Bytes start = 0;
  /// 0 for a type that this reader does not know.
  Bytes row_bytes = 0;

  std::int64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  /// Such as "F32 [200, 8]".
  std::string described() const;
};

/// Of one element; 0 for an unknown type.
Bytes tensor_type_bytes(std::string_view type);

class SafetensorsFile {
 public:
  /// Throws InputError unless the header is sound and its tensors fill the file exactly.
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const Metadata& metadata() const { return metadata_; }
  const std::map<std::string, TensorEntry>& tensors() const { return tensors_; }
  /// Null if there is none.
  const TensorEntry* find(const std::string& name) const;
  Bytes size() const { return size_; }
  std::uint64_t header_hash() const { return header_hash_; }

  void read(const TensorEntry& tensor, std::int64_t first_row, std::int64_t rows, void* to) const;
  /// Throws InputError that names the file.
  [[noreturn]] void refuse(const std::string& problem, const std::string& hint) const;
  [[noreturn]] void refuse_as_damaged(const std::string& problem) const { file_.refuse(problem); }

 private:
  std::string read_header();
  void read_entries(const std::string& header);

  std::filesystem::path path_;
  mutable File file_;
  Bytes size_;
  std::uint64_t header_hash_ = 0;
  Metadata metadata_;
  std::map<std::string, TensorEntry> tensors_;
};

/// A tensor's rows through a small buffer. It is quick if they are asked for in rising order.
class TensorRows {
 public:
  TensorRows(const SafetensorsFile& file, const TensorEntry& tensor)
      : file_(&file), tensor_(&tensor) {}

  /// Valid until the next call.
  const std::byte* operator[](std::int64_t row);
  /// Of a vector of I32 or I64.
  std::int64_t integer(std::int64_t row);

 private:
  const SafetensorsFile* file_;
  const TensorEntry* tensor_;
  std::int64_t first_ = 0, end_ = 0;
  std::vector<std::uint64_t> buffer_;
};

}  // namespace rowstow::runtime
