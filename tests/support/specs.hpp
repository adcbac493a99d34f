#pragma once

#include <cstdint>
#include <string>

#include "rowstow/spec/spec.hpp"

namespace rowstow::testing {

/// H100s with no reserve, training by SGD, under the `torchrec` model; no tables yet.
Spec cluster(int world_size, int local_world_size, Bytes hbm);

/// 128 fp32 columns, and as many rows as make `weights` bytes.
Table table_of(const std::string& name, Bytes weights);

struct RandomSpecLimits {
  int most_tables = 12;
  int most_hosts = 3;
  int most_ranks_per_host = 3;
  CostModelKind cost_model = CostModelKind::kTorchRec;
};

/// A valid spec that draws on every field and constraint. Memory is from ample to too little.
Spec random_spec(std::uint64_t seed, const RandomSpecLimits& limits = {});

}  // namespace rowstow::testing
