#pragma once

#include "rowstow/driver/driver.hpp"

namespace rowstow::driver {

/// A batch for each rank, and where its source stood afterwards.
struct PlacedBatches {
  std::vector<HostBatch> by_rank;
  SourcePlace after;
};

struct Resumption {
  /// The run's first batches, if they had to be read to decide where it goes on.
  std::vector<PlacedBatches> batches;
  /// Where the traces stand, in words.
  std::string note;
};

/// Takes a new source to where the loaded checkpoint's run stopped. Throws InputError rather than
/// let a finished trace be trained again, or random ids spoil what was trained on a trace.
Resumption resume_source(std::optional<BatchSource>& source, const Spec& spec,
                         const RunOptions& options, const CheckpointInfo& checkpoint);

}  // namespace rowstow::driver
