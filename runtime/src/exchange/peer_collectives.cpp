// Ranks in one process. Their threads meet twice in an exchange, to show their messages and when
// all copies are enqueued; they wait for each other's calls, never for a device.

#include <fmt/format.h>

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "exchange/copy_schedule.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/runtime/internal/handles.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace {

/// What the other ranks hear of a failure. It may overtake the error that caused it.
class GroupFailure : public EnvironmentError {
 public:
  using EnvironmentError::EnvironmentError;
};

struct Group {
  struct Member {
    Device* device = nullptr;
    std::span<const Message> sends, receives;
    /// Its buffers may be used; its queue's copies are done.
    Event ready = nullptr, copied = nullptr;
    bool present = false, gone = false;
  };
  /// Kept here, because a slower rank may still need an event of one that has gone. Two sets take
  /// turns, because a faster rank may enter the next exchange meanwhile.
  struct Events {
    std::shared_ptr<Device> device;
    runtime::OwnedEvent ready[2], copied[2];
  };
  struct Ends {
    void* to;
    const void* from;
  };

  Group(int size, PeerOptions settings)
      : options(std::move(settings)), members(size), events(size), scheduler(size), cursors(size) {}

  /// Pairs each send with the receiver's next receive from that rank.
  void match() {
    copies.clear();
    ends.clear();
    std::size_t receives = 0;
    for (int from = 0; from < std::ssize(members); ++from) {
      receives += members[from].receives.size();
      std::ranges::fill(cursors, 0);
      for (const Message& send : members[from].sends) {
        const std::span<const Message> posted = members[send.peer].receives;
        std::size_t& next = cursors[send.peer];
        while (next < posted.size() && posted[next].peer != from) ++next;
        if (next == posted.size() || posted[next].bytes != send.bytes) return fail_to_match();
        copies.push_back({from, send.peer, send.bytes});
        ends.push_back({posted[next++].data, send.data});
      }
    }
    if (receives != copies.size()) return fail_to_match();
    scheduler.assign(copies);
    if (options.observer) options.observer(copies);
  }

  void fail_to_match() { fail("the ranks' messages do not match: they made different calls"); }

  void fail(const std::string& reason) {
    if (failure.empty()) failure = reason;
    changed.notify_all();
  }

  std::string absent_ranks(bool Member::*flag, bool value) const {
    std::vector<std::string> ranks;
    for (std::size_t rank = 0; rank < members.size(); ++rank) {
      if (members[rank].*flag == value) ranks.push_back(std::to_string(rank));
    }
    return internal::listed(ranks);
  }

  const PeerOptions options;
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Member> members;
  std::vector<std::vector<Events>> events;
  /// Meetings that have ended, and ranks at the present one.
  std::uint64_t meetings = 0;
  int arrived = 0, gone = 0;
  std::string failure;

  runtime::CopyScheduler scheduler;
  std::vector<PeerCopy> copies;
  std::vector<Ends> ends;
  std::vector<std::size_t> cursors;
};

class PeerCollectives final : public Collectives {
 public:
  PeerCollectives(std::shared_ptr<Group> group, int rank)
      : group_(std::move(group)), rank_(rank), awaited_(group_->members.size()) {}
  PeerCollectives(const PeerCollectives&) = delete;
  PeerCollectives& operator=(const PeerCollectives&) = delete;
  ~PeerCollectives() override { leave(); }

  std::string name() const override { return "peers"; }
  int rank() const override { return rank_; }
  int world_size() const override { return static_cast<int>(group_->members.size()); }
  Timeout timeout() const override { return group_->options.timeout; }

  void exchange_async(Device& device, Stream stream, std::span<const Message> sends,
                      std::span<const Message> receives) override {
    const Group::Events& events = events_on(device);
    const std::size_t turn = exchanges_++ % 2;
    device.record(events.ready[turn], stream);
    show({&device, sends, receives, events.ready[turn], events.copied[turn]});

    // From here others use this rank's buffers, so it stays until they have finished.
    std::exception_ptr error;
    try {
      enqueue_copies(device, stream);
      device.record(events.copied[turn], stream);
    } catch (const Error& failure) {
      abort(failure.what());
      error = std::current_exception();
    }
    note_queues();
    meet_again();
    if (error) std::rethrow_exception(error);
    check();
    for (Event copied : awaited_) {
      if (copied != nullptr) device.wait(stream, copied);
    }
  }

  void check() override {
    const std::lock_guard lock(group_->mutex);
    if (!group_->failure.empty()) throw GroupFailure(group_->failure);
  }

  void abort(const std::string& reason) noexcept override {
    const std::lock_guard lock(group_->mutex);
    group_->fail(fmt::format("rank {} failed: {}", rank_, reason));
  }

  /// This rank makes no more exchanges, so the others need not wait for it.
  void leave() {
    const std::lock_guard lock(group_->mutex);
    if (!std::exchange(group_->members[rank_].gone, true)) ++group_->gone;
    group_->changed.notify_all();
  }

