#pragma once

#include "storage/row_io.hpp"

namespace rowstow::runtime {

/// Turns what the ranks have counted into a spec.
class Observer {
 public:
  Observer(Context& context, const Shards& shards, const RemapTables& remaps, RowIo& rows);

  /// All ranks call it together, with the pipeline settled and its counters collected.
  Spec observed_spec();

 private:
  /// One table's sums, which add up over ranks.
  struct Sums {
    std::uint64_t bags = 0, lookups = 0, distinct = 0, in_ranks = 0, in_domains = 0;
  };
  /// The ids of a pruned table, and their utilities, by bin.
  struct Histogram {
    std::array<std::uint64_t, ops::kWorthBins> ids{}, utility{};
  };

  template <class Record>
  void add_over_ranks(std::span<Record> records);
  /// Of a rank's batch, a link domain's and the whole one, as far as the plan lets them be counted.
  std::vector<DistinctPoint> distinct_points(const TableGrid& grid, const Sums& sums,
                                             double batches) const;
  /// Means and a fitted law size the buffers, and real batches can be fuller than either says.
  void hold_fullest_batches(Spec& spec);
  /// By pruned table, in the order of the batch.
  std::vector<Histogram> local_histograms();
  static std::optional<double> exponent_of(const Histogram& histogram, std::int64_t ids);

  Context& context_;
  const Shards& shards_;
  const RemapTables& remaps_;
  RowIo& rows_;
  /// This rank's at the last call.
  std::vector<Sums> earlier_;
  std::int64_t earlier_batches_ = 0;
};

}  // namespace rowstow::runtime
