#pragma once

#include <string>
#include <vector>

#include "command.hpp"
#include "rowstow/profiler/internal/trace_words.hpp"

namespace rowstow::cli {

/// The value of `--column FEATURE=COLUMN`.
FeatureColumn feature_column_from(const std::string& text);

/// The options that say how to read a trace, as every command that reads one takes them.
class TraceArguments {
 public:
  std::vector<Argument> arguments();
  TraceOptions options() const { return profiler::options_from(words_); }
  /// Whether any of them differs from its default.
  bool any_given() const { return words_ != profiler::TraceWords(); }

 private:
  profiler::TraceWords words_;
};

}  // namespace rowstow::cli
