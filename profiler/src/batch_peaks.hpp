#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "rowstow/spec/layout.hpp"
#include "rowstow/spec/row_order.hpp"

namespace rowstow::profiler {

/// Finds the most ids that a batch of the spec gives one rank, and one row block, of a table.
class BatchPeaks {
 public:
  BatchPeaks(const Spec& spec, const Table& table);

  /// Of all the table's features: `lengths[s]` consecutive `ids` belong to sample s.
  void add(std::span<const std::int64_t> ids, std::span<const std::int32_t> lengths);
  /// Once, after the last `add`: a last batch that is not full counts too.
  void finish();

  /// The most ids in any run of a rank's number of samples, or up to 4% more.
  std::int64_t of_rank() const { return of_rank_; }
  /// Whether buffers of these sizes hold every batch, however the rows are cut.
  bool fit(const TableLayout& sizes, std::int64_t physical_rows) const;

 private:
  void count_in_bins(std::span<const std::int64_t> ids);
  void end_block();
  void end_batch();

  /// The ids of the latest blocks of samples, which together cover any rank's batch.
  std::vector<std::int64_t> blocks_;
  std::size_t block_ = 0;
  std::int64_t block_samples_, samples_in_block_ = 0, in_blocks_ = 0, of_rank_ = 0;

  /// A global batch's ids in equal ranges of the scrambled rows. Empty if rows are never cut.
  std::vector<std::int64_t> bins_;
  struct Span {
    std::size_t bins = 0;
    std::int64_t most_ids = 0;
  };
  std::vector<Span> spans_;
  /// One turn of the table's order, which permutes the next power of two.
  RowMap turn_;
  bool hashed_;
  std::int64_t rows_, batch_samples_, samples_in_batch_ = 0;
};

}  // namespace rowstow::profiler
