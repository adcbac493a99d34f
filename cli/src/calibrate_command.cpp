#include <fmt/format.h>

#include "command.hpp"
#include "console.hpp"
#include "outputs.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/calibration/calibrate.hpp"
#include "rowstow/spec/internal/documents.hpp"
#include "rowstow/spec/internal/json.hpp"

namespace rowstow::cli {
namespace {

class CalibrateCommand final : public Command {
 public:
  Usage usage() override {
    return {"calibrate",
            "Time the runtime on this machine, and write a hardware preset",
            "rowstow calibrate -o this_machine.json",
            {{"-o,--output", "The preset to write (default: stdout)", &output_, "FILE"},
             {"--backend",
              "What to time (default: the GPUs if there are any, else the CPU)",
              &backend_,
              "BACKEND",
              false,
              {"auto", "cpu", "cuda"}},
             {"--hardware",
              "Take memory sizes and network rates from this preset (default: the one named like "
              "the GPU)",
              &options_.hardware, "PRESET"},
             {"--ranks", "The most ranks in a trial (default: every GPU, or 2 on the CPU)",
              &options_.ranks, "N"},
             {"--threads", "Threads for each CPU rank (default: a share of the cores)",
              &options_.threads, "N"},
             {"--trials", "Random plans to time (default: 80)", &options_.trials, "N"},
             {"--scale", "Multiplies the trials' rows and batch sizes (default: 1, or 16 on a GPU)",
              &options_.scale, "X"},
             {"--seed", "Seeds the random plans (default: 0)", &seed_, "N"}}};
  }

  Exit run(bool json) override {
    check_outputs({output_}, {}, /*json=*/false);
    options_.backend = from_name<driver::Backend>(backend_).value_or(driver::Backend::kAuto);
    options_.seed = static_cast<std::uint64_t>(seed_);
    ProgressBar bar;
    options_.progress = [&bar](double done) { bar.update("timing", done); };
    const calibration::Calibration result = calibration::calibrate(options_);
    bar.clear();

    const Timing& timing = result.topology.timing;
    const internal::Json preset =
        internal::preset_document(result.topology, timing.calibrated_on, result.sources);
    if (output_ != "-") internal::write_file(output_, preset.dump(2) + "\n");
    if (json || output_ == "-") {
      print_json(preset);
    } else {
      print(
          fmt::format("Calibrated on {}.\nOver {} trials the predicted step time is off by {:.1f}% "
                      "at the median, and by {:.1f}% at the 90th percentile.\nUse it with --set "
                      "topology.hardware={}\n",
                      timing.calibrated_on, result.errors.size(), 100 * timing.fit_error,
                      100 * result.errors[(result.errors.size() - 1) * 9 / 10], output_));
    }
    if (timing.fit_error > kPoorFit) {
      warn("the fit is poor; calibrate again while the machine is otherwise idle");
    }
    return Exit::kSuccess;
  }

 private:
  static constexpr double kPoorFit = 0.15;

  calibration::Options options_;
  std::string output_ = "-";
  std::string backend_ = "auto";
  std::int64_t seed_ = 0;
};

}  // namespace

std::unique_ptr<Command> calibrate_command() { return std::make_unique<CalibrateCommand>(); }

}  // namespace rowstow::cli
