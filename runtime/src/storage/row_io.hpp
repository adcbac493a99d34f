#pragma once

#include <span>

#include "id_map/remap_tables.hpp"
#include "storage/key_io.hpp"

namespace rowstow::runtime {

/// Some columns of some rows of one shard, in the pinned staging buffer.
struct StagedRows {
  int shard = 0;
  /// Within the shard.
  int first_column = 0, columns = 0;
  /// Per row: bytes of weights as they are stored, and floats of state, which may be none.
  Bytes row_bytes = 0;
  std::int64_t state_floats = 0;
  std::int64_t capacity = 0, count = 0;
  /// Within the shard; each at most once.
  std::int64_t* rows = nullptr;
  ops::RowStorage values{};
};

/// Neighbouring positions of one remap table, in the same buffer.
struct StagedRemap {
  static constexpr std::int64_t kCapacity = kRowStagingBytes / 16;
  std::int64_t count = 0;
  std::uint64_t* scores = nullptr;
  std::uint32_t* utilities = nullptr;
  std::uint8_t* map = nullptr;
};

/// Throws InputError if a value of the row would not be finite once rounded to the type.
void check_finite(std::span<const float> row, DataType type, std::int64_t index,
                  const std::string& table);

/// Moves rows between the shards and the host through one bounded buffer. The pipeline must have
/// settled.
class RowIo {
 public:
  RowIo(Context& context, const Shards& shards, const RemapTables& remaps, KeyIo& keys);

  KeyIo& keys() { return keys_; }

  /// An empty list in the buffer, which ends any earlier one.
  StagedRows stage(int shard, int first_column, int columns, bool with_state) const;
  /// Fills in the values of the listed rows.
  void read(const StagedRows& staged);
  void write(const StagedRows& staged);

  StagedRemap stage_remap(std::int64_t count) const;
  /// As many positions from `first` as fit. Scores move only if the remap table has any.
  StagedRemap read_remap(int shard, std::int64_t first);
  void write_remap(int shard, std::int64_t first, const StagedRemap& staged);

  std::vector<std::int64_t> rows_of(int table, std::span<const std::int64_t> ids);
  void read_rows(int table, std::span<const std::int64_t> ids, std::span<float> values);
  void write_rows(int table, std::span<const std::int64_t> ids, std::span<const float> values);
  /// Of this rank's shards; replicas count on rank 0.
  std::uint64_t checksum();

 private:
  /// For a key that this rank would hold, but that has no row.
  static constexpr std::int64_t kRowless = -2;
  /// As `rows_of`, but with `kRowless`.
  std::vector<std::int64_t> locate(int table, std::span<const std::int64_t> ids);
  void transfer(const StagedRows& staged, bool write);
  /// Calls `move(staged, indices)` for lists of those of `rows[indices]` that each shard holds.
  template <class Move>
  void for_held_rows(int table, std::span<const std::int64_t> rows,
                     std::span<const std::size_t> indices, Move move);
  void check_values(int table, std::size_t ids, std::size_t values) const;

  Context& context_;
  const Shards& shards_;
  const RemapTables& remaps_;
  KeyIo& keys_;
  std::byte* buffer_;
  std::uint64_t* sum_;
};

}  // namespace rowstow::runtime
