#include "rowstow/cost_model/miss_curve.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <numbers>

#include "models.hpp"
#include "rowstow/spec/buckets.hpp"
#include "rowstow/spec/capacity.hpp"
#include "rowstow/spec/internal/simplify_curve.hpp"
#include "rowstow/spec/zipf.hpp"

namespace rowstow {
namespace {

using Eigen::ArrayXd;

/// PopularityGroups as columns.
struct Popularity {
  ArrayXd rows;
  ArrayXd rate;

  ArrayXd share_seen() const {
    return rate.unaryExpr([](double value) { return -std::expm1(-value); });
  }
};

Popularity popularity_of(const Zipf& law, double lookups) {
  const std::vector<PopularityGroup> groups = law.groups(lookups);
  Popularity popularity{ArrayXd(groups.size()), ArrayXd(groups.size())};
  std::ranges::transform(groups, popularity.rows.data(), &PopularityGroup::rows);
  std::ranges::transform(groups, popularity.rate.data(), &PopularityGroup::rate);
  return popularity;
}

/// The most frequent ids keep a row each, and the rest spread evenly over the shared rows.
Popularity pruned(Popularity ids, const Table& table, const Pruning& pruning) {
  if (pruning.physical_rows == table.num_embeddings) return ids;
  const auto shared = static_cast<double>(Buckets(table.num_embeddings, pruning).count());
  double left = static_cast<double>(pruning.physical_rows) - shared;
  double shared_rate = 0;
  const Eigen::Index groups = ids.rows.size();
  for (Eigen::Index group = 0; group < groups; ++group) {
    const double kept = std::min(left, ids.rows[group]);
    shared_rate += (ids.rows[group] - kept) * ids.rate[group];
    ids.rows[group] = kept;
    left -= kept;
  }
  ids.rows.conservativeResize(groups + 1);
  ids.rate.conservativeResize(groups + 1);
  ids.rows[groups] = shared;
  ids.rate[groups] = shared_rate / shared;
  return ids;
}

std::vector<MissPoint> simplified(const std::vector<MissPoint>& points) {
  return internal::simplify_curve(points, /*absolute=*/5e-4, /*relative=*/0.005);
}

MissCurve curve_of(const Popularity& popularity, std::int64_t rows) {
  const ArrayXd in_batch = popularity.rows * popularity.share_seen();
  const double unique = in_batch.sum();

  // A cache holds the rows seen in the last n batches. Doubling n takes a share seen of s to
  // s(2 - s), so two interleaved series step n by the square root of 2 without exponentials.
  std::array<ArrayXd, 2> seen{
      popularity.share_seen(),
      Popularity{popularity.rows, popularity.rate * std::numbers::sqrt2}.share_seen()};
  std::vector<MissPoint> points{{0, 1}};
  for (std::size_t step = 0; step < 160; ++step) {
    ArrayXd& cached = seen[step % 2];
    const MissPoint point{(popularity.rows * cached).sum() / static_cast<double>(rows),
                          (in_batch * (1 - cached)).sum() / unique};
    if (point.load_factor > 0.999) break;
    if (point.load_factor > points.back().load_factor) {
      points.push_back({point.load_factor, std::min(point.miss_share, points.back().miss_share)});
    }
    cached *= 2 - cached;
  }
  points.push_back({1, 0});
  return {rows, unique, simplified(points)};
}

MissCurve zipf_curve_of(const Table& table, double lookups, const Zipf& law) {
  const Popularity ids = popularity_of(law, lookups);
  return curve_of(table.pruning ? pruned(ids, table, *table.pruning) : ids, physical_rows(table));
}

/// Moves a curve to another size as its nearest Zipf law moves, keeping where it departs from it.
MissCurve rederived(const MissCurve& known, std::int64_t known_rows, double known_lookups,
                    double known_exponent, const Table& table, double lookups, const Zipf& law) {
  const std::int64_t rows = physical_rows(table);
  const double kept = static_cast<double>(rows) / static_cast<double>(table.num_embeddings);
  const MissCurve before = zipf_miss_curve(known_rows, known_lookups, known_exponent);
  const MissCurve after = zipf_curve_of(table, lookups, law);

  std::vector<double> sizes;
  for (const MissCurve* curve : {&known, &after}) {
    for (const MissPoint& point : curve->points()) sizes.push_back(point.load_factor);
  }
  std::ranges::sort(sizes);
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());

