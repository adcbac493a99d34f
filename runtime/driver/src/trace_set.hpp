#pragma once

#include "rowstow/driver/batch_source.hpp"

namespace rowstow::driver {

/// A run's traces, read side by side. Features are numbered in the spec's order.
class TraceSet {
 public:
  /// Throws InputError.
  TraceSet(const Spec& spec, const std::vector<Trace>& traces);

  bool empty() const { return files_.empty(); }
  bool has(std::size_t feature) const { return features_[feature].file >= 0; }
  /// The error for drawing the ids of these features where that is not allowed.
  InputError lacking(const std::vector<std::string>& features) const;

  /// False at the end.
  bool read(std::int64_t samples);
  /// Of the last `read`.
  const ColumnIds& column(std::size_t feature) const {
    return files_[features_[feature].file].read[feature];
  }

  // As BatchSource's.
  void check_lengths() const;
  TracePosition position() const { return position_; }
  std::vector<TracePlace> places() const;
  std::optional<std::uint64_t> fingerprint(const std::vector<TracePlace>& places) const;
  void go_to(TracePosition position, const std::vector<TracePlace>& places);
  std::optional<double> share_read() const;
  std::vector<std::string> notes() const;

 private:
  struct TracedFeature {
    std::string name;
    bool has_own_batch_size = false;
    int file = -1;
  };
  struct File {
    Trace trace;
    /// Both by feature.
    std::vector<TraceColumn> columns;
    TraceReader reader;
    std::vector<ColumnIds> read;
  };

  void open(const Spec& spec, const Trace& trace);
  void add_to_position(std::int64_t samples);

  std::vector<TracedFeature> features_;
  std::vector<File> files_;
  TracePosition position_;
};

/// Whether a trace is a file or a folder, as opposed to a pipe.
bool can_be_read_again(const Trace& trace);

}  // namespace rowstow::driver
