#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "command.hpp"
#include "console.hpp"
#include "outputs.hpp"
#include "rendering.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/report/measured.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/internal/field_error.hpp"
#include "spec_arguments.hpp"
#include "trace_arguments.hpp"

namespace rowstow::cli {
namespace {

constexpr const char* kForms =
    "give --rows N --lookups-per-batch K for one table, with --hashing in place of --rows if its "
    "ids are raw keys; or --spec SPEC -o NEW_SPEC for a spec";

/// Counts are taken as text, so that "40M" and "4e7" work as they do in a spec.
std::int64_t count_from(const std::string& option, const std::string& text) {
  const std::int64_t count = internal::naming_source(option, [&] { return parse_count(text); });
  if (count >= 1) return count;
  throw InputError(fmt::format("{} {}: must be at least 1", option, text), "give a positive count");
}

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw InputError(otherwise, kForms);
}

class ProfileCommand final : public Command {
 public:
  Usage usage() override {
    Usage usage{
        "profile",
        "Measure miss curves and pooling factors from a trace of ids",
        "rowstow profile clicks.csv.gz --spec spec.json --column user=uid -o profiled.json",
        {{"TRACE",
          "Files or folders of ids: text, CSV, Parquet, JSON lines, .xlsx, .npy or raw integers; - "
          "for stdin",
          &trace_paths_, "", true},
         {"--rows", "Without --spec: the rows of the one table", &rows_, "N"},
         {"--hashing", "In place of --rows: the ids are any 64-bit keys; suggests a capacity",
          &hashing_},
         {"--lookups-per-batch", "Without --spec: the table's ids in a global batch",
          &lookups_per_batch_, "K"},
         {"--spec", "Fill in this spec's tables; each line of the trace is a sample", &spec_.path,
          "SPEC"},
         spec_.set(),
         {"--column",
          "A column's name, position (from 1) or range (3-7, 3-). With --spec: FEATURE=COLUMN, or "
          "'*=15-40' for all features in order; by default, the column named after the feature",
          &columns_, "COLUMN"},
         {"--samples-per-batch", "With --spec: use this batch size instead of its global one",
          &samples_per_batch_, "N"},
         {"-o,--output", "Write the new spec, or one table's access block; - for stdout", &output_,
          "FILE"},
         {"--shuffle", "Profile the samples in a random order, instead of as stored",
          &order_.shuffle},
         {"--seed", "Seeds --shuffle (default: 0)", &seed_, "N"},
         {"--group-by", "Lines with the same value in this column are one sample", &order_.group_by,
          "COLUMN"},
         {"--keep",
          "With --group-by: whether a sample has a feature's first line, or all its lines", &keep_,
          "FEATURE=first|all"},
         {"--horizon",
          "For hashed tables: training is this many times as long as the trace (default: 10)",
          &horizon_, "TIMES"},
         {"--cold-misses",
          "Whether misses while a cache first fills are excluded (default) or counted",
          &cold_misses_,
          "HOW",
          false,
          {"count", "exclude"}},
         {"--tracked-rows", "Switch to sampling beyond this many distinct rows (default: 1.25M)",
          &tracked_rows_, "N"},
         {"--exact", "Never sample; memory then grows with the distinct rows", &exact_}}};
    for (Argument& argument : trace_.arguments()) usage.arguments.push_back(std::move(argument));
    return usage;
  }

  Exit run(bool json) override {
    const std::vector<std::filesystem::path> files = trace_files(paths());
    check_outputs({output_}, {files.begin(), files.end()}, /*json=*/false);
    if (std::ranges::count(trace_paths_, "-") + (spec_.path == "-" ? 1 : 0) > 1) {
      throw InputError("the spec and the trace, or two traces, cannot both be stdin",
                       "name one of them as a file");
    }
    spec_.files.outputs = {output_};
    if (spec_.path.empty()) {
      const TraceProfile profile = profile_one_table();
      print_notes(profile.notes, profile.table.warnings);
      if (!output_.empty()) internal::write_file(output_, to_json(profile.table.access));
      if (output_ != "-") print(json ? to_json(profile) : to_text(profile, text_options(spec_)));
    } else {
      const SpecProfile profile = profile_whole_spec();
      print_notes(profile.notes, warnings_of(profile));
      save_spec(profile.spec, output_);
      if (output_ != "-")
        print(json ? to_json(profile) : to_text(profile, output_, text_options(spec_)));
    }
    return Exit::kSuccess;
  }

