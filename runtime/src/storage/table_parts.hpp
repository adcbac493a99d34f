#pragma once

#include "rowstow/runtime/state.hpp"
#include "storage/row_io.hpp"

namespace rowstow::runtime {

/// Moves some rows of one part of a table between a rank's shards and the caller's words. The
/// pipeline must have settled.
class PartIo {
 public:
  /// Throws InputError unless `words` are whole rows of the part from row `first`.
  PartIo(Context& context, const Shards& shards, const RemapTables& remaps, RowIo& rows, int table,
         TablePart part, std::int64_t first, std::size_t words);

  void read(std::span<std::uint32_t> words);
  /// Changes nothing unless the words are sound.
  void write(std::span<const std::uint32_t> words);

 private:
  /// Reads the rows that each shard holds, and calls `visit(staged, indices)` on lists of them.
  template <class Visit>
  void for_held_rows(Visit visit);
  /// Calls `visit(stored, type, at, word)` for each value of the staged rows that is in the part.
  template <class Visit>
  void for_values(const StagedRows& staged, std::span<const std::int64_t> indices,
                  Visit visit) const;
  void read_keys(int shard, std::span<std::uint32_t> words);
  void write_keys(std::span<const std::uint32_t> words, bool apply);
  void read_remap(int shard, std::span<std::uint32_t> words);
  void check_remap(int shard, std::span<const std::uint32_t> words) const;
  void write_remap(int shard, std::span<const std::uint32_t> words);

  const Shards& shards_;
  const RemapTables& remaps_;
  RowIo& rows_;
  const TableGrid& grid_;
  std::vector<int> held_;
  TablePart part_;
  Extent extent_;
  std::int64_t first_, count_ = 0;
};

}  // namespace rowstow::runtime
