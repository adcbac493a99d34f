#include "resumption.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "bookmark.hpp"
#include "trace_set.hpp"

namespace rowstow::driver {
namespace {

using std::int64_t;

class Resumer {
 public:
  Resumer(std::optional<BatchSource>& source, const Spec& spec, const RunOptions& options,
          const CheckpointInfo& checkpoint)
      : source_(source),
        spec_(spec),
        options_(options),
        checkpoint_(checkpoint),
        saved_(read_bookmark(options.load, checkpoint.metadata)),
        same_seed_(checkpoint.seed.value_or(options.runtime.seed) == options.runtime.seed) {}

  Resumption resume() {
    if (source_->is_endless()) {
      resume_drawn_ids();
    } else {
      resume_traces();
    }
    return std::move(result_);
  }

 private:
  /// Whether only drawing the earlier steps again leads to the ids that the saved run would draw.
  bool must_draw_again() const {
    return !checkpoint_.seed || (same_seed_ && saved_.has_draws && !saved_.draw_memory);
  }

  void go_on_drawing() {
    const bool exact = same_seed_ && saved_.draw_memory;
    source_->go_on_drawing(exact ? saved_.place.draws : std::vector<DrawPlace>(),
                           exact ? std::string_view(*saved_.draw_memory) : "", checkpoint_.step);
  }

  void resume_drawn_ids() {
    if (saved_.has_position && !options_.save.empty() && !options_.source.draw_missing) {
      throw InputError(
          fmt::format("{}: was trained on a trace, and this run would go on with random ids",
                      options_.load.string()),
          "give the trace with --trace, or train on random ids with --draw-missing");
    }
    if (saved_.has_position || !must_draw_again()) return go_on_drawing();
    for (int64_t step = 0; step < checkpoint_.step; ++step) source_->next();
  }

  void resume_traces() {
    if (options_.from_start) return read_from_start("that was asked for");
    if (!saved_.has_position) return read_from_start("the checkpoint has no place in a trace");
    const bool files = std::ranges::all_of(options_.source.traces, can_be_read_again);
    if (!files && !saved_.has_head_checksum) {
      return read_from_start("a pipe cannot be compared with the checkpoint's trace");
    }
    if (saved_.fingerprint && !must_draw_again() &&
        saved_.fingerprint == source_->fingerprint(saved_.place)) {
      source_->go_to_in_traces(saved_.place);
    } else if (!read_up_to_bookmark(files)) {
      if (files) {
        result_.batches.clear();
        source_.emplace(spec_, options_.source);
      }
      return read_from_start("the checkpoint was trained on another");
    }
    if (!must_draw_again()) go_on_drawing();

    const int64_t samples = saved_.place.position.samples;
    if (!read_batch()) {
      throw InputError(fmt::format("{}: has trained on all {} samples of this trace",
                                   options_.load.string(), samples),
                       "give --from-start to train on them again, or give another trace");
    }
    result_.note = fmt::format(
        "the trace goes on after the {} samples that the checkpoint has trained on", samples);
  }

  void read_from_start(const char* reason) {
    go_on_drawing();
    result_.note = fmt::format("the trace is read from its start: {}", reason);
  }

  bool read_batch(int64_t most_samples = std::numeric_limits<int64_t>::max()) {
    std::vector<HostBatch> batches = source_->next(most_samples);
    if (batches.empty()) return false;
    result_.batches.push_back({std::move(batches), source_->place()});
    return true;
  }

  /// False if the traces do not start with the checkpoint's samples. A pipe's batches are then in
  /// the result, since it cannot be read again.
  bool read_up_to_bookmark(bool files) {
    const TracePosition wanted = saved_.place.position;
    const auto left = [&] { return wanted.samples - source_->position().samples; };
    try {
      while (left() > 0 && source_->position().samples < TracePosition::kHeadSamples) {
        if (!read_batch(left())) return false;
      }
      if (saved_.has_head_checksum && source_->position().head_checksum != wanted.head_checksum) {
        return false;
      }
      result_.batches.clear();
      while (left() > 0 && !source_->next(left()).empty()) {
      }
    } catch (const InputError&) {
      if (!files) throw;
      return false;  // the checkpoint's samples were sound
    }
    const bool same = left() == 0 && source_->position().checksum == wanted.checksum;
    if (same || files) return same;
    throw InputError(
        fmt::format("the piped trace starts as the one that {} was trained on, but differs within "
                    "its first {} samples",
                    options_.load.string(), wanted.samples),
        "give --from-start to train on all of it");
  }

  std::optional<BatchSource>& source_;
  const Spec& spec_;
  const RunOptions& options_;
  const CheckpointInfo& checkpoint_;
  const Bookmark saved_;
  const bool same_seed_;
  Resumption result_;
};

}  // namespace

Resumption resume_source(std::optional<BatchSource>& source, const Spec& spec,
                         const RunOptions& options, const CheckpointInfo& checkpoint) {
  return Resumer(source, spec, options, checkpoint).resume();
}

}  // namespace rowstow::driver
