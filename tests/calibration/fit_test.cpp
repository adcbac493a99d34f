#include "rowstow/calibration/fit.hpp"

#include <algorithm>

#include "rowstow/planner/planner.hpp"
#include "rowstow/spec/internal/device_fields.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "trials.hpp"

using namespace rowstow;
using namespace rowstow::calibration;
using namespace rowstow::testing;

namespace {

/// What a machine that obeys `truth` exactly would measure.
Observation simulated(const Timing& truth, int seed) {
  Observation trial = random_trial(make_topology("h100-80gb", 1 + seed % 3), 8, seed);
  trial.spec.topology.timing = truth;
  const Evaluation rated = check(trial.spec, trial.plan);
  trial.measurements = {{{}, rated.cost_ms}};
  for (TimeTerm term : all_values<TimeTerm>()) {
    double ms = 0;
    for (const RankEstimate& rank : rated.ranks) ms = std::max(ms, rank.cost[term]);
    if (ms > 0) trial.measurements.push_back({{term}, ms});
  }
  return trial;
}

double worst_unseen_error(const Timing& truth, const Timing& fitted) {
  double worst = 0;
  for (int seed = 100; seed < 120; ++seed) {
    Observation unseen = simulated(truth, seed);
    unseen.spec.topology.timing = fitted;
    const double predicted = check(unseen.spec, unseen.plan).cost_ms;
    worst = std::max(worst, std::abs(predicted / unseen.measurements[0].ms - 1));
  }
  return worst;
}

}  // namespace

TEST_CASE("the fit finds a machine's coefficients, in spite of a few disturbed trials") {
  const Timing start{.overlaps = GENERATE(true, false)};
  Timing truth = start;
  int index = 0;
  for (const auto& field : internal::kTimingFields) {
    truth.*field.coefficient *= std::array{0.3, 2.5, 1.7}[index++ % 3];
  }
  std::vector<Observation> observations;
  for (int seed = 0; seed < 60; ++seed) {
    observations.push_back(simulated(truth, seed));
    if (seed % 15 != 7) continue;
    for (Measurement& measurement : observations.back().measurements) measurement.ms *= 3;
  }
  CHECK(worst_unseen_error(truth, start) > 0.3);
  CHECK(worst_unseen_error(truth, fit_timing(observations, start).timing) < 0.04);
}

TEST_CASE("the fit finds that small steps stay on the chip, and that ranks crowd each other") {
  const Timing start{.overlaps = false};
  Timing truth = start;
  truth.on_chip_bytes = 50e6;
  truth.on_chip_saving = 0.65;
  truth.crowding = 0.2;
  std::vector<Observation> observations(40);
  for (int seed = 0; seed < 40; ++seed) observations[seed] = simulated(truth, seed);
  const Timing fitted = fit_timing(observations, start).timing;
  CHECK(fitted.on_chip_saving >= 0.5);
  CHECK(fitted.crowding >= 0.12);
  CHECK(worst_unseen_error(truth, fitted) < 0.08);
}

TEST_CASE("coefficients that are held, or that nothing measures, stay as they were") {
  const Timing start;
  Timing truth = start;
  truth.step_us *= 4;
  truth.output *= 2;
  const Timing fitted = fit_timing({simulated(truth, 0), simulated(truth, 3)}, start,
                                   {&Timing::step_us, &Timing::wire})
                            .timing;
  CHECK(fitted.step_us > 3 * start.step_us);
  CHECK(fitted.output == start.output);
  CHECK(fitted.wire == Approx(start.wire));
}

TEST_CASE("calibrate writes a preset that specs can name, and outputs then say so") {
  const ScratchFolder folder;
  const std::string preset = folder.path("here.json");
  const std::vector<std::string> calibrate{"calibrate", "--backend", "cpu", "--ranks",
                                           "2",         "--trials",  "6",   "--scale",
                                           "0.05",      "-o",        preset};
  const CommandResult result = run_rowstow(calibrate);
  REQUIRE(result.status == 0);
  const Timing timing = make_topology(preset, 2).timing;
  CHECK_THAT(result.out, mentions(timing.calibrated_on));
  CHECK(timing.fit_error > 0);
  CHECK_FALSE(timing.overlaps);

  const std::string spec = source_path("configs/examples/small_offload.json");
  CHECK_THAT(run_rowstow({"plan", spec}).out, mentions("not calibrated"));
  CHECK_THAT(run_rowstow({"plan", spec, "--set", "topology.hardware=" + preset}).out,
             mentions("calibrated on " + timing.calibrated_on));

  const std::string before = read_text(preset);
  const CommandResult refused = run_rowstow({"calibrate", "--trials", "1", "-o", preset});
  CHECK(refused.status == 2);
  CHECK_THAT(refused.err, mentions("--trials is 1"));
  CHECK(read_text(preset) == before);
}

TEST_CASE("a trial follows its seed, and grows with its scale") {
  const auto trial = [](double scale, int seed) {
    return random_trial(make_topology("h100-80gb", 2), scale, seed).spec;
  };
  CHECK(trial(1, 5) == trial(1, 5));
  CHECK(trial(1, 5) != trial(1, 6));
  CHECK(batch_per_rank(trial(4, 5)) > batch_per_rank(trial(1, 5)));
}
