#include "feed.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <sstream>
#include <utility>

namespace rowstow::driver {

using std::int64_t;

namespace {

constexpr const char* kPositionKey = "rowstow.trace_position";

}  // namespace

Feed::Feed(const Spec& spec, const RunOptions& options)
    : spec_(spec),
      options_(options),
      layout_(batch_layout(spec)),
      source_(std::in_place, spec, options.source),
      last_(options.steps ? options.warmup + *options.steps : std::numeric_limits<int64_t>::max()) {
  if (!options.verify) return;
  reference_.emplace(spec, options.runtime);
  for (int rank = 0; rank < spec.topology.world_size; ++rank) gradients_.push_back(gradient(rank));
}

HostMatrix Feed::gradient(int rank) const { return made_up_gradient(layout_, rank); }

void Feed::resume(int64_t steps, const Metadata& saved) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(resumed_, true) || steps == 0) return;
  try {
    if (!source_->is_endless()) resume_note_ = resume_traces(saved);
    for (int64_t step = 0; source_->is_endless() && step < steps; ++step) follow(source_->next());
  } catch (const Error&) {
    failure_ = std::current_exception();  // for the first round, where the ranks share errors
  }
}

std::string Feed::resume_traces(const Metadata& saved) {
  const std::string from_start = "the trace is read from its start: ";
  TracePosition position;
  const auto entry = saved.find(kPositionKey);
  if (entry == saved.end() ||
      !(std::istringstream(entry->second) >> position.samples >> position.checksum)) {
    return from_start + "the checkpoint has no place in a trace";
  }
  const auto can_be_read_again = [](const Trace& trace) {
    std::error_code ignored;
    return trace.path != "-" && is_regular_file(trace.path, ignored);
  };
  if (!std::ranges::all_of(options_.source.traces, can_be_read_again)) {
    return from_start + "a pipe cannot be compared with the checkpoint's trace";
  }
  const bool same = skip_to(position);
  if (std::vector<HostBatch> next; same && !(next = source_->next()).empty()) {
    round_.batches.push_back(std::move(next));
    return fmt::format("the trace goes on after the {} samples that the checkpoint has trained on",
                       position.samples);
  }
  source_.emplace(spec_, options_.source);
  // Another trace may give the saved weights by chance, and yet another optimizer state.
  if (!same && reference_) reference_.emplace(spec_, options_.runtime);
  return from_start + (same ? "the checkpoint has trained on all of it"
                            : "the checkpoint was trained on another");
}

bool Feed::skip_to(TracePosition position) {
  try {
    while (source_->position().samples < position.samples) {
      const std::vector<HostBatch> batches =
          source_->next(position.samples - source_->position().samples);
      if (batches.empty()) break;
      follow(batches);
    }
  } catch (const InputError&) {
    return false;  // the checkpoint's samples were sound
  }
  return source_->position() == position;
}

Metadata Feed::metadata() const {
  if (source_->is_endless()) return {};
  const TracePosition position = source_->position();
  return {{kPositionKey, fmt::format("{} {}", position.samples, position.checksum)}};
}

std::vector<std::string> Feed::notes() const {
  std::vector<std::string> notes = source_->notes();
  if (!resume_note_.empty()) notes.push_back(resume_note_);
  return notes;
}

const Round& Feed::round(int64_t first) {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  if (round_.first == first) return round_;
  try {
    make_round(first);
  } catch (...) {
    failure_ = std::current_exception();
    throw;
  }
  return round_;
}

bool Feed::read_ahead(int64_t step) {
  while (round_.first + std::ssize(round_.batches) <= step) {
    // A trace is not read past the last step, where it might be at fault.
    if (!source_->is_endless() && round_.first + std::ssize(round_.batches) >= last_) return false;
    std::vector<HostBatch> batches = source_->next();
    if (batches.empty()) return false;
    round_.batches.push_back(std::move(batches));
  }
  return true;
}

void Feed::make_round(int64_t first) {
  // Long enough for a pipeline to settle, unless that takes too much memory.
  constexpr int64_t kMostSteps = 64;
  constexpr std::size_t kMostIntegers = 64 << 20;
  round_.batches.erase(round_.batches.begin(),
                       round_.batches.begin() + (round_.end - std::max<int64_t>(round_.first, 0)));
  round_.first = round_.end = first;
  const bool measured = first >= options_.warmup;
  const int64_t limit = std::min(first + kMostSteps, measured ? last_ : options_.warmup);
  for (std::size_t size = 0; round_.end < limit && size < kMostIntegers && read_ahead(round_.end);
       ++round_.end) {
    for (const HostBatch& batch : round_.batches[round_.end - first]) {
      size += batch.ids.size() + batch.offsets.size();
      int64_t lacking = 0;
      for (std::size_t f = 0; f < batch.samples.size(); ++f) {
        lacking = std::max(lacking, layout_.features[f].samples - batch.samples[f]);
      }
      if (measured) samples_ += batch_per_rank(spec_) - lacking;
    }
  }
  read_ahead(round_.end + pipeline_shape(spec_).window - 2);
  round_.share_done = options_.steps ? static_cast<double>(round_.end) / static_cast<double>(last_)
                                     : source_->share_read();

  round_.expected.clear();
  for (int64_t step = first; reference_ && step < round_.end; ++step) {
    const std::vector<HostBatch>& batches = round_.batches[step - first];
    for (std::size_t rank = 0; step + 1 == round_.end && rank < batches.size(); ++rank) {
      round_.expected.push_back(reference_->forward(batches[rank]));
    }
    follow(batches);
  }
}

void Feed::follow(const std::vector<HostBatch>& batches) {
  if (!reference_) return;
  for (std::size_t rank = 0; rank < batches.size(); ++rank) {
    reference_->backward(batches[rank], gradients_[rank]);
  }
  reference_->update({});
}

}  // namespace rowstow::driver
