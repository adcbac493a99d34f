#include "move_evaluator.hpp"

#include <limits>
#include <utility>

namespace rowstow::internal {
namespace {

/// Asking the cost model takes about as long as touching this many ranks.
constexpr int kModelCallWork = 4;

}  // namespace

MoveEvaluator::MoveEvaluator(const SearchSpace& space, const Assignment& assignment,
                             const Prices& prices, double scale_ms)
    : space_(space),
      cost_(space, RankLoads(space, assignment), prices, scale_ms),
      choices_(assignment),
      tables_(assignment.size()),
      residents_(space.rank_count()) {
  for (int table = 0; table < space.table_count(); ++table) {
    TableState& state = tables_[table];
    state.candidate = &space.candidate(table, choices_[table]);
    space.unit_loads(table, *state.candidate, choices_[table].cache_load_factor, state.loads);
    enlist_table(table);
  }
}

int MoveEvaluator::site_holding(const ShardingOption& option, int rank) const {
  if (option.span == 1 && option.fixed_ranks.empty()) return rank;
  return std::min(rank / option.stride, space_.site_count(option) - 1) * option.stride;
}

void MoveEvaluator::add_unit(const ShardingOption& option, const std::vector<Load>& loads,
                             int first_rank) {
  space_.for_each_shard(option, loads, first_rank,
                        [&](int rank, const Load& load) { cost_.add(rank, load); });
}

void MoveEvaluator::remove_unit(const ShardingOption& option, const std::vector<Load>& loads,
                                int first_rank) {
  space_.for_each_shard(option, loads, first_rank,
                        [&](int rank, const Load& load) { cost_.remove(rank, load); });
}

void MoveEvaluator::shift(Unit unit, int first_rank) {
  const TableState& state = tables_[unit.table];
  int& rank = choices_[unit.table].ranks[unit.index];
  moves_.push_back({unit, rank});
  remove_unit(state.candidate->option, state.loads, rank);
  rank = first_rank;
  add_unit(state.candidate->option, state.loads, rank);
}

bool MoveEvaluator::stage_move(Unit unit, int rank) {
  const ShardingOption& option = candidate(unit.table).option;
  const int from = rank_of(unit);
  const int to = site_holding(option, rank);
  if (to == from || !space_.allows(unit.table, option, to)) return false;

  if (const std::vector<int>& group = space_.colocated(unit.table); !group.empty()) {
    for (int table : group) {
      for (int i = 0; i < candidate(table).option.units(); ++i) shift({table, i}, to);
    }
    return true;
  }
  const int domain = space_.spec().topology.domain_size();
  if (!option.one_domain() || from / domain == to / domain) {
    shift(unit, to);
    return true;
  }
  for (int i = 0; i < option.units(); ++i) {
    const int beside =
        i == unit.index ? to : to / domain * domain + rank_of({unit.table, i}) % domain;
    if (!space_.allows(unit.table, option, beside)) return false;
    shift({unit.table, i}, beside);
  }
  return true;
}

const Candidate& MoveEvaluator::begin_choice(int table, int candidate, double cache_load_factor) {
  const TableState& state = tables_[table];
  const Candidate& next = space_.candidates(table)[candidate];
  staged_table_ = table;
  staged_choice_.candidate = candidate;
  staged_choice_.cache_load_factor = cache_load_factor;
  staged_choice_.ranks.clear();
  space_.unit_loads(table, next, cache_load_factor, staged_loads_);
  cost_.count_work(kModelCallWork * std::ssize(staged_loads_));
  for (int rank : choices_[table].ranks) remove_unit(state.candidate->option, state.loads, rank);
  cost_.replace_everywhere(state.candidate->every_rank, next.every_rank);
  return next;
}

void MoveEvaluator::stage_in_place(int table, int candidate, double cache_load_factor) {
  const ShardingOption& option = begin_choice(table, candidate, cache_load_factor).option;
  staged_choice_.ranks = choices_[table].ranks;
  for (int rank : staged_choice_.ranks) add_unit(option, staged_loads_, rank);
}

bool MoveEvaluator::stage_choice(int table, int candidate, double cache_load_factor,
                                 std::span<const int> offered) {
  const ShardingOption& option = begin_choice(table, candidate, cache_load_factor).option;
  // Each unit weighs its own share of the offer, so that the work is linear in the units.
  const std::size_t units = option.units();
  const std::size_t share = std::max<std::size_t>(offered.size() / units, 1);
  const bool whole_offer = std::ssize(offered) >= space_.rank_count();
  for (std::size_t unit = 0; unit < units; ++unit) {
    const int site =
        best_site(table, option,
                  whole_offer ? offered : offered.subspan(unit * share % offered.size(), share));
    if (site < 0) return false;
    add_unit(option, staged_loads_, site);
    staged_choice_.ranks.push_back(site);
  }
  return true;
}

int MoveEvaluator::best_site(int table, const ShardingOption& option,
                             std::span<const int> offered) {
  const std::vector<int>& present = choices_[table].ranks;
  if (!space_.colocated(table).empty()) return present.front();
  if (space_.site_count(option) == 1) return space_.allows(table, option, 0) ? 0 : -1;

  const int domain = space_.spec().topology.domain_size();
  const std::vector<int>& placed = staged_choice_.ranks;
  int best = -1;
  int previous = -1;
  double least = std::numeric_limits<double>::infinity();
  const auto weigh = [&](int rank) {
    if (option.one_domain() && !placed.empty())
      rank = placed.front() / domain * domain + rank % domain;
    const int site = site_holding(option, rank);
    if (site == std::exchange(previous, site) || !space_.allows(table, option, site)) return;
    double energy = 0;
    space_.for_each_shard(option, staged_loads_, site,
                          [&](int at, const Load& load) { energy += cost_.marginal(at, load); });
    cost_.count_work(option.span);
    if (energy >= least) return;
    least = energy;
    best = site;
  };
  for (std::size_t i = placed.size() % present.size(); i < present.size(); i += option.units()) {
    weigh(present[i]);
  }
  for (int rank : offered) weigh(rank);
  return best;
}

int MoveEvaluator::staged_shard_change() const {
  if (staged_table_ < 0) return 0;
  return space_.candidate(staged_table_, staged_choice_).option.shard_count() -
         candidate(staged_table_).option.shard_count();
}

bool MoveEvaluator::commit() {
  if (!cost_.commit()) {
    rollback();
    return false;
  }
  for (const Move& move : moves_) {
    // A unit that moved twice is listed under its first rank, which its first move names.
    const std::vector<Unit>& listed = residents_[move.from];
    const int slot = tables_[move.unit.table].slots[move.unit.index];
    if (slot >= std::ssize(listed) || listed[slot].table != move.unit.table ||
        listed[slot].index != move.unit.index) {
      continue;
    }
    unlist(move.unit, move.from);
    enlist(move.unit);
  }
  moves_.clear();
  if (const int table = std::exchange(staged_table_, -1); table >= 0) {
    unlist_table(table);
    std::swap(choices_[table], staged_choice_);
    std::swap(tables_[table].loads, staged_loads_);
    tables_[table].candidate = &space_.candidate(table, choices_[table]);
    enlist_table(table);
  }
  return true;
}

void MoveEvaluator::rollback() {
  cost_.rollback();
  for (; !moves_.empty(); moves_.pop_back()) {
    const Move& move = moves_.back();
    choices_[move.unit.table].ranks[move.unit.index] = move.from;
  }
  staged_table_ = -1;
}

void MoveEvaluator::enlist(Unit unit) {
  std::vector<Unit>& listed = residents_[rank_of(unit)];
  tables_[unit.table].slots[unit.index] = static_cast<int>(listed.size());
  listed.push_back(unit);
}

void MoveEvaluator::unlist(Unit unit, int rank) {
  std::vector<Unit>& listed = residents_[rank];
  const int slot = tables_[unit.table].slots[unit.index];
  listed[slot] = listed.back();
  tables_[listed[slot].table].slots[listed[slot].index] = slot;
  listed.pop_back();
}

void MoveEvaluator::enlist_table(int table) {
  TableState& state = tables_[table];
  const ShardingOption& option = state.candidate->option;
  state.slots.resize(space_.site_count(option) > 1 ? option.units() : 0);
  for (int i = 0; i < std::ssize(state.slots); ++i) enlist({table, i});
  if (state.candidate->footprints.size() == 1) return;
  state.resizable_slot = static_cast<int>(resizable_.size());
  resizable_.push_back(table);
}

void MoveEvaluator::unlist_table(int table) {
  TableState& state = tables_[table];
  for (int i = 0; i < std::ssize(state.slots); ++i) unlist({table, i}, rank_of({table, i}));
  if (state.resizable_slot < 0) return;
  const int slot = state.resizable_slot;
  resizable_[slot] = resizable_.back();
  tables_[resizable_[slot]].resizable_slot = slot;
  resizable_.pop_back();
  state.resizable_slot = -1;
}

}  // namespace rowstow::internal
