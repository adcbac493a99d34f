#pragma once

#include <vector>

#include "rowstow/spec/table.hpp"

namespace rowstow::profiler {

/// What a trace's whole batches hold of a table.
struct TraceSize {
  double table_rows = 0;
  double batches = 0;
  double ids = 0;
  double distinct_rows = 0;
  double rows_per_batch = 0;
};

/// Continues a steady-state curve from its last point to [1, 0], in the shape of the Zipf law whose
/// curve falls as much over the last doubling of the cache. The law is fitted to that slope and not
/// to the level, because reuse within sessions lowers the level and says nothing of rare rows.
void append_fitted_tail(std::vector<MissPoint>& curve, const TraceSize& trace);

}  // namespace rowstow::profiler
