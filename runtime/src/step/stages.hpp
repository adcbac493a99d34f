#pragma once

#include "step/update.hpp"
#include "storage/cache_prefetcher.hpp"

namespace rowstow::runtime {

/// The stages of a step, in the order in which a batch meets them. Each holds the buffers that all
/// batches share; those of one batch are in its Slot.
struct Stages {
  Context& context;
  const Shards& shards;
  IdMap& id_map;

  Deduplication deduplication{context, shards, id_map};
  InputDist input_dist{context, shards, deduplication};
  CachePrefetcher prefetcher{context, shards};
  OutputDist output_dist{context, shards, input_dist, deduplication};
  Updater updater{context, shards, output_dist};
};

/// The forward pass, on the caller's stream. Each microbatch is sent while the next is pooled.
void look_up(Stages& stages, const Slot& slot, const CallerRows& outputs, Stream stream);

}  // namespace rowstow::runtime
