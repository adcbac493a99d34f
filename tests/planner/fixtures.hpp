#pragma once

#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/specs.hpp"

namespace rowstow::testing {

/// Repeats the calling test case for each.
inline CostModelKind each_model() {
  return GENERATE(CostModelKind::kTorchRec, CostModelKind::kNative);
}

/// One host, and tables of these sizes in GiB that must stay whole in HBM.
inline Spec whole_tables(int ranks, Bytes hbm, const std::vector<double>& sizes) {
  Spec spec = cluster(ranks, ranks, hbm);
  for (double size : sizes) {
    const std::string name = "t" + std::to_string(spec.tables.size());
    spec.tables.emplace_back(table_of(name, static_cast<Bytes>(size * kGiB))).constraints = {
        {ShardingType::kTableWise}, {ComputeKernel::kFused}};
  }
  return spec;
}

}  // namespace rowstow::testing
