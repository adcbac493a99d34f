#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "console.hpp"
#include "failure.hpp"
#include "interrupts.hpp"
#include "outputs.hpp"
#include "rendering.hpp"
#include "rowstow/report/measured.hpp"
#include "rowstow/runtime/internal/weights_file.hpp"
#include "spec_arguments.hpp"
#include "trace_arguments.hpp"

namespace rowstow::cli {
namespace {

class RunCommand final : public Command {
 public:
  Usage usage() override {
    Usage usage{
        "run",
        "Train the tables under a plan, and compare what happens with the prediction",
        "rowstow run spec.json plan.json --steps 100 --warmup 20 --verify",
        {spec_.file(),
         plan_file(plan_path_),
         spec_.set(),
         {"--steps", "Steps to measure, after the warm-up (default: to the trace's end)",
          &options_.steps, "N"},
         {"--warmup", "Steps to train first (default: 0)", &options_.warmup, "N"},
         {"--backend",
          "Where to train (default: the GPUs if there are any, else the CPU)",
          &backend_,
          "BACKEND",
          false,
          {"auto", "cpu", "cuda"}},
         {"--verify", "Compare outputs and weights with a plain reference", &options_.verify},
         {"--threads", "Threads for each CPU rank (default: a share of the cores)",
          &options_.threads, "N"},
         {"--microbatches", "Slices of a batch, to overlap lookup with exchange (default: 1)",
          &options_.runtime.microbatches, "N"},
         {"--managed-memory", "Keep offloaded tables in managed instead of pinned memory",
          &options_.runtime.managed_memory},
         {"--time-stages", "Time each stage on a GPU too, which turns pipelining off",
          &options_.runtime.time_stages},
         {"--timeout", "How long a rank waits for the others (default: 300)", &timeout_, "SECONDS"},
         {"--load",
          "Resume from this checkpoint, or start from the weights in this safetensors file", &load_,
          "PATH"},
         {"--load-table", "Load only this table; may be repeated", &options_.load_options.tables,
          "NAME"},
         {"--load-tensor",
          "A table's tensor in the file, if its name does not tell; may be repeated", &tensors_,
          "TABLE=TENSOR"},
         {"--weights-only", "Load neither the optimizer state nor the step",
          &options_.load_options.weights_only},
         {"--from-start", "After --load, read the trace from its start again",
          &options_.from_start},
         {"--save", "Write a checkpoint at the end, or when the run is stopped", &save_, "DIR"},
         {"--save-every", "Also save after every N-th step", &options_.save_every, "N"},
         {"--overwrite", "Let --save replace a checkpoint that this run did not load whole",
          &options_.overwrite},
         {"--write-spec", "Write the spec with the pooling factors and skew that were observed",
          &observed_path_, "FILE"},
         {"--seed", "Seeds random ids and initial weights (default: the checkpoint's, or 0)",
          &seed_, "N"},
         {"--sorted-ids", "Draw the most frequent ids from the start of each table",
          &options_.source.sorted_ids},
         {"--trace",
          "Read ids from this file or folder, one sample on each line, instead of drawing them at "
          "random. "
          "Give FEATURE=FILE for a file with one column",
          &traces_, "FILE"},
         {"--column", "A feature's column in the trace, if it is not named after it", &columns_,
          "FEATURE=COLUMN"},
         {"--draw-missing", "Allow --save even though features without a trace train on random ids",
          &options_.draw_missing}}};
    for (Argument& argument : trace_.arguments()) usage.arguments.push_back(std::move(argument));
    return usage;
  }

  Exit run(bool json) override {
    const std::optional<int> rank = mpi_launch_rank();
    options_.mpi = rank.has_value();
    if (rank.value_or(0) == 0) return train(json, /*prints=*/true);
    try {
      return train(json, /*prints=*/false);
    } catch (const std::exception& error) {
      return report_failure(error, /*json=*/false);  // the one document is rank 0's
    }
  }