 private:
  const Group::Events& events_on(Device& device);
  void show(Group::Member member);
  void enqueue_copies(Device& device, Stream stream);
  void note_queues();
  void meet_again();

  std::shared_ptr<Group> group_;
  int rank_;
  std::uint64_t exchanges_ = 0;
  bool reaches_peers_ = false;
  /// By rank: the event that this rank's stream waits for, if any.
  std::vector<Event> awaited_;
};

const Group::Events& PeerCollectives::events_on(Device& device) {
  std::vector<Group::Events>& own = group_->events[rank_];
  for (const Group::Events& events : own) {
    if (events.device.get() == &device) return events;
  }
  Group::Events events{device.shared_from_this()};
  for (int turn = 0; turn < 2; ++turn) {
    events.ready[turn] = runtime::make_event(device, "peer ready");
    events.copied[turn] = runtime::make_event(device, "peer copied");
  }
  reaches_peers_ = false;
  return own.emplace_back(std::move(events));
}

void PeerCollectives::show(Group::Member member) {
  Group& group = *group_;
  std::unique_lock lock(group.mutex);
  member.present = true;
  group.members[rank_] = member;
  const std::uint64_t meeting = group.meetings;
  if (group.failure.empty() && ++group.arrived == world_size()) {
    group.match();
    if (group.failure.empty()) {
      for (Group::Member& each : group.members) each.present = false;
      group.arrived = 0;
      ++group.meetings;
      group.changed.notify_all();
    }
  }
  const bool woken = group.changed.wait_for(lock, timeout(), [&] {
    return group.meetings != meeting || !group.failure.empty() || group.gone > 0;
  });
  if (group.meetings != meeting) return;
  group.fail(woken ? fmt::format("rank {} ended while rank {} was waiting for it",
                                 group.absent_ranks(&Group::Member::gone, true), rank_)
                   : fmt::format("rank {} waited {:g} s for rank {}", rank_, timeout().count(),
                                 group.absent_ranks(&Group::Member::present, false)));
  throw GroupFailure(group.failure, "all ranks must make the same calls in the same order");
}

void PeerCollectives::enqueue_copies(Device& device, Stream stream) {
  const Group& group = *group_;
  for (int peer = 0; !reaches_peers_ && peer < world_size(); ++peer) {
    device.reach(*group.members[peer].device);
  }
  reaches_peers_ = true;
  std::ranges::fill(awaited_, nullptr);
  for (std::size_t i = 0; i < group.copies.size(); ++i) {
    const PeerCopy& copy = group.copies[i];
    if (copy.queue != rank_) continue;
    const int peer = copy.from == rank_ ? copy.to : copy.from;
    if (awaited_[peer] == nullptr) device.wait(stream, awaited_[peer] = group.members[peer].ready);
    device.copy_async(group.ends[i].to, group.ends[i].from, copy.bytes, stream);
  }
}

void PeerCollectives::note_queues() {
  std::ranges::fill(awaited_, nullptr);
  for (const PeerCopy& copy : group_->copies) {
    if (copy.queue == rank_ || (copy.from != rank_ && copy.to != rank_)) continue;
    awaited_[copy.queue] = group_->members[copy.queue].copied;
  }
}

void PeerCollectives::meet_again() {
  Group& group = *group_;
  std::unique_lock lock(group.mutex);
  const std::uint64_t meeting = group.meetings;
  if (++group.arrived == world_size()) {
    group.arrived = 0;
    ++group.meetings;
    group.changed.notify_all();
  }
  // Every rank is inside the exchange, so none can fail to come.
  group.changed.wait(lock, [&] { return group.meetings != meeting; });
}

}  // namespace

std::vector<std::shared_ptr<Collectives>> make_peer_group(int world_size, PeerOptions options) {
  if (world_size < 1) throw InputError("a group needs at least one rank");
  const auto group = std::make_shared<Group>(world_size, std::move(options));
  std::vector<std::shared_ptr<Collectives>> ranks;
  ranks.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    ranks.push_back(std::make_shared<PeerCollectives>(group, rank));
  }
  return ranks;
}

void run_ranks(int world_size, const std::function<void(const std::shared_ptr<Collectives>&)>& body,
               PeerOptions options) {
  const auto ranks = make_peer_group(world_size, std::move(options));
  std::mutex mutex;
  std::exception_ptr first;
  bool first_is_echo = false;
  const auto note = [&](bool echo) {
    const std::lock_guard lock(mutex);
    if (first && (echo || !first_is_echo)) return;
    first = std::current_exception();
    first_is_echo = echo;
  };
  const auto run = [&](const std::shared_ptr<Collectives>& rank) {
    try {
      body(rank);
    } catch (const GroupFailure&) {
      note(true);
    } catch (...) {
      note(false);
    }
    static_cast<PeerCollectives&>(*rank).leave();
  };
  std::vector<std::jthread> threads;
  for (int rank = 1; rank < world_size; ++rank) threads.emplace_back(run, ranks[rank]);
  run(ranks[0]);
  threads.clear();
  if (first) std::rethrow_exception(first);
}

}  // namespace rowstow
