#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "rowstow/runtime/checkpoint.hpp"
#include "rowstow/spec/plan.hpp"

namespace rowstow::runtime {

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr const char* kManifestFormat = "rowstow-checkpoint";

/// One file: a rectangle of a table in its saved row order.
struct SavedShard {
  std::string file;
  Extent offset, size;
  /// Rows are checked in blocks, so that a rank can check what it reads and no more.
  std::int64_t rows_per_block = 0;
  Bytes header_bytes = 0;
  /// Of the header and the blocks' checksums.
  std::uint64_t checksum = 0;
};

struct SavedPruning {
  std::int64_t ids = 0, bucket_rows = 0;
  bool has_scores = false;
  /// In order; their rows are positions, and they have one column.
  std::vector<SavedShard> remaps;
};

/// A hashed table's shards hold its physical rows, and these files say whose each row is.
struct SavedHashing {
  std::int64_t bucket_rows = 0;
  /// In the order of the rows, with one column. There are no candidates unless keys wait for rows.
  std::vector<SavedShard> keys, candidates;
};

struct SavedTable {
  std::string name;
  Extent size;
  DataType data_type = DataType::kFp32;
  OptimizerType optimizer = OptimizerType::kNone;
  RowOrder row_order = RowOrder::kIdentity;
  std::vector<SavedShard> shards;
  std::optional<SavedPruning> pruning;
  std::optional<SavedHashing> hashing;
};

struct Manifest {
  std::int64_t step = 0;
  Metadata metadata;
  /// The subfolder with the files.
  std::string generation;
  std::vector<SavedTable> tables;
  std::int64_t skipped_steps = 0;
  /// The first checkpoints have none.
  std::optional<std::uint64_t> seed;
};

/// Throws InputError if the metadata is not UTF-8.
std::string manifest_text(const Manifest& manifest);
/// Throws InputError, naming the file, unless it is whole and its shards tile their tables.
Manifest read_manifest(const std::filesystem::path& folder);
CheckpointInfo info_of(const Manifest& manifest);

std::string shard_file_name(std::size_t table, int block, int part);
std::string new_generation(std::int64_t step);
/// Whether `new_generation` could have made this name.
bool is_generation(const std::string& name);
std::vector<std::filesystem::path> generations_in(const std::filesystem::path& folder);

}  // namespace rowstow::runtime
