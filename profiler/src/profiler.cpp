#include "rowstow/profiler/profiler.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "ids.hpp"
#include "key_growth.hpp"
#include "reuse_counter.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/internal/simplify_curve.hpp"
#include "tail_fit.hpp"
#include "window_counter.hpp"

namespace rowstow {
namespace {

using profiler::ReuseCounter;
using profiler::SizeGrid;
using Totals = ReuseCounter::Totals;

constexpr std::int64_t kMaxRows = std::int64_t{1} << 40;
/// How far the straight lines between the curve's points may stray from what was measured.
constexpr double kCurveTolerance = 0.0005;
/// A share of lookups that is too small to warn about.
constexpr double kNegligible = 0.01;

double ratio(std::int64_t a, std::int64_t b) {
  return static_cast<double>(a) / static_cast<double>(b);
}

/// Lookups from `start` to `end`. Under sampling this sum, unlike `lookups`, shares its error with
/// the misses that it divides.
std::int64_t lookups_between(const Totals& start, const Totals& end) {
  return std::max<std::int64_t>(1, end.reuses + end.distinct - start.reuses - start.distinct);
}

double new_share_after(const Totals& start, const Totals& end) {
  return ratio(end.distinct - start.distinct, lookups_between(start, end));
}

/// How many sizes of the grid were full for the last quarter of the trace: at least size 0.
std::size_t steady_sizes(const ReuseCounter& counter) {
  const std::int64_t lookups = counter.totals().lookups;
  return std::ranges::count_if(counter.totals_when_full(),
                               [&](const Totals& then) { return 4 * then.lookups <= 3 * lookups; });
}

/// A point for each size of the grid that the trace says something about.
std::vector<MissPoint> measured_curve(const ReuseCounter& counter, std::int64_t rows,
                                      ColdMisses cold_misses) {
  const Totals end = counter.totals();
  const std::int64_t distinct = std::clamp<std::int64_t>(end.distinct, 1, rows);
  const bool steady = cold_misses == ColdMisses::kExclude;
  std::size_t points = SizeGrid::index_of(distinct - 1) + 1;
  if (steady) points = std::min(points, steady_sizes(counter));
  const auto start_of = [&](std::size_t i) {
    return steady ? counter.totals_when_full()[i] : Totals{};
  };

  std::vector<MissPoint> curve;
  const auto append = [&](std::int64_t size, double share) {
    const double ceiling = curve.empty() ? 1 : curve.back().miss_share;
    curve.push_back({ratio(size, rows), std::clamp(share, 0.0, ceiling)});
  };
  const std::vector<double> hits = counter.histogram().hits(points);
  append(0, 1);
  for (std::size_t i = 1; i < points; ++i) {
    // Until a cache is full, every reuse hits; so all missed reuses come after `start`.
    const Totals start = start_of(i);
    const double misses = static_cast<double>(end.reuses + end.distinct - start.distinct) - hits[i];
    append(SizeGrid::size_at(i), misses / static_cast<double>(lookups_between(start, end)));
  }
  // A cache that holds every row seen misses only new ones.
  const bool filled = points > SizeGrid::index_of(distinct - 1);
  if (filled) append(distinct, new_share_after(start_of(points - 1), end));
  return curve;
}

double to_six_digits(double load_factor) {
  const double scale = std::pow(10, 6 - std::ceil(std::log10(std::max(load_factor, 1e-15))));
  return std::round(load_factor * scale) / scale;
}

/// Few of the points, rounded, whose straight lines stay within the tolerance of them all.
std::vector<MissPoint> simplified(const std::vector<MissPoint>& curve) {
  const auto rounded = [](const MissPoint& point) {
    return MissPoint{to_six_digits(point.load_factor), std::round(point.miss_share * 1e5) / 1e5};
  };
  std::vector<MissPoint> result;
  for (const MissPoint& point : internal::simplify_curve(curve, kCurveTolerance)) {
    if (!result.empty() && rounded(point).load_factor <= result.back().load_factor)
      result.pop_back();
    result.push_back(rounded(point));
  }
  return result;
}

void judge_length(const ReuseCounter& counter, std::int64_t rows, ColdMisses cold_misses,
                  AccessProfile& profile) {
  const Totals& last_quarter = counter.totals_when_full()[steady_sizes(counter) - 1];
  const Totals end = counter.totals();
  // A handful of lookups may all be of old rows by chance.
  const bool too_few = end.distinct < rows && lookups_between(last_quarter, end) < 100;
  const double still_new = new_share_after(too_few ? Totals{} : last_quarter, end);
  profile.shows_tail = still_new <= kNegligible || end.distinct >= rows;
  if (!profile.shows_tail) {
    profile.warnings.push_back(fmt::format(
        "the trace is too short to show the curve's tail: after {}, {:.1f}% of lookups are still "
        "of new rows, so the curve is {} beyond load factor {:.3g}",
        profile.batches == 1 ? "1 batch" : fmt::format("{} batches", profile.batches),
        100 * still_new, cold_misses == ColdMisses::kCount ? "flat" : "fitted",
        profile.access.measured_up_to.value_or(1)));
  } else if (cold_misses == ColdMisses::kCount && profile.cold_miss_share > kNegligible) {
    profile.warnings.push_back(fmt::format(
        "cold misses are {:.1f}% of this short trace's lookups; without --cold-misses count, the "
        "curve is that of the steady state",
        100 * profile.cold_miss_share));
  }
}

}  // namespace

struct AccessProfiler::State {
  explicit State(const ProfileOptions& given)
      : options(given), counter(static_cast<std::size_t>(given.tracked_rows)) {
    if (options.tracked_rows < ProfileOptions::kMinTrackedRows ||
        options.tracked_rows > ProfileOptions::kMaxTrackedRows) {
      throw InputError(
          fmt::format("tracked rows = {}: must be from {} to {}", options.tracked_rows,
                      ProfileOptions::kMinTrackedRows, ProfileOptions::kMaxTrackedRows),
          "each takes about 30 bytes");
    }
    if (const double horizon = options.horizon.value_or(1); !(horizon >= 1 && horizon <= 1e9)) {
      throw InputError(fmt::format("horizon = {}: must be from 1 to 1e9", horizon),
                       "it is how many times as long as the trace training is, without repeats");
    }
  }