 private:
  Exit train(bool json, bool prints) {
    std::vector<std::string> inputs{spec_.path, plan_path_};
    options_.source.traces = traces();
    for (const driver::Trace& trace : options_.source.traces) {
      for (const std::filesystem::path& file : trace_files({trace.path})) inputs.push_back(file);
    }
    check_stdin(inputs);
    refuse_idle_options();
    if (save_ == "-" || load_ == "-") {
      throw InputError("a checkpoint is a folder, so it cannot be stdin or stdout",
                       "name a folder");
    }
    if (!load_.empty()) inputs.push_back(load_);
    std::error_code ignored;
    for (std::filesystem::recursive_directory_iterator file(load_, ignored); file != end(file);
         file.increment(ignored)) {
      if (file.depth() > 0 || file->path().filename() == "manifest.json")
        inputs.push_back(file->path());
    }
    const bool spec_to_stdout = check_outputs({observed_path_}, inputs, json);
    spec_.files.outputs = {observed_path_};
    const Spec spec = spec_.load();
    const Plan plan = load_plan(plan_path_);
    options_.backend = *from_name<driver::Backend>(backend_);
    options_.peers.timeout = Timeout(timeout_);
    options_.runtime.seed = options_.source.seed = static_cast<std::uint64_t>(seed_.value_or(0));
    options_.load_options.keep_seed = seed_.has_value();
    for (const std::string& text : tensors_) {
      const std::size_t equals = text.find('=');
      if (equals == std::string::npos ||
          !options_.load_options.tensors.emplace(text.substr(0, equals), text.substr(equals + 1))
               .second) {
        throw InputError("--load-tensor " + text + ": must be TABLE=TENSOR, once for a table");
      }
    }
    options_.load = load_;
    options_.save = save_;
    options_.observe = !observed_path_.empty();

    ProgressBar bar;
    options_.progress = [&bar](std::int64_t steps, std::optional<double> share) {
      bar.update(fmt::format("step {}", steps), share.value_or(-1));
    };
    if (!save_.empty()) {
      options_.before_training = [] { hold_interrupts("saving a checkpoint before stopping"); };
      options_.stop_requested = interrupt_is_held;
    }
    const driver::RunReport report = driver::run(spec, plan, options_);
    bar.clear();
    if (report.stopped && prints) report_stop(report, json);
    resume_interrupts();
    if (report.stopped) return Exit::kEnvironment;  // another rank had the signal
    if (prints) {
      if (report.steady.steps < options_.steps.value_or(0)) {
        warn(fmt::format("the trace ends after {} steps", report.whole.steps));
      }
      if (report.observed) save_spec(*report.observed, observed_path_);
      print_notes(report.notes, warnings_of(spec, report));
      if (!spec_to_stdout)
        print(json ? to_json(spec, plan, report)
                   : to_text(spec, plan, report, text_options(spec_)));
    }
    return report.deviation && !report.deviation->within_rounding() ? Exit::kNegative
                                                                    : Exit::kSuccess;
  }

  void report_stop(const driver::RunReport& report, bool json) const {
    report_failure(report.saved
                       ? EnvironmentError(fmt::format("interrupted; step {} is saved in {}",
                                                      report.last_step, save_),
                                          "resume with --load " + save_)
                       : EnvironmentError("interrupted before the first step, so nothing is saved"),
                   json);
  }

  void refuse_idle_options() const {
    const auto require = [](bool given, bool met, const char* rule) {
      if (given && !met) throw InputError(rule, "add what is needed, or leave the option out");
    };
    const LoadOptions& loading = options_.load_options;
    require(loading.weights_only || !loading.tables.empty(), !load_.empty(),
            "--load-table and --weights-only need --load DIR");
    const bool from_file = !load_.empty() && runtime::is_weights_file(load_);
    require(!tensors_.empty(), from_file, "--load-tensor needs --load FILE.safetensors");
    require(options_.overwrite || options_.save_every, !save_.empty(),
            "--overwrite and --save-every need --save DIR");
    require(options_.from_start, !load_.empty() && !from_file && !traces_.empty(),
            "--from-start needs --load DIR and --trace FILE");
    require(options_.draw_missing, !load_.empty() || !traces_.empty(),
            "--draw-missing needs --trace FILE or --load DIR");
    require(options_.threads != 0, backend_ != "cuda", "--threads needs the CPU backend");
    require(options_.runtime.managed_memory, backend_ != "cpu", "--managed-memory needs a GPU");
    require(trace_.any_given(), !traces_.empty(),
            "--format, --ids and the other options of a trace need --trace FILE");
  }

  void check_stdin(const std::vector<std::string>& inputs) const {
    const auto piped = std::ranges::count(inputs, "-");
    if (piped > 0 && options_.mpi) {
      throw InputError("under mpirun only rank 0 has stdin, and every rank reads all inputs",
                       "name files that all ranks can read");
    }
    if (piped > 1) {
      throw InputError("only one of the spec, the plan and the trace can be stdin",
                       "name the others as files");
    }
  }

  std::vector<driver::Trace> traces() const {
    std::vector<FeatureColumn> columns;
    columns.reserve(columns_.size());
    for (const std::string& text : columns_) columns.push_back(feature_column_from(text));
    TraceOptions options = trace_.options();
    options.shared = traces_.size() > 1;
    std::vector<driver::Trace> traces;
    for (const std::string& text : traces_) {
      const std::size_t equals = text.find('=');
      std::error_code ignored;
      if (equals == std::string::npos || std::filesystem::exists(text, ignored)) {
        traces.push_back({text, std::exchange(columns, {}), options});
      } else {
        traces.push_back({text.substr(equals + 1), {{text.substr(0, equals), ""}}, options});
      }
    }
    if (!columns.empty()) throw InputError("--column needs --trace FILE", "name the trace");
    return traces;
  }

  SpecArguments spec_;
  std::string plan_path_;
  driver::RunOptions options_;
  std::string backend_ = "auto";
  double timeout_ = kDefaultTimeout.count();
  std::optional<std::int64_t> seed_;
  std::string load_, save_, observed_path_;
  std::vector<std::string> traces_, columns_, tensors_;
  TraceArguments trace_;
};

}  // namespace

std::unique_ptr<Command> run_command() { return std::make_unique<RunCommand>(); }

}  // namespace rowstow::cli
