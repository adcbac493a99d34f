#pragma once

#include <functional>

#include "rowstow/proposers/internal/envelope.hpp"

namespace rowstow::internal {

/// A shape at one cache size, before it is lowered to lie under the sizes in between.
struct Sample {
  Shape shape;
  Corner corner;
  std::vector<double> amounts;
  /// Of a family: the excess if no row were hot.
  Sides even_ms{};
};

/// Collects one table's shapes.
class CornerList {
 public:
  CornerList(const SearchSpace& search_space, const Lines& all_lines, int table_index);

  const SearchSpace& space;
  const Lines& lines;
  const int table;
  /// By group, how many of its ranks the table may use.
  std::vector<int> usable;

  double smallest_size(const Split& split) const;
  /// With what the split puts on every rank, which `every_rank` gives for one of them.
  Sample start(const Split& split, const std::function<Load(int rank)>& every_rank) const;
  /// Adds a shape at every valid cache size, up to one that just fails to fit. `first` is at the
  /// smallest.
  void add(Sample first, const std::function<Sample(double size)>& sample_at);
  /// Adds an option whose shards are exactly known, on each kind of site.
  void add(const ShardingOption& option);

  TableEnvelope take() { return std::move(envelope_); }

 private:
  Sample sample_on(const ShardingOption& option, int first_rank, int stacked, double size) const;
  /// Units that may lie on several kinds of site must all find room, and the last takes the worst.
  void count_slots(const ShardingOption& option, const std::vector<std::pair<int, int>>& sites,
                   double size, Sample& sample) const;
  void lower(Sample& sample, const Sample& first, const Sample& largest) const;

  TableEnvelope envelope_;
};

/// Every way to cut the table that the `native` model's checker accepts, but for one whole shard
/// and replicas.
void add_families(CornerList& list, double scale_ms);

}  // namespace rowstow::internal
