#pragma once

#include "rowstow/spec/plan.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow::benchmark {

/// A whole table on one rank; with a load factor, behind a cache.
inline TablePlan whole_table(const Table& table, std::optional<double> load_factor = {},
                             int rank = 0) {
  return {.name = table.name,
          .compute_kernel = load_factor ? ComputeKernel::kFusedUvmCaching : ComputeKernel::kFused,
          .cache_load_factor = load_factor,
          .shards = {{rank, {}, {physical_rows(table), table.embedding_dim}}}};
}

}  // namespace rowstow::benchmark
