#include "rowstow/spec/zipf.hpp"

#include <algorithm>
#include <cmath>

namespace rowstow {
namespace {

/// Sum of k^-exponent for k in [1, rows], by the midpoint rule after the first term.
double harmonic(double rows, double exponent) {
  const double power = 1 - exponent;
  const double span = std::log((rows + 0.5) / 1.5);
  if (std::abs(power) < 1e-9) return 1 + span;
  return 1 + std::pow(1.5, power) * std::expm1(power * span) / power;
}

/// The steepest law that is still `too_flat`, by bisection.
template <class Predicate>
Zipf fitted(double rows, Predicate too_flat) {
  double flat = 0;
  double steep = 4;
  for (int turn = 0; turn < 16; ++turn) {
    const double middle = (flat + steep) / 2;
    (too_flat(Zipf(rows, middle)) ? flat : steep) = middle;
  }
  return {rows, flat};
}

}  // namespace

Zipf::Zipf(double rows, double exponent)
    : rows_(rows), exponent_(exponent), total_weight_(harmonic(rows, exponent)) {}

Zipf Zipf::fit_distinct(double rows, double draws, double distinct) {
  return fitted(rows, [&](const Zipf& law) { return law.distinct_rows(draws) > distinct; });
}

Zipf Zipf::fit_top_share(double rows, double top, double share) {
  return fitted(rows, [&](const Zipf& law) { return law.top_share(top) < share; });
}

double Zipf::top_share(double top) const { return harmonic(top, exponent_) / total_weight_; }

double Zipf::distinct_rows(double draws) const {
  double distinct = 0;
  for (const auto& [rows, rate] : groups(draws)) distinct -= rows * std::expm1(-rate);
  return distinct;
}

std::vector<PopularityGroup> Zipf::groups(double draws) const {
  constexpr double kGroupRatio = 1.15;
  std::vector<PopularityGroup> groups;
  double total = 0;
  for (double first = 1; first <= rows_; first += groups.back().rows) {
    const double past = std::min(rows_ + 1, std::ceil(first * kGroupRatio));
    groups.push_back({past - first, std::pow(first * (past - 1), -exponent_ / 2)});
    total += groups.back().rows * groups.back().rate;
  }
  for (PopularityGroup& group : groups) {
    group.rate = -draws * std::log1p(-std::min(group.rate / total, 1 - 1e-12));
  }
  return groups;
}

Zipf zipf_of(const Spec& spec, const Table& table) {
  const auto ids = static_cast<double>(id_count(table));
  if (!table.access || table.access->zipf) return {ids, table.access ? *table.access->zipf : 0};
  const Access& access = *table.access;
  const auto rows = static_cast<double>(access.num_embeddings.value_or(id_count(table)));
  return {
      ids,
      Zipf::fit_distinct(rows, profiled_lookups(spec, table), access.unique_lookups).exponent()};
}

double distinct_ids(const Table& table, const Zipf& law, double lookups) {
  if (lookups <= 0) return 0;
  const double by_law = law.distinct_rows(lookups);
  const double most = std::min(lookups, static_cast<double>(id_count(table)));
  if (!table.access || table.access->distinct_ids.empty()) return std::min(by_law, most);
  // The measurement is read at as many samples, and then moved as the law moves.
  const Access& access = *table.access;
  const double now = total_pooling_factor(table);
  double at = now > 0 ? lookups * access.pooling_factor.value_or(now) / now : lookups;
  const std::vector<DistinctPoint>& points = access.distinct_ids;
  at = std::clamp(at, points.front().lookups, points.back().lookups);
  const auto above = std::ranges::lower_bound(points, at, {}, &DistinctPoint::lookups);
  double measured = above->distinct;
  if (above != points.begin()) {
    const DistinctPoint below = above[-1];
    const double share = std::log(at / below.lookups) / std::log(above->lookups / below.lookups);
    measured = below.distinct * std::pow(above->distinct / below.distinct, share);
  }
  const Zipf then(static_cast<double>(access.num_embeddings.value_or(id_count(table))),
                  law.exponent());
  return std::min(measured * (by_law / then.distinct_rows(at)), most);
}

double profiled_lookups(const Spec& spec, const Table& table) {
  const Access& access = table.access.value();
  const auto samples = static_cast<double>(access.global_batch_size.value_or(global_batch(spec)));
  const double now = total_pooling_factor(table);
  const double then = access.pooling_factor.value_or(now);
  if (now == 0) return then * samples;
  return ids_per_rank(spec, table) * spec.topology.world_size *
         (samples / static_cast<double>(global_batch(spec))) * (then / now);
}

}  // namespace rowstow
