#include "rowstow/cost_model/miss_curve.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <numbers>

#include "rowstow/spec/buckets.hpp"

namespace rowstow {
namespace {

using Eigen::ArrayXd;

/// Rows in groups of nearly equal popularity.
struct Popularity {
  ArrayXd rows;
  /// A row of the group is absent from a batch with probability exp(-rate).
  ArrayXd rate;

  ArrayXd share_seen() const {
    return rate.unaryExpr([](double value) { return -std::expm1(-value); });
  }
  double distinct_rows() const { return (rows * share_seen()).sum(); }
};

Popularity zipf_popularity(std::int64_t table_rows, double lookups, double exponent) {
  constexpr double kGroupRatio = 1.15;
  std::vector<double> edges{1};
  const auto end = static_cast<double>(table_rows + 1);
  while (edges.back() < end) edges.push_back(std::min(end, std::ceil(edges.back() * kGroupRatio)));

  const Eigen::Index groups = std::ssize(edges) - 1;
  const Eigen::Map<const ArrayXd> first(edges.data(), groups);
  const Eigen::Map<const ArrayXd> past(edges.data() + 1, groups);
  const ArrayXd rows = past - first;
  const ArrayXd weight = (first * (past - 1)).pow(-exponent / 2);
  const ArrayXd probability = (weight / (weight * rows).sum()).min(1 - 1e-12);
  return {rows, probability.unaryExpr([&](double p) { return -lookups * std::log1p(-p); })};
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

/// Drops the points that a straight line passes closely enough.
std::vector<MissPoint> simplified(const std::vector<MissPoint>& points) {
  const auto line_fits = [&](std::size_t from, std::size_t to) {
    const double slope = (points[to].miss_share - points[from].miss_share) /
                         (points[to].load_factor - points[from].load_factor);
    for (std::size_t i = from + 1; i < to; ++i) {
      const double line =
          points[from].miss_share + slope * (points[i].load_factor - points[from].load_factor);
      if (std::abs(line - points[i].miss_share) > 5e-4 + 0.005 * points[i].miss_share) return false;
    }
    return true;
  };
  std::vector<MissPoint> kept{points.front()};
  for (std::size_t from = 0, to = 1; to < points.size(); ++to) {
    if (to + 1 < points.size() && line_fits(from, to + 1)) continue;
    kept.push_back(points[to]);
    from = to;
  }
  return kept;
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

MissCurve zipf_curve_of(const Table& table, double lookups, double exponent) {
  const Popularity ids = zipf_popularity(table.num_embeddings, lookups, exponent);
  return curve_of(table.pruning ? pruned(ids, table, *table.pruning) : ids, physical_rows(table));
}

/// The Zipf exponent under which a batch has this many distinct rows.
double fit_exponent(std::int64_t rows, double lookups, double unique_lookups) {
  double flat = 0;
  double steep = 4;
  for (int i = 0; i < 16; ++i) {
    const double middle = (flat + steep) / 2;
    const bool too_many = zipf_popularity(rows, lookups, middle).distinct_rows() > unique_lookups;
    (too_many ? flat : steep) = middle;
  }
  return (flat + steep) / 2;
}

/// Moves a curve to another size as its nearest Zipf law moves, keeping where it departs from it.
MissCurve rederived(const MissCurve& known, std::int64_t known_rows, double known_lookups,
                    const Table& table, double lookups) {
  const std::int64_t rows = physical_rows(table);
  const double kept = static_cast<double>(rows) / static_cast<double>(table.num_embeddings);
  const double exponent = fit_exponent(known_rows, known_lookups, known.unique_lookups());
  const MissCurve before = zipf_miss_curve(known_rows, known_lookups, exponent);
  const MissCurve after = zipf_curve_of(table, lookups, exponent);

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
  return curve_of(zipf_popularity(rows, lookups, exponent), rows);
}

MissCurve miss_curve(const Spec& spec, const Table& table) {
  const double lookups = ids_per_rank(spec, table) * spec.topology.world_size;
  if (lookups == 0) return {physical_rows(table), 0, {{0, 1}, {1, 0}}};
  if (!table.access || table.access->zipf) {
    return zipf_curve_of(table, lookups, table.access ? *table.access->zipf : 0);
  }
  const Access& access = *table.access;
  const std::int64_t known_rows = access.num_embeddings.value_or(table.num_embeddings);
  double known_lookups = lookups;
  if (access.global_batch_size) {
    known_lookups *=
        static_cast<double>(*access.global_batch_size) / static_cast<double>(global_batch(spec));
  }
  if (access.pooling_factor) known_lookups *= *access.pooling_factor / total_pooling_factor(table);

  MissCurve known(known_rows, access.unique_lookups, access.miss_curve);
  if (known_rows == table.num_embeddings && known_lookups == lookups && !table.pruning)
    return known;
  return rederived(known, known_rows, known_lookups, table, lookups);
}

}  // namespace rowstow
