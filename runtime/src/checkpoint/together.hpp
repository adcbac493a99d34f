#pragma once

#include <functional>
#include <string>
#include <vector>

#include "context.hpp"

namespace rowstow::runtime {

/// Long local work that all ranks do at once. If it fails on one, all throw that rank's error.
class Together {
 public:
  explicit Together(Context& context) : context_(context) {}

  /// Returns each rank's result.
  std::vector<std::string> run(const std::function<std::string()>& work);
  /// Call it often from the work: it tells the ranks that have finished that this one is alive.
  void beat();

 private:
  /// Returns whether all ranks are done.
  bool report(const std::string& status);

  Context& context_;
  std::chrono::steady_clock::time_point last_report_;
  bool all_know_ = false;
};

}  // namespace rowstow::runtime
