#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "rowstow/profiler/profiler.hpp"
#include "rowstow/spec/error.hpp"
#include "support/catch.hpp"

namespace rowstow {
namespace {

using Ids = std::vector<std::int64_t>;

/// Row k is drawn about in proportion to 1 / k, and the hot rows move on by `drift` for each id.
Ids skewed_ids(std::int64_t rows, std::size_t count, unsigned seed, double drift = 0) {
  std::mt19937_64 random(seed);
  Ids ids(count);
  for (std::size_t i = 0; i < count; ++i) {
    const double uniform = static_cast<double>(random() >> 11U) * 0x1p-53;
    const double rank = std::pow(static_cast<double>(rows), uniform);
    ids[i] = static_cast<std::int64_t>(rank + drift * static_cast<double>(i)) % rows;
  }
  return ids;
}

AccessProfile profile_of(const Ids& ids, std::int64_t rows, std::int64_t batch,
                         const ProfileOptions& options = {}) {
  AccessProfiler profiler(rows, options);
  profiler.add_in_batches(ids, batch);
  return profiler.result();
}

double miss_share(const AccessProfile& profile, double load_factor) {
  const auto& curve = profile.access.miss_curve;
  std::size_t i = 1;
  while (curve.at(i).load_factor < load_factor) ++i;
  const double along =
      (load_factor - curve[i - 1].load_factor) / (curve[i].load_factor - curve[i - 1].load_factor);
  return std::lerp(curve[i - 1].miss_share, curve[i].miss_share, along);
}

/// A plain LRU list, newest first, which takes in each batch's distinct rows in a random order.
double simulated(const Ids& ids, std::size_t batch, std::size_t size, ColdMisses cold_misses) {
  std::mt19937 random(ids.size());
  Ids cache;
  double misses = 0;
  double lookups = 0;
  for (std::size_t at = 0; at + batch <= ids.size(); at += batch) {
    const std::set<std::int64_t> rows(ids.data() + at, ids.data() + at + batch);
    const bool counted = cold_misses == ColdMisses::kCount || cache.size() == size;
    const auto hits = std::erase_if(cache, [&](std::int64_t row) { return rows.contains(row); });
    if (counted) misses += static_cast<double>(rows.size() - hits);
    if (counted) lookups += static_cast<double>(rows.size());
    Ids newest(rows.begin(), rows.end());
    std::shuffle(newest.begin(), newest.end(), random);
    cache.insert(cache.begin(), newest.begin(), newest.end());
    cache.resize(std::min(cache.size(), size));
  }
  return misses / lookups;
}

TEST_CASE("a curve worked out by hand") {
  // Batches {0, 1}, {2}, {0, 2}. Row 2 returns from the top; row 0 from place 2 or 3, equally.
  const AccessProfile profile = profile_of({0, 1, 2, 2, 0, 2, 3}, 4, 2, {ColdMisses::kCount});
  CHECK(profile.batches == 3);
  CHECK(profile.ids == 6);
  CHECK(profile.distinct_rows == 3);
  CHECK(profile.exact);
  CHECK(profile.access.unique_lookups == Approx(5.0 / 3).margin(1e-4));
  CHECK(profile.access.miss_curve ==
        std::vector<MissPoint>{{0, 1}, {0.25, 0.8}, {0.75, 0.6}, {1, 0.6}});
}

TEST_CASE("the curve is that of a simulated LRU cache") {
  const auto cold_misses = GENERATE(ColdMisses::kCount, ColdMisses::kExclude);
  const std::size_t batch = GENERATE(1, 16, 300);
  const Ids ids = skewed_ids(2000, batch == 1 ? 6000 : 30'000, 1);
  const AccessProfile profile = profile_of(ids, 2000, batch, {cold_misses});
  // With one id a batch the simulation is not random, and only the simplified line is off.
  const double margin = batch == 1 ? 0.00052 : 0.005;
  for (const std::size_t size : {1, 10, 100, 256, 600}) {
    CAPTURE(batch, size, cold_misses);
    CHECK(miss_share(profile, static_cast<double>(size) / 2000) ==
          Approx(simulated(ids, batch, size, cold_misses)).margin(margin));
  }
}

TEST_CASE("a loop over the rows misses until the cache holds them all") {
  Ids ids(50'000);
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<std::int64_t>(i % 1000);
  const AccessProfile counted = profile_of(ids, 4000, 10, {ColdMisses::kCount});
  CHECK(miss_share(counted, 0.245) == 1);
  CHECK(miss_share(counted, 0.25) == Approx(0.02));
  CHECK(counted.shows_tail);
  REQUIRE(counted.warnings.size() == 1);
  CHECK_THAT(counted.warnings[0], mentions("cold misses are 2.0%"));

  const AccessProfile steady = profile_of(ids, 4000, 10, {ColdMisses::kExclude});
  CHECK(miss_share(steady, 0.245) == 1);
  CHECK(miss_share(steady, 0.25) == 0);
  CHECK(steady.warnings.empty());
  CHECK_FALSE(steady.access.measured_up_to);
}

TEST_CASE("in steady state, uniform ids miss by the share of rows that are not cached") {
  std::mt19937_64 random(2);
  Ids ids(60'000);  // too few to see every row
  for (auto& id : ids) id = static_cast<std::int64_t>(random() % 50'000);
  const AccessProfile profile = profile_of(ids, 50'000, 100, {ColdMisses::kExclude});
  for (const double load_factor : {0.05, 0.3, 0.5, 0.7, 0.9}) {
    CHECK(miss_share(profile, load_factor) == Approx(1 - load_factor).margin(0.01));
  }
  CHECK(profile.access.measured_up_to.value_or(1) == Approx(0.59).margin(0.01));
  CHECK(miss_share(profile, 1) == 0);
  CHECK_FALSE(profile.shows_tail);
  REQUIRE(profile.warnings.size() == 1);
  CHECK_THAT(profile.warnings[0], mentions("too short to show the curve's tail"));
}

TEST_CASE("the start of a trace predicts the curve of the whole") {
  constexpr std::int64_t kRows = 300'000;
  // The largest batch is all of the start.
  const std::int64_t batch = GENERATE(200, 30'000);
  const Ids ids = skewed_ids(kRows, 900'000, 5);
  const AccessProfile whole = profile_of(ids, kRows, batch);
  const AccessProfile start = profile_of(Ids(ids.begin(), ids.begin() + 30'000), kRows, batch);
  REQUIRE(start.access.measured_up_to.value_or(1) < 0.05);
  REQUIRE(whole.access.measured_up_to.value_or(1) > 0.3);
  for (const double load_factor : {0.05, 0.1, 0.3}) {
    CAPTURE(batch, load_factor);
    CHECK(miss_share(start, load_factor) == Approx(miss_share(whole, load_factor)).margin(0.04));
  }
}

TEST_CASE("sampling stays within half a point of the exact curve") {
  // The largest batch has more distinct rows than are tracked.
  const std::int64_t batch = GENERATE(1, 500, 100'000);
  const double drift = GENERATE(0.0, 0.01);
  constexpr std::int64_t kRows = 2'000'000;
  const Ids ids = skewed_ids(kRows, 400'000, 3, drift);
  const auto cold_misses = GENERATE(ColdMisses::kCount, ColdMisses::kExclude);
  const AccessProfile exact = profile_of(ids, kRows, batch, {cold_misses});
  const AccessProfile sampled = profile_of(ids, kRows, batch, {cold_misses, 30'000});
  CAPTURE(batch, drift, cold_misses);
  REQUIRE(exact.exact);
  REQUIRE_FALSE(sampled.exact);
  CHECK(sampled.access.unique_lookups == Approx(exact.access.unique_lookups).epsilon(0.02));
  CHECK(static_cast<double>(sampled.distinct_rows) == Approx(exact.distinct_rows).epsilon(0.04));
  double error = 0;
  for (int halvings = 0; halvings < 16; ++halvings) {
    // A tail that is fitted to four batches magnifies any difference, and has its own test.
    const bool fitted = cold_misses == ColdMisses::kExclude;
    const double largest = fitted ? exact.access.measured_up_to.value_or(1) : 1;
    const double load_factor = std::ldexp(largest, -halvings);
    error += std::abs(miss_share(sampled, load_factor) - miss_share(exact, load_factor)) / 16;
  }
  CHECK(error < 0.005);
}

TEST_CASE("the order within a batch, and how the ids arrive, do not change the curve") {
  Ids ids = skewed_ids(5000, 20'000, 4);
  const Access expected = profile_of(ids, 5000, 200).access;
  for (std::size_t at = 0; at < ids.size(); at += 200) std::sort(&ids[at], &ids[at] + 200);
  AccessProfiler profiler(5000);
  for (std::size_t at = 0; at < ids.size(); at += 125) {
    profiler.add_in_batches(std::span(ids).subspan(at, 125), 200);
  }
  profiler.add(Ids{1, 2, 4999});  // a batch that never ends
  CHECK(profiler.result().access.miss_curve == expected.miss_curve);
  CHECK(profiler.result().access.unique_lookups == expected.unique_lookups);
}

TEST_CASE("empty batches lower the mean, and a one-row table has a curve") {
  AccessProfiler profiler(1);
  for (int batch = 0; batch < 8; ++batch) {
    if (batch % 2 == 0) profiler.add(Ids{0, 0});
    profiler.end_batch();
  }
  CHECK(profiler.result().access ==
        Access{.unique_lookups = 0.5, .miss_curve = {{0, 1}, {1, 0}}, .distinct_ids = {{1, 0.5}}});
}

TEST_CASE("the profiler refuses bad arguments, and keeps what it had") {
  CHECK_THROWS_AS(AccessProfiler(0), InputError);
  CHECK_THROWS_AS(AccessProfiler(10, {.tracked_rows = 3}), InputError);
  AccessProfiler profiler(10);
  CHECK_THROWS_AS(profiler.result(), InputError);
  CHECK_THROWS_AS(profiler.add_in_batches(Ids{1}, 0), InputError);
  CHECK_THROWS_WITH(profiler.add(Ids{1, 10}), mentions("id 10, at index 1"));
  CHECK_THROWS_WITH(profiler.add_in_batches(Ids{2, -1}, 1), mentions("id -1"));
  profiler.add_in_batches(Ids{3}, 1);
  CHECK(profiler.result().distinct_rows == 1);
}

TEST_CASE("distinct ids are counted among neighbouring lookups, also in a batch that is sampled") {
  // Each id comes four times in a row, and again half a batch later.
  const std::int64_t batch = GENERATE(1024, 1 << 19);
  AccessProfiler profiler(batch);
  std::vector<std::int64_t> ids(batch);
  for (std::int64_t i = 0; i < batch; ++i) ids[i] = i % (batch / 2) / 4;
  for (int i = 0; i < 2; ++i) profiler.add_in_batches(ids, batch);
  const std::vector<DistinctPoint> points = profiler.result().access.distinct_ids;
  REQUIRE(points.size() >= 5);
  CHECK(points.front().lookups == 64);
  CHECK(points.back() == DistinctPoint{1.0 * batch, batch / 8.0});
  for (const DistinctPoint& point : std::span(points).first(points.size() - 1)) {
    CHECK(point.distinct == Approx(point.lookups / 4).epsilon(batch == 1024 ? 0 : 0.02));
  }
}

}  // namespace
}  // namespace rowstow
