#include "exchange/copy_schedule.hpp"

#include <algorithm>

namespace rowstow::runtime {

void CopyScheduler::assign(std::span<PeerCopy> copies) {
  // What starting a copy costs, as bytes: about 3 µs on a 300 GB/s link.
  constexpr Bytes kStart = kMiB;
  std::ranges::fill(ranks_, Rank{});
  for (const PeerCopy& copy : copies) {
    ++ranks_[copy.from].sends;
    ++ranks_[copy.to].receives;
  }
  const auto give = [&](PeerCopy& copy, int queue) {
    copy.queue = queue;
    ranks_[queue].queued += kStart + copy.bytes;
  };
  // The clear cases first, so that the others can fill the queues evenly around them.
  for (PeerCopy& copy : copies) {
    copy.queue = -1;
    const bool only_send = ranks_[copy.from].sends == 1;
    if (only_send || ranks_[copy.to].receives == 1) give(copy, only_send ? copy.from : copy.to);
  }
  for (PeerCopy& copy : copies) {
    if (copy.queue >= 0) continue;
    give(copy, ranks_[copy.from].queued < ranks_[copy.to].queued ? copy.from : copy.to);
  }

  // Moving a copy to the other side helps if that then finishes before this one did.
  for (bool moved = true; moved;) {
    moved = false;
    for (PeerCopy& copy : copies) {
      const int other = copy.queue == copy.from ? copy.to : copy.from;
      if (ranks_[other].queued + kStart + copy.bytes >= ranks_[copy.queue].queued) continue;
      if (ranks_[copy.from].sends == 1 || ranks_[copy.to].receives == 1) continue;
      ranks_[copy.queue].queued -= kStart + copy.bytes;
      give(copy, other);
      moved = true;
    }
  }
}

}  // namespace rowstow::runtime
