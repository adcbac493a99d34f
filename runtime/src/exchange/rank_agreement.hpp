#pragma once

// How all ranks learn of one rank's failure. They tell each other instead of aborting, since an
// abort ends collectives that the trainer may still need.

#include <functional>

#include "context.hpp"

namespace rowstow::runtime {

// At start-up each rank calls one of these two.

/// Throws if another rank has failed, or holds another spec, plan or options.
void agree_on_start(Context& context);
/// `device` may be null. Aborts the collectives only if the device cannot carry the message.
void report_failed_start(const Spec& spec, std::shared_ptr<Device> device, Collectives& collectives,
                         const std::exception& error);

/// Long local work that all ranks do at once. If it fails on one, all throw that rank's error.
class CollectiveSection {
 public:
  explicit CollectiveSection(Context& context) : context_(context) {}

  /// Returns each rank's result.
  std::vector<std::string> run(const std::function<std::string()>& work);
  /// Call it often from the work: it tells the ranks that have finished that this one is alive.
  void heartbeat();

 private:
  /// Returns whether all ranks are done.
  bool report(const std::string& status);

  Context& context_;
  std::chrono::steady_clock::time_point last_report_;
  bool all_know_ = false;
};

}  // namespace rowstow::runtime
