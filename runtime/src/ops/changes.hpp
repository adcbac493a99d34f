#pragma once

// Which rows have changed since the last export. What writes a row outside an update marks it
// itself, with `ShardView::mark_changed`.

#include "ops/update.hpp"

namespace rowstow::ops {

/// By the items of one phase of an update. It is a launch of its own, so that the update's kernels
/// cost a runtime without exports nothing.
struct MarkUpdated {
  Grid grid;
  Update update;

  template <class Lane>
  ROWSTOW_HOST_DEVICE void operator()(int group, int64_t item, Lane lane) const {
    const RowWork work = update.work_of(group, item);
    if (work.shard != nullptr) work.shard->mark_changed(work.row, lane);
  }
};

}  // namespace rowstow::ops
