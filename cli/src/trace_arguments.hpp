#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "command.hpp"
#include "rowstow/profiler/profile_trace.hpp"

namespace rowstow::cli {

/// The value of `--column FEATURE=COLUMN`.
FeatureColumn feature_column_from(const std::string& text);

/// The options that say how to read a trace, as every command that reads one takes them.
class TraceArguments {
 public:
  std::vector<Argument> arguments();
  TraceOptions options() const;
  /// Whether any of them differs from its default.
  bool any_given() const { return *this != TraceArguments(); }
  bool operator==(const TraceArguments&) const = default;

 private:
  std::string format_ = "auto";
  std::string ids_ = "auto";
  std::string header_ = "auto";
  std::string separator_;
  std::string id_separator_;
  std::int64_t width_ = 1;
};

}  // namespace rowstow::cli