  ProfileOptions options;
  /// Unless the table is hashed.
  std::int64_t rows = 0;
  std::optional<Hashing> hashing;
  ReuseCounter counter;
  profiler::KeyGrowth growth;
  profiler::WindowCounter windows;
  std::int64_t batches = 0;
  std::int64_t ids = 0;
  std::int64_t ids_in_batch = 0;

  void check(std::span<const std::int64_t> added) const {
    if (hashing) return;
    const auto bad =
        std::ranges::find_if(added, [&](std::int64_t id) { return id < 0 || id >= rows; });
    if (bad == added.end()) return;
    throw InputError(fmt::format("id {}, at index {}, is outside the table's rows, 0 to {}", *bad,
                                 bad - added.begin(), rows - 1),
                     profiler::kRawKeysHint);
  }
  void add(std::span<const std::int64_t> added) {
    counter.add(added);
    windows.add(added);
    ids_in_batch += std::ssize(added);
  }
};

AccessProfiler::AccessProfiler(std::int64_t num_embeddings, const ProfileOptions& options) {
  if (num_embeddings < 1 || num_embeddings > kMaxRows) {
    throw InputError(fmt::format("rows = {}: must be from 1 to {}", num_embeddings, kMaxRows),
                     "give the table's number of rows");
  }
  state_ = std::make_unique<State>(options);
  state_->rows = num_embeddings;
}

AccessProfiler::AccessProfiler(const Hashing& hashing, const ProfileOptions& options)
    : state_(std::make_unique<State>(options)) {
  state_->hashing = hashing;
}

AccessProfiler::AccessProfiler(AccessProfiler&&) noexcept = default;
AccessProfiler& AccessProfiler::operator=(AccessProfiler&&) noexcept = default;
AccessProfiler::~AccessProfiler() = default;

void AccessProfiler::add(std::span<const std::int64_t> ids) {
  state_->check(ids);
  state_->add(ids);
}

void AccessProfiler::end_batch() {
  state_->counter.end_batch();
  state_->windows.end_batch();
  ++state_->batches;
  state_->ids += state_->ids_in_batch;
  state_->ids_in_batch = 0;
  if (!state_->hashing) return;
  state_->growth.add(
      {static_cast<double>(state_->ids),
       static_cast<double>(std::min(state_->counter.totals().distinct, state_->ids))});
}

void AccessProfiler::add_in_batches(std::span<const std::int64_t> ids,
                                    std::int64_t lookups_per_batch) {
  if (lookups_per_batch < 1) {
    throw InputError(fmt::format("lookups per batch = {}: must be at least 1", lookups_per_batch),
                     "it is the global batch size times the table's pooling factor");
  }
  state_->check(ids);
  while (!ids.empty()) {
    const std::int64_t count =
        std::clamp<std::int64_t>(lookups_per_batch - state_->ids_in_batch, 0, std::ssize(ids));
    state_->add(ids.first(count));
    ids = ids.subspan(count);
    if (state_->ids_in_batch >= lookups_per_batch) end_batch();
  }
}

std::int64_t AccessProfiler::ids() const { return state_->ids; }

AccessProfile AccessProfiler::result() const {
  const State& state = *state_;
  if (state.ids == 0) throw InputError("no whole batch holds an id");
  const Totals totals = state.counter.totals();
  const ColdMisses cold_misses = state.options.cold_misses;
  const double unique = ratio(std::min(totals.lookups, state.ids), state.batches);
  std::optional<KeyProfile> keys;
  if (state.hashing) {
    keys = state.growth.profile(state.windows.points({ratio(state.ids, state.batches), unique}),
                                *state.hashing, state.options.horizon);
  }
  const std::int64_t rows = keys ? keys->expected_keys : state.rows;
  AccessProfile profile{.batches = state.batches,
                        .ids = state.ids,
                        .exact = state.counter.exact(),
                        .distinct_rows = std::min(totals.distinct, rows),
                        .cold_miss_share = new_share_after({}, totals),
                        .keys = keys};
  if (keys) profile.access.num_embeddings = rows;
  profile.access.unique_lookups =
      std::min(std::round(unique * 1e4) / 1e4, static_cast<double>(rows));
  std::vector<MissPoint> curve = measured_curve(state.counter, rows, cold_misses);
  const MissPoint last = curve.back();
  if (last.load_factor < 1 && last.miss_share > kCurveTolerance) {
    profile.access.measured_up_to = to_six_digits(last.load_factor);
  }
  if (cold_misses == ColdMisses::kExclude) {
    profiler::append_fitted_tail(curve,
                                 {.table_rows = static_cast<double>(rows),
                                  .batches = static_cast<double>(state.batches),
                                  .ids = static_cast<double>(state.ids),
                                  .distinct_rows = static_cast<double>(profile.distinct_rows),
                                  .rows_per_batch = unique});
  } else if (last.load_factor < 1) {
    curve.push_back({1, last.miss_share});
  }
  profile.access.miss_curve = simplified(curve);
  profile.access.distinct_ids = state.windows.points(
      {ratio(state.ids, state.batches), std::min(unique, static_cast<double>(rows))});
  judge_length(state.counter, rows, cold_misses, profile);
  return profile;
}

}  // namespace rowstow
