#pragma once

#include <optional>

#include "rowstow/driver/reference_keys.hpp"
#include "rowstow/driver/reference_remap.hpp"
#include "rowstow/runtime/checkpoint.hpp"

namespace rowstow::driver {

/// Single rows of what a runtime has loaded, read apart from its loading so that they can check it.
/// That load has proved that they are sound and fit the spec. Tables are indices into
/// `spec.tables`.
class LoadedRows {
 public:
  struct Row {
    /// Adagrad's sums and Adam's second moments are `second`. State that was not loaded is empty.
    std::vector<double> weights, first, second;
  };
  virtual ~LoadedRows() = default;

  virtual CheckpointInfo info() const = 0;
  /// By id or saved row. Absent if it was not loaded.
  virtual std::optional<Row> row(std::size_t table, std::int64_t index) const = 0;
  virtual void restore(std::size_t table, ReferenceRemap& remap) const = 0;
  /// Returns the saved row of each key.
  virtual std::unordered_map<std::int64_t, std::int64_t> restore(std::size_t index,
                                                                 const Table& table,
                                                                 ReferenceKeys& keys) const = 0;
};

}  // namespace rowstow::driver
