#pragma once

#include <span>
#include <vector>

#include "rowstow/runtime/collectives.hpp"

namespace rowstow::runtime {

/// Chooses whose queue runs each copy. A queue's copies run one after another, so a copy is pushed
/// if it is its sender's only one, pulled if it is its receiver's only one, and otherwise goes to
/// the side that would finish it first.
class CopyScheduler {
 public:
  explicit CopyScheduler(int ranks) : ranks_(ranks) {}

  void assign(std::span<PeerCopy> copies);

 private:
  struct Rank {
    int sends = 0, receives = 0;
    Bytes queued = 0;
  };
  std::vector<Rank> ranks_;
};

}  // namespace rowstow::runtime
