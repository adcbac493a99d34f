// What ranks in processes of their own need: host collectives, NCCL's start and its watchdog, and
// the checks of a host. Threads stand for the processes.

#include <condition_variable>
#include <deque>
#include <latch>
#include <thread>

#include "../../runtime/driver/src/host_checks.hpp"
#include "rowstow/spec/layout.hpp"
#include "support/catch.hpp"
#include "support/ranks.hpp"
#include "support/thrown.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// A queue of messages for each sender and receiver.
struct Mailboxes {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<int, int>, std::deque<std::string>> queues;
};

/// Touches the messages on the host, and only from the thread that made it.
class MailExchange final : public HostExchange {
 public:
  MailExchange(Mailboxes& mail, int rank) : mail_(mail), rank_(rank) {}

  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                Timeout timeout) override {
    if (std::this_thread::get_id() != thread_) throw std::logic_error("another thread");
    std::unique_lock lock(mail_.mutex);
    for (const Message& message : sends) {
      mail_.queues[{rank_, message.peer}].emplace_back(static_cast<char*>(message.data),
                                                       message.bytes);
    }
    mail_.changed.notify_all();
    for (const Message& message : receives) {
      auto& queue = mail_.queues[{message.peer, rank_}];
      if (!mail_.changed.wait_for(lock, timeout, [&] { return !queue.empty(); })) {
        throw std::runtime_error("no mail came");
      }
      queue.front().copy(static_cast<char*>(message.data), message.bytes);
      queue.pop_front();
    }
  }
  void abort() noexcept override { ++aborts; }

  int aborts = 0;

 private:
  Mailboxes& mail_;
  int rank_;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace

TEST_CASE("host collectives train to the bits that peer copies give, also by staging a GPU's") {
  const Machine machine = GENERATE(from_range(machines()));
  const int seed = GENERATE(range(0, seeds(9)));
  const int ranks = 2 + seed % 3;
  const Case problem = random_case(900 + seed, ranks);
  const Script script = random_script(problem.spec, 6, seed);
  Mailboxes mail;
  Outcome found{std::vector<RankOutcome>(ranks)};
  emulator::configure({.seed = std::uint64_t(seed)});
  run_ranks(ranks, [&](const Group& peers) {
    const int rank = peers->rank();
    found.ranks[rank] = train_rank(
        problem, script, {machine, std::uint64_t(seed)},
        make_host_collectives("mail", rank, ranks, std::make_shared<MailExchange>(mail, rank)));
  });
  INFO("seed " << seed << " on " << name_of(machine));
  CHECK(found.mismatch() == kNoMismatch);
  CHECK(found.weights() == train(problem, script, {}).weights());
}

TEST_CASE("any failure of a host exchange is an EnvironmentError, and ends the collectives") {
  Mailboxes mail;
  const auto exchange = std::make_shared<MailExchange>(mail, 0);
  const Group group = make_host_collectives("mail", 0, 2, exchange, Timeout(0.01));
  int value = 0;
  const auto receive = [&] {
    group->exchange_async(*make_cpu_device(1), nullptr, {}, std::array{Message{1, &value, 4}});
  };
  const std::string reason = "an exchange over mail failed on rank 0: no mail came";
  CHECK(thrown_by<EnvironmentError>(receive).what() == reason);
  mail.queues[{1, 0}].emplace_back("late");
  CHECK(thrown_by<EnvironmentError>(receive).what() == reason);
  CHECK(exchange->aborts == 1);
  CHECK_THROWS_WITH(make_host_collectives("mail", 2, 2, exchange), "there is no rank 2 among 2");
}

TEST_CASE("NCCL refuses a wrong id or rank, and a runtime on another GPU", "[no-gpu]") {
  emulator::configure({});
  const auto device = emulated::make_device(1);
  const std::string id = emulated::make_nccl_id();
  const auto join = [&](const std::string& name, int rank) {
    return emulated::make_nccl(name, rank, 1, *device, Timeout(60));
  };
  CHECK_THROWS_WITH(join(id + "x", 0), mentions("an NCCL id has"));
  CHECK_THROWS_WITH(join(id, 1), "there is no rank 1 among 1");
  CHECK_THROWS_WITH(join(id, 0)->exchange_async(*emulated::make_device(0), nullptr, {}, {}),
                    "the NCCL communicator is on GPU 1, but the runtime is on GPU 0");
}

TEST_CASE("a trainer that waits on its own stream for a stalled rank is freed, and then told",
          "[no-gpu]") {
  const Case problem = split_table(2, 2, {0, 1});
  const std::string id = emulated::make_nccl_id();
  std::latch freed(1);
  bool got_output = false;
  const auto errors = errors_of(2, [&](const Group& peers) {
    const int rank = peers->rank();
    const auto device = emulated::make_device(rank);
    Trainer trainer(problem, device,
                    {.collectives = emulated::make_nccl(id, rank, 2, *device, Timeout(2))});
    trainer.prefetch(batch_of({{1, 50}}));
    if (rank == 1) return freed.wait();
    const std::shared_ptr<void> at_exit(nullptr, [&](void*) { freed.count_down(); });
    trainer.forward();
    device->finish(nullptr);
    got_output = true;
    trainer->synchronize();
  });
  CHECK(got_output);
  CHECK(errors[0] == "NCCL was aborted: rank 0 waited 2 s for the other ranks");
}

TEST_CASE("the watchdog leaves alone a job that pauses for longer than the time-out", "[no-gpu]") {
  const auto device = emulated::make_device(0);
  const Group nccl = emulated::make_nccl(emulated::make_nccl_id(), 0, 1, *device, Timeout(1));
  const Buffer from(*device, 4), to(*device, 4);
  nccl->exchange_async(*device, nullptr, std::array{Message{0, from.data(), 4}},
                       std::array{Message{0, to.data(), 4}});
  device->finish(nullptr);
  std::this_thread::sleep_for(Timeout(2));
  CHECK_NOTHROW(nccl->check());
}

TEST_CASE("all ranks hear of a shared GPU, and of a host whose ranks do not fit together",
          "[no-gpu]") {
  const Case problem = split_table(4, 1, {0, 1, 2, 3});
  const Bytes one_rank = rank_bytes(problem.spec, problem.plan, 0).host.total() +
                         batch_layout(problem.spec).output_bytes;
  // Ranks 0 and 1 have a roomy host, and ranks 2 and 3 another. A negative GPU is the CPU.
  const auto verdict = [&](std::array<int, 4> gpus, Bytes second_host) {
    const auto errors = errors_of(4, [&](const Group& ranks) {
      const int rank = ranks->rank();
      const auto device = gpus[rank] < 0 ? make_cpu_device(1) : emulated::make_device(gpus[rank]);
      driver::check_hosts(problem.spec, problem.plan, *device, *ranks, rank / 2 * 2,
                          rank < 2 ? kGiB : second_host);
    });
    CHECK(errors == std::vector(4, errors[0]));
    return errors[0];
  };
  CHECK(verdict({0, 1, 0, 1}, one_rank * 5 / 2).empty());
  CHECK(verdict({-1, -1, -1, -1}, kGiB).empty());
  CHECK(verdict({0, 1, 1, 1}, kGiB) == "ranks 2 and 3 would share a GPU, which NCCL refuses");
  CHECK(verdict({0, 1, 0, -1}, kGiB) == "only one of ranks 0 and 3 has a GPU");
  CHECK_THAT(verdict({0, 1, 0, 1}, one_rank * 3 / 2),
             mentions("too little host memory: the ranks on rank 2's host need"));
}
