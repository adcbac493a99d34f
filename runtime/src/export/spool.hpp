#pragma once

#include "export/stored_table.hpp"
#include "sharding/rank_plan.hpp"

namespace rowstow::runtime {

/// What a shard hands to an export.
enum class Spooled { kMarks, kRows, kKeys, kEvicted, kMap };

/// One rank's file in a draft's folder, through which other ranks get its lists.
class Spool {
 public:
  /// `round` tells a rank's files apart.
  Spool(const std::filesystem::path& folder, int round, int rank, bool shared);

  /// Starts a list whose entries have this size.
  void begin(ShardId shard, Spooled what, Bytes entry_bytes);
  void add(const void* entries, std::int64_t count = 1);
  /// Returns the index, for SpoolIndex.
  std::string finish();

 private:
  void end_list();
  void flush();

  File file_;
  bool shared_;
  std::string buffer_, index_;
  Bytes written_ = 0, synced_ = 0, entry_bytes_ = 0;
  std::int64_t count_ = 0;
};

/// Where the lists of all ranks' spools lie.
class SpoolIndex {
 public:
  SpoolIndex(const std::filesystem::path& folder, int round,
             const std::vector<std::string>& indices);

  /// With one column, and an offset of 0. It has no rows if the shard wrote no such list.
  Piece list(ShardId shard, Spooled what) const;

 private:
  struct Place {
    std::size_t rank;
    Bytes start, entry_bytes;
    std::int64_t count;
  };
  std::filesystem::path folder_;
  int round_;
  std::map<std::array<int, 4>, Place> places_;
};

}  // namespace rowstow::runtime
