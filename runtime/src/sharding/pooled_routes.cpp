#include "sharding/pooled_routes.hpp"

#include <algorithm>

namespace rowstow::runtime {
namespace {

/// Reserves elements of the table's wire types, and returns the offset of the first. Forward and
/// backward use the same offsets, each with its own element size.
std::int64_t append_to_wire(ExchangePlan& routes, const TableGrid& grid, std::int64_t elements) {
  constexpr Bytes kAlignment = 32;
  const int size = std::max(size_of(grid.forward_type), size_of(grid.backward_type));
  const std::int64_t offset = routes.wire_bytes / size;
  routes.wire_bytes += (elements * size + kAlignment - 1) / kAlignment * kAlignment;
  return offset;
}

/// Row blocks of one column block whose sums one of their ranks adds up for a source.
struct Group {
  std::vector<int> blocks;
  int host = 0;
  /// A source on the same host takes the first group's sums one by one.
  bool first_on_host = true;
};

std::vector<Group> groups_of(const RankPlan& plan, const TableGrid& grid, int part) {
  const Topology& topology = plan.spec.topology;
  const int most = grid.layout->reduces_in_host(grid.split) ? topology.domain_size() : 1;
  std::vector<Group> groups;
  std::map<int, std::size_t> open;
  for (int block = 0; block < grid.blocks(); ++block) {
    const int host = topology.domain_of(grid.rank_of(block, part));
    const auto found = open.find(host);
    if (found == open.end() || std::ssize(groups[found->second].blocks) == most) {
      groups.push_back({{}, host, found == open.end()});
      open[host] = groups.size() - 1;
    }
    groups[open[host]].blocks.push_back(block);
  }
  return groups;
}

/// Both ends of a matrix add its columns in the same order, because all ranks walk the tables,
/// column blocks, features, groups and sources in the same order.
class RouteBuilder {
 public:
  RouteBuilder(const RankPlan& plan, ExchangePlan& routes) : plan_(plan), routes_(routes) {}

  PooledTargets run() {
    for (const TableGrid& grid : plan_.tables) {
      for (int part = 0; grid.sends_outputs() && part < grid.parts(); ++part) {
        const std::vector<Group> groups = groups_of(plan_, grid, part);
        for (int f = grid.first_feature; f < grid.end_feature; ++f) {
          if (!routes_.features[f].sequence) route({&grid, part, f}, groups);
        }
      }
    }
    place_matrices();
    for (const Merge& merge : merges_) add_merge(merge);
    routes_.caller_merges = static_cast<int>(merges_.size());
    for (const Merge& merge : relays_) add_merge(merge);
    PooledTargets targets;
    for (const auto& [key, columns] : targets_) targets[key] = place_of(columns);
    return targets;
  }

 private:
  /// One feature's sums over one column block.
  struct Sums {
    const TableGrid* grid;
    int part, feature;
  };
  struct Matrix {
    const TableGrid* grid = nullptr;
    ops::Place place{};
  };
  struct Columns {
    const Matrix* matrix = nullptr;
    std::int64_t first = 0;
  };
  struct Merge {
    Sums sums;
    std::vector<Columns> inputs;
    /// Without a matrix, the caller's output.
    Columns target;
  };

  void route(Sums sums, const std::vector<Group>& groups) {
    Merge own{sums};
    for (const Group& group : groups) {
      const bool member = std::ranges::any_of(group.blocks, [&](int block) {
        return sums.grid->rank_of(block, sums.part) == plan_.rank;
      });
      if (!member) route(sums, group, plan_.rank, own);
      for (int source = 0; member && source < plan_.world_size; ++source) {
        route(sums, group, source, own);
      }
    }
    merges_.push_back(std::move(own));
  }

  void route(Sums sums, const Group& group, int source, Merge& own) {
    const TableGrid& grid = *sums.grid;
    const bool near = group.first_on_host && group.host == plan_.spec.topology.domain_of(source);
    const bool relayed = group.blocks.size() > 1 && !near;
    const int receiver =
        relayed ? grid.rank_of(group.blocks[source % group.blocks.size()], sums.part) : source;
    Merge relay{sums};
    for (const int block : group.blocks) {
      const int owner = grid.rank_of(block, sums.part);
      const Columns columns =
          add_columns(sums, relayed ? Hop::kOwnersHost : Hop::kAllRanks, owner, receiver);
      if (owner == plan_.rank) {
        targets_[{grid.send_split_of(block, sums.part), source, sums.feature}] = columns;
      }
      if (receiver == plan_.rank) (relayed ? relay : own).inputs.push_back(columns);
    }
    if (!relayed) return;
    relay.target = add_columns(sums, Hop::kAllRanks, receiver, source);
    if (source == plan_.rank) own.inputs.push_back(relay.target);
    if (receiver == plan_.rank) relays_.push_back(std::move(relay));
  }

  Columns add_columns(Sums sums, Hop hop, int from, int to) {
    if (from != plan_.rank && to != plan_.rank) return {};
    const std::int64_t samples = routes_.features[sums.feature].samples;
    Matrix& matrix = matrices_[{hop, from, to, samples, sums.grid->forward_type}];
    matrix.grid = sums.grid;
    const Columns columns{&matrix, matrix.place.stride};
    matrix.place.stride += sums.grid->columns_of(sums.part);
    return columns;
  }

  void place_matrices() {
    for (auto& [key, matrix] : matrices_) {
      const auto [hop, from, to, samples, type] = key;
      matrix.place.offset = append_to_wire(routes_, *matrix.grid, samples * matrix.place.stride);
      if (from == to) continue;
      const bool outgoing = from == plan_.rank;
      routes_.matrices.push_back({hop, outgoing ? to : from, outgoing, matrix.place, samples, type,
                                  matrix.grid->backward_type});
    }
  }

  static ops::Place place_of(Columns columns) {
    return {columns.matrix->place.offset + columns.first, columns.matrix->place.stride};
  }

  void add_merge(const Merge& merge) {
    const TableGrid& grid = *merge.sums.grid;
    const ops::FeatureView& feature = routes_.features[merge.sums.feature];
    const bool to_caller = merge.target.matrix == nullptr;
    const ops::Place target =
        to_caller ? ops::Place{grid.column_starts[merge.sums.part], 0} : place_of(merge.target);
    routes_.merges.push_back({target, static_cast<int>(routes_.merge_inputs.size()),
                              static_cast<int>(merge.inputs.size()),
                              grid.columns_of(merge.sums.part), merge.sums.feature, feature.samples,
                              grid.output_type, grid.forward_type, grid.backward_type, to_caller});
    for (const Columns input : merge.inputs) routes_.merge_inputs.push_back(place_of(input));
  }

  const RankPlan& plan_;
  ExchangePlan& routes_;
  /// By hop, sender, receiver, samples and type.
  std::map<std::tuple<Hop, int, int, std::int64_t, DataType>, Matrix> matrices_;
  std::map<std::tuple<int, int, int>, Columns> targets_;
  std::vector<Merge> merges_, relays_;
};

}  // namespace

PooledTargets route_pooled_sums(const RankPlan& plan, ExchangePlan& routes) {
  return RouteBuilder(plan, routes).run();
}

}  // namespace rowstow::runtime
