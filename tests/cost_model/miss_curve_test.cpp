#include "rowstow/cost_model/miss_curve.hpp"

#include <cmath>
#include <list>
#include <random>
#include <set>

#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/specs.hpp"

using namespace rowstow;

TEST_CASE("a curve is straight between its points and flat beyond them") {
  const MissCurve curve(1000, 100, {{0.1, 0.8}, {0.5, 0.2}});
  CHECK(curve.miss_share(0) == 0.8);
  CHECK(curve.miss_share(0.3) == Approx(0.5));
  CHECK(curve.misses(0.9) == Approx(20));
  CHECK(curve.distinct_rows(2) == Approx(180));
}

TEST_CASE("the Zipf curve predicts a simulated LRU cache") {
  constexpr int kRows = 20'000;
  constexpr int kLookups = 1000;
  const double exponent = GENERATE(0.0, 0.8, 1.2);
  const double load_factor = GENERATE(0.1, 0.4);
  std::vector<double> weights;
  for (int row = 1; row <= kRows; ++row) weights.push_back(std::pow(row, -exponent));
  std::discrete_distribution<int> zipf(weights.begin(), weights.end());
  std::mt19937 engine(1);

  std::list<int> recent;
  std::vector<std::list<int>::iterator> place(kRows, recent.end());
  double distinct = 0;
  double misses = 0;
  constexpr int kWarmUp = 200;
  constexpr int kBatches = 100;
  for (int batch = 0; batch < kWarmUp + kBatches; ++batch) {
    if (batch == kWarmUp) distinct = misses = 0;
    std::set<int> rows;
    for (int i = 0; i < kLookups; ++i) rows.insert(zipf(engine));
    for (int row : rows) {
      ++distinct;
      if (place[row] == recent.end()) {
        ++misses;
      } else {
        recent.erase(place[row]);
      }
      place[row] = recent.insert(recent.begin(), row);
    }
    for (; static_cast<double>(recent.size()) > load_factor * kRows; recent.pop_back()) {
      place[recent.back()] = recent.end();
    }
  }
  const MissCurve curve = zipf_miss_curve(kRows, kLookups, exponent);
  CHECK(curve.unique_lookups() == Approx(distinct / kBatches).epsilon(0.02));
  CHECK(curve.miss_share(load_factor) == Approx(misses / distinct).margin(0.01));
}

TEST_CASE("a curve is re-derived when the batch or the table changes") {
  Spec spec = testing::cluster(2, 2, kGiB);
  const MissCurve taken = zipf_miss_curve(1'000'000, 1024 * 10, 1.1);
  spec.tables = {
      {.name = "t",
       .num_embeddings = 1'000'000,
       .embedding_dim = 8,
       .pooling_factor = 10,
       .access = Access{.unique_lookups = taken.unique_lookups(), .miss_curve = taken.points()}}};
  CHECK(miss_curve(spec, spec.tables[0]).points() == taken.points());

  const Spec grown = with_settings(spec, {"training.batch_size=x8", "tables[t].num_embeddings=x4"});
  const MissCurve derived = miss_curve(grown, grown.tables[0]);
  const MissCurve truth = zipf_miss_curve(4'000'000, 8 * 1024 * 10, 1.1);
  CHECK(derived.unique_lookups() == Approx(truth.unique_lookups()).epsilon(0.01));
  for (double size : {0.02, 0.1, 0.5}) {
    CHECK(derived.miss_share(size) == Approx(truth.miss_share(size)).margin(0.005));
  }
}

TEST_CASE("a table without access is uniformly accessed, not free to cache") {
  Spec spec = testing::cluster(1, 1, kGiB);
  spec.tables = {testing::table_of("t", kGiB)};
  CHECK(miss_curve(spec, spec.tables[0]).miss_share(0.25) == Approx(0.75));
}
