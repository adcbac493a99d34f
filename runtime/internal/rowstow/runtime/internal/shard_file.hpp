#pragma once

// One shard as a safetensors file: `checksums`, one for each block of rows, and up to three
// tensors with the same rows.

#include <array>
#include <filesystem>
#include <vector>

#include "rowstow/runtime/internal/key_window.hpp"
#include "rowstow/runtime/internal/manifest.hpp"

namespace rowstow::runtime {

struct Tensor {
  const char *name, *type;
  /// 0 if the file lacks it.
  Bytes row_bytes;
  /// 0 for a vector.
  std::int64_t columns = 0;
};
/// With the widest elements first, which keeps all aligned.
using Tensors = std::array<Tensor, 3>;

/// `ids` (unless the rows are in the order of their ids), `optimizer_state` (if any) and `weights`.
Tensors row_tensors(const SavedTable& table, const SavedShard& shard);
/// A pruned table's remap table: `scores`, `utilities` and `map`, by position.
Tensors remap_tensors(const SavedPruning& pruning);
/// A hashed table's `keys`, `ages` and `counts`, by row. A row without an owner has count 0.
inline constexpr Tensors kKeyTensors{
    {{"keys", "I64", 8}, {"ages", "U32", 4}, {"counts", "U32", 4}}};

/// Calls `visit(tensors, file)` for each file of a Manifest.
void for_files(auto& manifest, auto visit) {
  for (auto& table : manifest.tables) {
    for (auto& file : table.shards) visit(row_tensors(table, file), file);
    if (table.pruning) {
      for (auto& file : table.pruning->remaps) visit(remap_tensors(*table.pruning), file);
    }
    if (!table.hashing) continue;
    for (auto& file : table.hashing->keys) visit(kKeyTensors, file);
    for (auto& file : table.hashing->candidates) visit(kKeyTensors, file);
  }
}

/// The bytes of one block in each tensor.
using Block = std::array<const void*, 3>;

/// Where the blocks lie.
class ShardFileShape {
 public:
  ShardFileShape(const Tensors& tensors, const SavedShard& shard);

  std::int64_t blocks() const { return (rows_ + rows_per_block_ - 1) / rows_per_block_; }
  std::int64_t first_row(std::int64_t block) const { return block * rows_per_block_; }
  std::int64_t rows_in(std::int64_t block) const;
  Bytes row_bytes(int tensor) const { return row_bytes_[tensor]; }
  /// After the header; tensor 3 is the end of the file.
  Bytes start(int tensor) const;
  std::uint64_t checksum(std::int64_t block, const Block& bytes) const;

 private:
  std::int64_t rows_, rows_per_block_;
  std::array<Bytes, 3> row_bytes_;
};

/// The remedies that a file's errors suggest.
struct FileHints {
  const char* reading = "restore the checkpoint from a copy";
  const char* writing =
      "the folder must be writable, shared by all ranks, and have room for a second checkpoint; "
      "the previous one is whole";
};

/// A safetensors file's start: the JSON's length in 8 bytes, and the JSON padded to a multiple
/// of 8.
std::string framed_header(std::string json);

/// An open file or folder. Failures throw errors that name it.
class File {
 public:
  File(std::filesystem::path path, int flags, FileHints hints = {});
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  void write(const void* data, Bytes bytes, Bytes offset);
  void read(void* data, Bytes bytes, Bytes offset);
  void truncate(Bytes size);
  /// Waits until it is on the disk.
  void sync();
  Bytes size() const;
  [[noreturn]] void refuse(const std::string& problem) const;

 private:
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  FileHints hints_;
  int descriptor_;
};

class ShardWriter {
 public:
  ShardWriter(const std::filesystem::path& folder, const Tensors& tensors, SavedShard& shard);

  const ShardFileShape& shape() const { return shape_; }
  void write(std::int64_t block, const Block& bytes);
  /// Fills in the shard's checksum.
  void finish();

 private:
  SavedShard& shard_;
  ShardFileShape shape_;
  std::string header_;
  std::vector<std::uint64_t> checksums_;
  File file_;
  Bytes unsynced_ = 0;
};

/// Throws InputError for a missing, truncated or altered file.
class ShardReader {
 public:
  ShardReader(const std::filesystem::path& folder, const Tensors& tensors, const SavedShard& shard);

  /// Valid until the next call.
  Block read(std::int64_t block);

 private:
  ShardFileShape shape_;
  Bytes header_bytes_;
  File file_;
  std::vector<std::uint64_t> checksums_;
  std::array<std::vector<std::uint64_t>, 3> buffers_;
};

/// The rows from `first` up to `end` of a hashed table's `keys` or `candidates`.
std::vector<StoredKey> read_keys(const std::filesystem::path& folder,
                                 const std::vector<SavedShard>& files, std::int64_t first,
                                 std::int64_t end);

}  // namespace rowstow::runtime
