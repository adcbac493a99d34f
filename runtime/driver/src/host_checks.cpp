#include "host_checks.hpp"

#include <fmt/format.h>

#include <array>
#include <map>

#include "rowstow/runtime/batch.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/layout.hpp"

namespace rowstow::driver {
namespace {

/// What a rank tells the others.
struct RankPlace {
  Bytes available = 0;
  std::int64_t host = 0;
  /// The GPU's UUID, or zeros.
  std::array<char, 32> gpu{};

  bool has_gpu() const { return gpu[0] != 0; }
};

std::vector<RankPlace> gather_places(Collectives& ranks, RankPlace own) {
  std::vector<RankPlace> places(ranks.world_size(), own);
  std::vector<Message> sends, receives;
  for (int peer = 0; peer < ranks.world_size(); ++peer) {
    if (peer == ranks.rank()) continue;
    sends.push_back({peer, &own, sizeof own});
    receives.push_back({peer, &places[peer], sizeof own});
  }
  ranks.exchange_async(*make_cpu_device(1), nullptr, sends, receives);
  return places;
}

/// By rank, with the driver's own output and gradient.
std::vector<Bytes> host_bytes_needed(const Spec& spec, const Plan& plan, bool gpus) {
  const Bytes matrices = batch_layout(spec).output_bytes;
  std::vector<Bytes> needed;
  for (const MemoryBytes& rank : plan_bytes(spec, plan)) {
    needed.push_back(rank.host.total() + matrices + (gpus ? 0 : rank.hbm.total() + 2 * matrices));
  }
  return needed;
}

void require_host_memory(const std::string& who, Bytes needed, Bytes available, bool gpus) {
  if (needed <= available) return;
  throw EnvironmentError(
      fmt::format("too little host memory: {} need {}{}, and {} are free", who,
                  format_bytes(needed), gpus ? "" : " with their HBM", format_bytes(available)),
      "plan and run smaller tables, as with --set 'tables[*].num_embeddings=x0.01'");
}

/// GPUs are compared and not counted, since a launcher may show each rank only its own.
void require_own_gpus(const std::vector<RankPlace>& places) {
  std::map<std::pair<std::int64_t, std::array<char, 32>>, std::size_t> users;
  for (std::size_t rank = 0; rank < places.size(); ++rank) {
    const RankPlace& place = places[rank];
    if (place.has_gpu() != places[0].has_gpu()) {
      throw InputError(fmt::format("only one of ranks 0 and {} has a GPU", rank),
                       "show each rank a GPU, or use --backend cpu");
    }
    const auto [user, is_first] = users.try_emplace({place.host, place.gpu}, rank);
    if (is_first || !place.has_gpu()) continue;
    throw InputError(
        fmt::format("ranks {} and {} would share a GPU, which NCCL refuses", user->second, rank),
        "start at most one rank for each GPU of a host; or run without mpirun, where ranks may "
        "share a GPU; or use --backend cpu");
  }
}

}  // namespace

void check_host_memory(const Spec& spec, const Plan& plan, bool gpus) {
  Bytes total = 0;
  for (const Bytes bytes : host_bytes_needed(spec, plan, gpus)) total += bytes;
  require_host_memory("the ranks", total, available_host_memory(), gpus);
}

void check_hosts(const Spec& spec, const Plan& plan, const Device& device, Collectives& ranks,
                 int host, Bytes available) {
  RankPlace own{available, host};
  device.uuid().copy(own.gpu.data(), own.gpu.size());
  const std::vector<RankPlace> places = gather_places(ranks, own);
  require_own_gpus(places);

  const std::vector<Bytes> needed = host_bytes_needed(spec, plan, own.has_gpu());
  std::map<std::int64_t, Bytes> totals;
  for (std::size_t rank = 0; rank < places.size(); ++rank)
    totals[places[rank].host] += needed[rank];
  for (const auto& [leader, total] : totals) {
    require_host_memory(fmt::format("the ranks on rank {}'s host", leader), total,
                        places[leader].available, own.has_gpu());
  }
}

}  // namespace rowstow::driver
