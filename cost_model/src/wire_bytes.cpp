// Follows every message from rank to rank. The cost model cannot, since it rates a shard without
// knowing where the others lie.

#include "rowstow/cost_model/wire_bytes.hpp"

#include <algorithm>
#include <map>

#include "models.hpp"
#include "native_terms.hpp"

namespace rowstow {
namespace internal {
namespace {

class TableWire {
 public:
  TableWire(const Spec& spec, std::size_t index, const TableLayout& layout, const TablePlan& plan,
            std::vector<WireBytes>& ranks)
      : topology_(spec.topology),
        index_(index),
        layout_(layout),
        table_(facts_of(spec, spec.tables[index], layout)),
        split_(split_of(plan, spec.topology)),
        ranks_(ranks) {
    for (const Shard& shard : plan.shards) {
      if (shard.size.rows == 0) continue;
      row_blocks_[shard.offset.rows].push_back(shard);
      column_blocks_[shard.offset.columns].push_back(shard);
    }
  }

  void add() {
    if (split_.sharding_type == ShardingType::kDataParallel) return add_replicas();
    for (const auto& [first_row, block] : row_blocks_) {
      const double ids = layout_.deduplicates(split_) ? add_requests(block) : add_ids(block);
      if (table_.optimizer != OptimizerType::kRowwiseAdagrad) continue;
      for (const Shard& from : block) {
        for (const Shard& to : block) send(from.rank, to.rank, ids * kFloatBytes);
      }
    }
    if (layout_.exchange_of(split_) == Exchange::kHostRows) add_lists();
    if (layout_.deduplicates(split_)) return;
    for (auto& [first_column, block] : column_blocks_) add_sums(std::move(block));
  }

 private:
  void send(int from, int to, double bytes) {
    if (from != to) ranks_[from].sent += bytes;
    if (topology_.host_of(from) != topology_.host_of(to)) ranks_[from].across_hosts += bytes;
  }

  /// Outputs of this many elements, and their gradients the other way.
  void send_outputs(int from, int to, double elements) {
    send(from, to, elements * table_.forward_bytes);
    if (table_.trained()) send(to, from, elements * table_.backward_bytes);
  }

  void send_rows(int from, int to, double rows, std::int64_t columns) {
    send(from, to, rows * layout_.row_format().row_bytes(columns));
    send(to, from, rows * layout_.row_format().gradient_bytes(columns));
  }

  ShardQuery query(const Shard& shard) const {
    return {index_, split_, shard.offset.rows, shard.size};
  }

  /// The all-reduce, and a hashed table's keys.
  void add_replicas() {
    const auto rows = static_cast<double>(row_blocks_[0].front().size.rows);
    const double slice = rows * (table_.width + 1) * kFloatBytes / topology_.world_size;
    const double bytes =
        (table_.trained() ? 2 * slice : 0) + (table_.hashed ? told_key_bytes(layout_) : 0);
    for (int from = 0; from < topology_.world_size; ++from) {
      for (int to = 0; to < topology_.world_size; ++to) send(from, to, bytes);
    }
  }

  /// Under `pooled`: a row block's ids and sequences. Returns the ids that it gets.
  double add_ids(const std::vector<Shard>& block) {
    const double all = table_.traffic.of(query(block.front())).ids;
    const double ids = all / topology_.world_size;
    for (const Shard& shard : block) {
      for (int source = 0; source < topology_.world_size; ++source) {
        send(source, shard.rank,
             ids * layout_.id_bytes() + static_cast<double>(layout_.bags()) * kOffsetBytes);
        send_outputs(shard.rank, source,
                     ids * table_.sequence_share * static_cast<double>(shard.size.columns));
      }
    }
    return all;
  }

  /// Under `pooled`: a column block's sums, which the shards of a domain add up first.
  void add_sums(std::vector<Shard> block) {
    const double elements = table_.pooled_bags * static_cast<double>(block.front().size.columns);
    std::ranges::sort(block, {}, [](const Shard& shard) { return shard.offset.rows; });
    std::map<int, std::vector<int>> by_domain;
    for (const Shard& shard : block)
      by_domain[topology_.domain_of(shard.rank)].push_back(shard.rank);
    const int most = layout_.reduces_in_host(split_) ? topology_.domain_size() : 1;
    for (const auto& [domain, owners] : by_domain) {
      for (int first = 0; first < std::ssize(owners); first += most) {
        const int count = std::min(most, static_cast<int>(owners.size()) - first);
        for (int source = 0; source < topology_.world_size; ++source) {
          const bool near = first == 0 && topology_.domain_of(source) == domain;
          const int adder = near ? source : owners[first + source % count];
          for (int i = 0; i < count; ++i) send_outputs(owners[first + i], adder, elements);
          send_outputs(adder, source, elements);
        }
      }
    }
  }

  /// A row block's requests and rows. Returns the requests that it gets.
  double add_requests(const std::vector<Shard>& block) {
    const ShardRequests requests = table_.traffic.requests(query(block.front()));
    const int members = topology_.domain_size();
    double all = 0;
    for (int source = 0; source < topology_.world_size; ++source) {
      const int domain = topology_.domain_of(source);
      const bool relayed = layout_.exchange_of(split_) == Exchange::kHostRows &&
                           std::ranges::any_of(block, [&](const Shard& shard) {
                             return topology_.domain_of(shard.rank) != domain;
                           });
      const double asked = relayed ? requests.per_far_domain / members : requests.per_near_rank;
      all += asked;
      for (const Shard& shard : block) {
        send(source, shard.rank,
             kOffsetBytes + asked * (layout_.id_bytes() + layout_.row_format().count_bytes()));
        send_rows(shard.rank, source, asked, shard.size.columns);
      }
      for (int relay = 0; relayed && relay < members; ++relay) {
        send_rows(domain * members + relay, source, requests.per_near_rank / members,
                  static_cast<std::int64_t>(table_.width));
      }
    }
    return all;
  }

  void add_lists() {
    const int members = topology_.domain_size();
    const double bytes = kIdBytes + static_cast<double>(layout_.relay_capacity()) *
                                        (kIdBytes + layout_.row_format().count_bytes());
    for (int source = 0; source < topology_.world_size; ++source) {
      for (int relay = 0; relay < members; ++relay) {
        send(source, topology_.domain_of(source) * members + relay, bytes);
      }
    }
  }

  const Topology& topology_;
  std::size_t index_;
  const TableLayout& layout_;
  TableFacts table_;
  Split split_;
  std::vector<WireBytes>& ranks_;
  /// The shards that have rows, by first row and by first column.
  std::map<std::int64_t, std::vector<Shard>> row_blocks_;
  std::map<std::int64_t, std::vector<Shard>> column_blocks_;
};

}  // namespace
}  // namespace internal

std::vector<WireBytes> wire_bytes(const Spec& spec, const Plan& plan) {
  const Topology& topology = spec.topology;
  // Each step the ranks tell each other whether their batches are sound.
  constexpr double kVerdictBytes = 32;
  std::vector<WireBytes> ranks(topology.world_size,
                               {kVerdictBytes * (topology.world_size - 1),
                                kVerdictBytes * (topology.world_size - topology.local_world_size)});
  if (topology.world_size == 1) return ranks;
  const Layout layout(spec);
  for (std::size_t i = 0; i < spec.tables.size(); ++i) {
    const Table& table = spec.tables[i];
    internal::TableWire(spec, i, layout.table(i), *find_table(plan, table.name, table.module),
                        ranks)
        .add();
  }
  return ranks;
}

}  // namespace rowstow
