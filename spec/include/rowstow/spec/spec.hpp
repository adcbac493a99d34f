#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rowstow/spec/table.hpp"
#include "rowstow/spec/topology.hpp"

namespace rowstow {

/// Precision on the wire.
struct Comms {
  DataType forward = DataType::kFp32;
  DataType backward = DataType::kFp32;

  bool operator==(const Comms&) const = default;
};

/// The dense model, which every rank holds a copy of.
struct Dense {
  /// Forward and backward.
  double flops_per_sample = 0;
  std::int64_t parameters = 0;
  /// In which the gradients are all-reduced.
  DataType gradient_data_type = DataType::kBf16;

  bool operator==(const Dense&) const = default;
};

struct Training {
  /// Samples per rank, or over all ranks: set exactly one.
  std::optional<std::int64_t> batch_size;
  std::optional<std::int64_t> global_batch_size;
  Optimizer optimizer;
  /// The default depends on the cost model: see `pipeline_of`.
  std::optional<Pipeline> pipeline;
  /// How many batches early rows are fetched and pinned.
  int prefetch_depth = 1;
  /// How many batches early ids are known; the depth if absent.
  std::optional<int> lookahead;
  /// The output's type if absent.
  std::optional<Comms> comms;
  /// Each rank's buffers hold this many times its expected ids.
  double id_headroom = 1.5;
  /// Dense forward and backward time per step on this card and batch. Prefetch hides behind it.
  double dense_ms = 0;
  Bytes reserved_hbm_per_sample = 0;
  /// In place of `dense_ms`, for any card and batch.
  std::optional<Dense> dense;

  bool operator==(const Training&) const = default;
};

/// The JSON that a spec was read from, so that saving it keeps what its author stated and left out.
/// It is no part of the spec's value.
struct SpecOrigin {
  std::shared_ptr<const std::string> json;
  /// How the headings of its sheet were taken, where that was inferred.
  std::vector<std::string> notes;

  bool operator==(const SpecOrigin&) const { return true; }
};

/// A planning problem: tables, how they are trained, and the cluster.
struct Spec {
  CostModelKind cost_model = CostModelKind::kNative;
  Topology topology;
  Training training;
  std::vector<Table> tables;
  SpecOrigin origin;

  bool operator==(const Spec&) const = default;
};

/// Throws InputError with the JSON path, the value and the broken rule. The functions below
/// expect a valid spec.
void validate(const Spec& spec);

/// A global batch that does not divide evenly is rounded up.
std::int64_t batch_per_rank(const Spec& spec);
std::int64_t global_batch(const Spec& spec);
Pipeline pipeline_of(const Spec& spec);
const Optimizer& optimizer_of(const Spec& spec, const Table& table);
DataType output_type_of(const Spec& spec, const Table& table);
/// Expected ids in one rank's batch, over all the table's features.
double ids_per_rank(const Spec& spec, const Table& table);
/// HBM that tables may use on this rank: the device's, less the reserves. 0 on a CPU topology.
Bytes usable_hbm(const Spec& spec, int rank);
/// Indices into `spec.tables`, by module and then name: the order of plans and of batches.
std::vector<std::size_t> table_order(const Spec& spec);

}  // namespace rowstow
