#include "mixing.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>
#include <tuple>

#include "simplex.hpp"

namespace rowstow::internal {
namespace {

/// In steps: more than any bound, and the most that all of one memory may be worth.
constexpr double kCeiling = 1e6;
constexpr double kMaxMemoryPrice = 1e3;
constexpr int kMaxCuts = 250;

}  // namespace

Mixer::Mixer(const Envelope& envelope, double cover_ms, double scale_ms)
    : envelope_(envelope),
      lines_(envelope.lines),
      cover_ms_(cover_ms),
      scale_ms_(scale_ms),
      chosen_(envelope.tables.size()) {
  for (int line = 0; line < lines_.count(); ++line) {
    units_.push_back(lines_.side_of(line) >= 0 ? scale_ms
                                               : std::max(std::abs(lines_.offsets()[line]), 1e6));
  }
}

int Mixer::cheapest_line(const Share& share, const std::vector<double>& prices,
                         double& amount) const {
  int cheapest = -1;
  for (int group = 0; group < lines_.group_count(); ++group) {
    const int line = share.kind <= kSides ? lines_.time(group, share.kind) : lines_.ddr(group);
    const double own = share.by_group[group];
    if (!std::isfinite(own) || (cheapest >= 0 && own * prices[line] >= amount * prices[cheapest]))
      continue;
    cheapest = line;
    amount = own;
  }
  return cheapest;
}

double Mixer::price_of(int table, int corner, const std::vector<double>& prices) const {
  const TableEnvelope& own = envelope_.tables[table];
  double price =
      std::inner_product(prices.begin(), prices.end(), &own.amounts[corner * prices.size()], 0.0);
  if (lines_.group_count() == 1) return price;
  for (const Share& share : own.corners[corner].shares) {
    double amount = 0;
    const int line = cheapest_line(share, prices, amount);
    price += amount * prices[line];
  }
  return price;
}

Selection Mixer::select(const std::vector<std::vector<int>>& corners, const Sides& excess_ms,
                        const std::vector<double>& prices) {
  Selection selection{.amounts = lines_.offsets()};
  for (int side = 0; side < kSides; ++side)
    selection.amounts[lines_.floor(side)] += excess_ms[side];
  for (int table = 0; table < std::ssize(corners); ++table) {
    int cheapest = 0;
    double least = HUGE_VAL;
    for (int corner : corners[table]) {
      const double price = price_of(table, corner, prices);
      if (price >= least) continue;
      least = price;
      cheapest = corner;
    }
    const TableEnvelope& own = envelope_.tables[table];
    selection.corners.push_back(cheapest);
    for (std::size_t line = 0; line < prices.size(); ++line) {
      selection.amounts[line] += own.amounts[cheapest * prices.size() + line];
    }
    for (const Share& share : own.corners[cheapest].shares) {
      double amount = 0;
      const int line = cheapest_line(share, prices, amount);
      selection.amounts[line] += amount;
    }
    work_ += (4 + std::ssize(corners[table])) * lines_.count() * (lines_.group_count() > 1 ? 4 : 1);
  }
  return selection;
}

double Mixer::value_of(const Selection& selection, const std::vector<double>& prices) const {
  double value = 0;
  for (int line = 0; line < lines_.count(); ++line) {
    value += prices[line] * (selection.amounts[line] - (lines_.side_of(line) == 2 ? cover_ms_ : 0));
  }
  return value;
}

void Mixer::normalise(std::vector<double>& prices) const {
  Sides weights{};
  for (int line = 0; line < lines_.count(); ++line) {
    if (const int side = lines_.side_of(line); side >= 0) weights[side] += prices[line];
  }
  const double excess = std::max(1.0, std::max(weights[0], weights[1]) + weights[2]);
  for (double& price : prices) price /= excess;
}

Mix Mixer::solve(const std::vector<std::vector<int>>& corners, const Sides& excess_ms,
                 std::vector<double> prices) {
  if (std::ranges::any_of(corners, &std::vector<int>::empty)) return {HUGE_VAL};
  // The variables: each line's price; the weight of the exposed sides; and how far the bound is
  // below the ceiling.
  const int count = lines_.count();
  const int exposed = count;
  const int below = count + 1;
  std::vector<double> costs(count + 2, 1e-9);
  costs[below] = 1;
  Simplex program(costs);
  for (int side = -1; side < kSides; ++side) {
    std::vector<double> factors(count + 2);
    for (int line = 0; line < count; ++line) factors[line] = lines_.side_of(line) == side ? 1 : 0;
    factors[exposed] = side == 2 ? 1 : side < 0 ? 0 : -1;
    program.add_limit(factors, side == 2 ? 1 : side < 0 ? kMaxMemoryPrice : 0);
  }
  if (prices.empty()) {
    prices.resize(count);
    for (int line = 0; line < lines_.floor(0); ++line)
      prices[line] = line % 4 < 2 ? 1.0 / lines_.group_count() : 0;
  }

  // Most passes read only the corners that have ever been the cheapest. Their cuts are true, but
  // only a pass over all corners proves a bound.
  std::vector<std::vector<int>> likely(corners.size());
  for (std::size_t table = 0; table < corners.size(); ++table) {
    std::ranges::copy_if(chosen_[table], std::back_inserter(likely[table]), [&](int corner) {
      return std::ranges::binary_search(corners[table], corner);
    });
  }
  Mix mix{-HUGE_VAL};
  std::vector<int> limits;
  bool over_all = true;
  double likely_ms = -HUGE_VAL;
  while (mix.selections.size() < kMaxCuts) {
    normalise(prices);
    const Selection& selection =
        mix.selections.emplace_back(select(over_all ? corners : likely, excess_ms, prices));
    const double value = value_of(selection, prices);
    if (over_all && value > mix.bound_ms)
      std::tie(mix.bound_ms, mix.prices) = std::pair(value, prices);
    likely_ms = over_all ? mix.bound_ms : std::max(likely_ms, value);
    for (std::size_t table = 0; over_all && table < corners.size(); ++table) {
      for (std::vector<int>* list : {&likely[table], &chosen_[table]}) {
        if (std::ranges::count(*list, selection.corners[table]) == 0)
          list->push_back(selection.corners[table]);
      }
    }
    std::vector<double> factors(count + 2);
    for (int line = 0; line < count; ++line) {
      factors[line] =
          ((lines_.side_of(line) == 2 ? cover_ms_ : 0) - selection.amounts[line]) / units_[line];
    }
    factors[below] = -1;
    limits.push_back(program.add_limit(factors, -kCeiling));
    work_ += 8 * std::ssize(limits) * count;
    if (!program.solve()) break;
    const std::vector<double> solution = program.solution();
    const double promised = (kCeiling - solution[below]) * scale_ms_;
    const double tolerance = 2e-6 * std::max(std::abs(promised), scale_ms_);
    if (promised - mix.bound_ms <= tolerance) break;
    for (int line = 0; line < count; ++line)
      prices[line] = solution[line] * scale_ms_ / units_[line];
    over_all = promised - likely_ms <= std::max(tolerance, 0.05 * (promised - mix.bound_ms)) ||
               limits.size() + 1 == kMaxCuts;
  }
  for (std::size_t i = 0; i < limits.size(); ++i)
    mix.selections[i].weight = program.price_of(limits[i]);
  std::ranges::stable_sort(mix.selections, std::greater{}, &Selection::weight);
  while (mix.selections.size() > 1 && mix.selections.back().weight < 1e-7)
    mix.selections.pop_back();

  // If memory alone has a positive price, no mix fits.
  double worth = 0;
  for (int line = 0; line < count; ++line) {
    prices[line] = lines_.side_of(line) < 0 ? mix.prices[line] : 0;
    worth += prices[line] * units_[line];
  }
  if (worth > 0.5 * kMaxMemoryPrice * scale_ms_ &&
      value_of(select(corners, excess_ms, prices), prices) > 1e-12 * worth) {
    mix.bound_ms = HUGE_VAL;
  }
  return mix;
}

}  // namespace rowstow::internal