  // A curve says little about caches that are smaller than its first batch or its first point.
  double trusted = known.unique_lookups() / static_cast<double>(known_rows);
  if (known.points().size() > 2) trusted = std::max(trusted, known.points()[1].load_factor);
  std::vector<MissPoint> points;
  double ceiling = 1;
  for (double size : sizes) {
    const double at = std::max(size * kept, trusted);
    const double modelled = before.miss_share(at);
    const double share = modelled > 0
                             ? after.miss_share(size) * known.miss_share(at) / modelled
                             : std::max(after.miss_share(size), known.miss_share(size * kept));
    ceiling = std::min(ceiling, share);
    points.push_back({size, ceiling});
  }
  const double unique = known.unique_lookups() * after.unique_lookups() / before.unique_lookups();
  return {rows, std::min(unique, static_cast<double>(rows)), simplified(points)};
}

/// The same caches as shares of a hashed table's rows. None holds more keys than have rows.
MissCurve over_capacity(const MissCurve& of_keys, const Table& table) {
  const auto rows = static_cast<double>(table.num_embeddings);
  const double load = static_cast<double>(id_count(table)) / rows;
  const double lost = lost_key_share(table);
  const double kept = lost > kNegligibleKeyLoss ? 1 - lost : 1;
  const double full = std::min(kept * load, 1.0);
  std::vector<MissPoint> points;
  for (const auto& [size, share] : of_keys.points()) {
    if (size * load < full) points.push_back({size * load, share});
  }
  points.push_back({full, of_keys.miss_share(kept)});
  if (full < 1) points.push_back({1, points.back().miss_share});
  return {table.num_embeddings, std::min(of_keys.unique_lookups(), rows), std::move(points)};
}

}  // namespace

MissCurve::MissCurve(std::int64_t rows, double unique_lookups, std::vector<MissPoint> points)
    : rows_(static_cast<double>(rows)),
      unique_lookups_(unique_lookups),
      points_(std::move(points)) {
  if (points_.empty()) points_.push_back({0, 1});
}

double MissCurve::miss_share(double load_factor) const {
  const auto above = std::ranges::upper_bound(points_, load_factor, {}, &MissPoint::load_factor);
  if (above == points_.begin()) return above->miss_share;
  const MissPoint& below = above[-1];
  if (above == points_.end()) return below.miss_share;
  return below.miss_share + (above->miss_share - below.miss_share) /
                                (above->load_factor - below.load_factor) *
                                (load_factor - below.load_factor);
}

double MissCurve::distinct_rows(int batches) const {
  // What a batch adds to those before it is what a cache of just those would miss.
  double distinct = unique_lookups_;
  for (int i = 1; i < batches; ++i) distinct += misses(distinct / rows_);
  return std::min(distinct, rows_);
}

MissCurve zipf_miss_curve(std::int64_t rows, double lookups, double exponent) {
  return curve_of(popularity_of({static_cast<double>(rows), exponent}, lookups), rows);
}

MissCurve miss_curve(const Spec& spec, const Table& table) {
  if (table.hashing) return over_capacity(miss_curve(spec, with_a_row_for_each_key(table)), table);
  const double lookups = ids_per_rank(spec, table) * spec.topology.world_size;
  if (lookups == 0) return {physical_rows(table), 0, {{0, 1}, {1, 0}}};
  if (!table.access || table.access->zipf) {
    return zipf_curve_of(table, lookups, zipf_of(spec, table));
  }
  const Access& access = *table.access;
  const std::int64_t known_rows = access.num_embeddings.value_or(table.num_embeddings);
  if (known_rows == table.num_embeddings && profiled_lookups(spec, table) == lookups &&
      !table.pruning) {
    return {known_rows, access.unique_lookups, access.miss_curve};
  }
  const Zipf law = zipf_of(spec, table);
  return internal::measured_curve_at(spec, table, law, lookups, law);
}

MissCurve internal::measured_curve_at(const Spec& spec, const Table& table, const Zipf& law,
                                      double lookups, const Zipf& other_law) {
  const Access& access = table.access.value();
  const std::int64_t rows = access.num_embeddings.value_or(table.num_embeddings);
  return rederived({rows, access.unique_lookups, access.miss_curve}, rows,
                   profiled_lookups(spec, table), law.exponent(), table, lookups, other_law);
}

}  // namespace rowstow
