#include "rowstow/spec/zipf.hpp"

#include <cmath>

#include "rowstow/spec/layout.hpp"
#include "support/catch.hpp"

namespace rowstow {
namespace {

double exact_distinct_rows(int rows, double exponent, double draws) {
  double total = 0;
  for (int k = 1; k <= rows; ++k) total += std::pow(k, -exponent);
  double distinct = 0;
  for (int k = 1; k <= rows; ++k)
    distinct += 1 - std::pow(1 - std::pow(k, -exponent) / total, draws);
  return distinct;
}

TEST_CASE("a Zipf law expects the distinct rows of the sum over all rows, and is fitted back") {
  const int rows = GENERATE(1000, 100'000);
  const double exponent = GENERATE(0.5, 1.0, 1.4);
  const double draws = GENERATE(1000.0, 4000.0);
  const double exact = exact_distinct_rows(rows, exponent, draws);
  const Zipf law(rows, exponent);
  CHECK(law.distinct_rows(draws) == Approx(exact).epsilon(0.002));
  CHECK(Zipf::fit_distinct(rows, draws, exact).exponent() == Approx(exponent).margin(0.005));
  CHECK(Zipf::fit_top_share(rows, 50, law.top_share(50)).exponent() ==
        Approx(exponent).margin(1e-4));
}

TEST_CASE("as many distinct rows as uniform draws hit are fitted as uniform") {
  CHECK(Zipf::fit_distinct(1000, 1000, exact_distinct_rows(1000, 0, 1000) + 0.01).exponent() == 0);
}

TEST_CASE("buffers are sized by the law that a curve was taken under, at any later size") {
  Spec spec{.training = {.batch_size = 512}};
  spec.tables = {{.name = "t", .num_embeddings = 50'000, .embedding_dim = 8, .pooling_factor = 3}};
  spec.tables[0].access = Access{.unique_lookups = exact_distinct_rows(2000, 0.8, 1000 * 2),
                                 .global_batch_size = 1000,
                                 .num_embeddings = 2000,
                                 .pooling_factor = 2};
  CHECK(Layout(spec).table(0).zipf().top_share(100) ==
        Approx(Zipf(50'000, 0.8).top_share(100)).epsilon(0.02));
}

}  // namespace
}  // namespace rowstow
