#include "rowstow/proposers/line_search.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/catch.hpp"

using namespace rowstow;

namespace {

constexpr double kUndefined = std::numeric_limits<double>::infinity();

/// Ripples on a bowl whose bottom is at 7.
double rippled(double x) { return std::abs(x - 7) + 1.5 * std::abs(std::sin(2 * (x - 7))); }
/// Undefined in the middle, with the better valley beyond.
double gapped(double x) { return x > 3 && x < 6 ? kUndefined : 10 - x; }

double best_value(double (*function)(double), LineSearch method, std::uint64_t seed) {
  return std::ranges::min(search_line(function, 0, 10, {.method = method, .seed = seed}), {},
                          &Probe::value)
      .value;
}

}  // namespace

TEST_CASE("Luus-Jaakola keeps to its rules") {
  for (std::uint64_t seed = 0; seed < 50; ++seed) {
    const LineSearchOptions options{.seed = seed};
    const auto function = seed % 2 == 0 ? rippled : gapped;
    const std::vector<Probe> probes = search_line(function, 0, 10, options);
    REQUIRE(probes.size() == 16);
    CHECK(probes == search_line(function, 0, 10, options));
    CHECK(probes != search_line(function, 0, 10, {.seed = seed + 1}));
    CHECK(std::ranges::count(probes, 0, &Probe::at) == 1);
    CHECK(std::ranges::count(probes, 10, &Probe::at) <= 1);

    Probe best = probes[0];
    double distance = 10;
    for (std::size_t i = 1; i < probes.size(); ++i) {
      CHECK(probes[i].at == std::clamp(probes[i].at, 0.0, 10.0));
      CHECK(std::abs(probes[i].at - best.at) <= distance);
      if (probes[i].value < best.value) {
        best = probes[i];
      } else {
        distance *= options.shrink;
      }
    }
  }
}

TEST_CASE("on rough functions Luus-Jaakola ends lower than binary search") {
  for (auto function : {rippled, gapped}) {
    double mean = 0;
    for (int seed = 0; seed < 100; ++seed)
      mean += best_value(function, LineSearch::kLuusJaakola, seed) / 100;
    CHECK(mean < best_value(function, LineSearch::kBinary, 0));
  }
}

TEST_CASE("the search crosses a stretch where nothing is defined") {
  const auto late = [](double x) { return x < 8 ? kUndefined : x; };
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    CHECK(
        std::ranges::min(search_line(late, 0, 10, {.probes = 40, .seed = seed}), {}, &Probe::value)
            .value <= 10);
  }
}

TEST_CASE("a grid is even, and an empty range is probed once") {
  const auto identity = [](double x) { return x; };
  CHECK(search_line(identity, 0, 4, {LineSearch::kGrid, 3}) ==
        std::vector<Probe>{{0, 0}, {2, 2}, {4, 4}});
  for (LineSearch method : all_values<LineSearch>())
    CHECK(search_line(identity, 1, 1, {method}).size() == 1);
}
