#include "rowstow/spec/plan.hpp"

namespace rowstow {

std::vector<RankShard> shards_on_rank(const Plan& plan, int rank) {
  std::vector<RankShard> found;
  for (const TablePlan& table : plan.tables) {
    for (const Shard& shard : table.shards) {
      if (shard.rank == rank) found.push_back({&table, &shard});
    }
  }
  return found;
}

const TablePlan* find_table(const Plan& plan, const std::string& name, const std::string& module) {
  for (const TablePlan& table : plan.tables) {
    if (table.name == name && table.module == module) return &table;
  }
  return nullptr;
}

}  // namespace rowstow