 private:
  std::vector<std::filesystem::path> paths() const {
    return {trace_paths_.begin(), trace_paths_.end()};
  }

  TraceProfile profile_one_table() const {
    require(hashing_ || !rows_.empty(), "--rows is missing");
    require(!hashing_ || rows_.empty(), "--hashing suggests the rows, so it excludes --rows");
    require(hashing_ || !horizon_, "--horizon needs --hashing");
    require(!lookups_per_batch_.empty(), "--lookups-per-batch is missing");
    require(spec_.settings.empty(), "--set needs --spec");
    require(samples_per_batch_.empty(), "--samples-per-batch needs --spec");
    require(columns_.size() <= 1, "more than one --column needs --spec");
    const TraceColumn column{.name = columns_.empty() ? "" : columns_[0],
                             .num_embeddings = hashing_ ? 0 : count_from("--rows", rows_),
                             .raw_keys = hashing_};
    ProgressBar bar;
    return profile_trace(paths(), column, count_from("--lookups-per-batch", lookups_per_batch_),
                         options(bar));
  }

  SpecProfile profile_whole_spec() {
    require(rows_.empty() && lookups_per_batch_.empty(),
            "--spec gives the rows and the batch, so it excludes --rows and --lookups-per-batch");
    if (hashing_) {
      throw InputError("--spec says which tables are hashed, so it excludes --hashing",
                       "give --set 'tables[NAME].hashing={}'");
    }
    require(!output_.empty(), "-o is missing");
    std::vector<FeatureColumn> pairs;
    pairs.reserve(columns_.size());
    for (const std::string& text : columns_) pairs.push_back(feature_column_from(text));
    std::optional<std::int64_t> batch;
    if (!samples_per_batch_.empty()) batch = count_from("--samples-per-batch", samples_per_batch_);
    ProgressBar bar;
    // A guess at the keys would pass for a stated number, and overrule the trace.
    return profile_spec(paths(), spec_.load(/*pins_keys=*/false), pairs, batch, options(bar));
  }

  TraceProfileOptions options(ProgressBar& bar) const {
    TraceProfileOptions result{.trace = trace_.options(), .order = order_};
    if (seed_ && !order_.shuffle) throw InputError("--seed needs --shuffle", "leave it out");
    result.order.seed = static_cast<std::uint64_t>(seed_.value_or(0));
    profiler::read_keep(keep_, result.order);
    result.profile.horizon = horizon_;
    if (cold_misses_ == "count") result.profile.cold_misses = ColdMisses::kCount;
    if (exact_ && !tracked_rows_.empty()) {
      throw InputError("--exact excludes --tracked-rows", "keep one of the two");
    }
    if (exact_) result.profile.tracked_rows = ProfileOptions::kMaxTrackedRows;
    if (!tracked_rows_.empty()) {
      result.profile.tracked_rows = count_from("--tracked-rows", tracked_rows_);
    }
    result.progress = [&bar](std::int64_t samples, std::optional<double> share) {
      bar.update(fmt::format("{:.1f}M samples", static_cast<double>(samples) / 1e6),
                 share.value_or(-1));
      return true;
    };
    return result;
  }

  std::vector<std::string> trace_paths_;
  SampleOrder order_;
  std::optional<std::int64_t> seed_;
  std::vector<std::string> keep_;
  TraceArguments trace_;
  SpecArguments spec_;
  std::string rows_;
  std::string lookups_per_batch_;
  std::string samples_per_batch_;
  std::vector<std::string> columns_;
  std::string output_;
  std::string cold_misses_;
  std::string tracked_rows_;
  std::optional<double> horizon_;
  bool exact_ = false;
  bool hashing_ = false;
};

}  // namespace

std::unique_ptr<Command> profile_command() { return std::make_unique<ProfileCommand>(); }

}  // namespace rowstow::cli
