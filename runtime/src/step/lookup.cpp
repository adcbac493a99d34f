#include "step/stages.hpp"

namespace rowstow::runtime {

void look_up(Stages& stages, const Slot& slot, const CallerRows& outputs, Stream stream) {
  Context& context = stages.context;
  OutputDist& dist = stages.output_dist;
  const int pooled = context.routes.pooled_segments;
  const int lanes = stages.shards.summary().lanes;
  dist.place_outputs(slot, outputs, stream);
  if (stages.shards.summary().any_sequence) {
    const ops::Grid ids{slot.max_ids, 1, lanes, slot.received_ids};
    context.launch(ops::Gather{ids, slot.lookups, dist.matrices(), pooled}, stream);
  }
  const ops::Bags bags{slot.lookups, stages.deduplication.segments(), pooled,
                       slot.inputs.split_counts + context.plan.send_split_count,
                       context.scales_ids()};
  if (pooled > 0)
    context.launch_levels(ops::SumBagGroups{{}, bags, slot.received_ids}, slot.max_ids, lanes,
                          stream);
  for (ops::Slice slice{0, dist.microbatches()}; slice.index < slice.count; ++slice.index) {
    const ops::Grid samples{slice.longest(context.routes.max_samples), pooled, lanes};
    context.launch(ops::Pool{samples, bags, dist.matrices(), slice}, stream);
    context.end_stage(Stage::kLookup, stream);
    dist.send_outputs(slot, slice, stream);
  }
  dist.assemble_outputs(slot, stream);
}

}  // namespace rowstow::runtime
