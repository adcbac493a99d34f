#pragma once

// What any valid plan must at least take, table by table. A table's plans fall into *shapes*. A
// shape is either one option, or a family such as "cached, pooled, 17 or 18 row blocks of any sizes
// on any ranks". A shape at one cache size is a *corner*: it gives the least that such a plan puts
// on each *line*, such as the HBM of a group of like ranks, or their mean time in one phase.

#include <array>
#include <span>
#include <vector>

#include "rowstow/proposers/search_space.hpp"

namespace rowstow::internal {

/// Computing, exchanging, and the overlapped phase.
inline constexpr int kSides = 3;
using Sides = std::array<double, kSides>;

inline Sides sides_of(const Load& load) {
  return {load.ms[0] + load.ms[2], load.ms[kExchangePhase], load.ms[kOverlappedPhase]};
}

/// Ranks that the bound does not tell apart.
struct RankGroup {
  int ranks = 0;
  /// One rank for each class of device in it.
  std::vector<int> samples;
  /// The most that one rank, and its pool, has free of the fixed loads.
  Bytes max_hbm = 0;
  Bytes max_ddr = 0;
};

/// The lines: for each group its three sides and its HBM; then what every rank bears on each
/// side; then host memory, by group if the ranks have their own.
class Lines {
 public:
  explicit Lines(const SearchSpace& space);

  const std::vector<RankGroup>& groups() const { return groups_; }
  int group_count() const { return static_cast<int>(groups_.size()); }
  int group_of(int rank) const { return group_of_[rank]; }

  int time(int group, int side) const { return 4 * group + side; }
  int hbm(int group) const { return 4 * group + kSides; }
  int floor(int side) const { return 4 * group_count() + side; }
  int ddr(int group) const { return floor(kSides) + (own_ddr_ ? group : 0); }
  int count() const { return ddr(group_count() - 1) + 1; }
  /// -1 for a line of memory.
  int side_of(int line) const;

  /// By line: the fixed loads, less the memory that there is.
  const std::vector<double>& offsets() const { return offsets_; }

 private:
  std::vector<RankGroup> groups_;
  std::vector<int> group_of_;
  bool own_ddr_;
  std::vector<double> offsets_;
};

/// The least that a shape takes of one memory, at its smallest cache.
struct Need {
  /// Over all ranks, and the part that each rank bears whether or not it holds a shard.
  double total = 0;
  double every_rank = 0;
  /// On the ranks that hold it, against what those have at most.
  double needed = 0;
  double available = 0;
};

struct Shape {
  /// With the least numbers of blocks.
  Split split;
  Need hbm;
  Need ddr;
  /// How many ranks `needed` and `available` are for.
  int holders = 1;

  bool fits() const { return hbm.needed <= hbm.available && ddr.needed <= ddr.available; }
};

/// An amount that falls on the line of any one group; infinite where it cannot.
struct Share {
  /// A side, or `kSides` for HBM and one more for host memory.
  int kind = 0;
  std::vector<double> by_group;
};

struct Corner {
  /// An index into the table's shapes, and one into its valid cache sizes.
  int shape = 0;
  int size = 0;
  double cache_load_factor = 0;
  /// The least that the slowest holder bears above what every rank does. It is that of the next
  /// size, so that it also holds between the two.
  Sides excess_ms{};
  /// Only where there are several groups.
  std::vector<Share> shares;
};

struct TableEnvelope {
  /// Also those that do not fit.
  std::vector<Shape> shapes;
  std::vector<Corner> corners;
  /// Corner by corner, for each line.
  std::vector<double> amounts;
};

struct Envelope {
  Lines lines;
  std::vector<TableEnvelope> tables;
};

/// `scale_ms` is about what a good plan costs. It only sets how finely families are told apart.
Envelope envelope_of(const SearchSpace& space, double scale_ms, int threads);

}  // namespace rowstow::internal
