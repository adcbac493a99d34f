#include "feed.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace rowstow::driver {

using std::int64_t;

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

void Feed::start(const std::optional<CheckpointInfo>& loaded) {
  std::call_once(started_, [&] {
    try {
      if (loaded && reference_) reference_->start_from(options_.load, options_.load_options);
      if (loaded && !options_.load_options.weights_only) {
        steps_before_ = loaded->step;
        Resumption resumed = resume_source(source_, spec_, options_, *loaded);
        round_.batches = std::move(resumed.batches);
        resume_note_ = resumed.note;
      }
      source_->check_lengths();
    } catch (const Error&) {
      round_.batches.clear();
      round_.failure = std::current_exception();
    }
  });
}

void Feed::finish() {
  std::call_once(finished_, [&] {
    if (reference_) reference_->release_checkpoint();
  });
}

bool Feed::saves_after(int64_t steps) const {
  return options_.save_every && (steps_before_ + steps) % *options_.save_every == 0;
}

Bookmark Feed::bookmark(int64_t steps) const {
  const int64_t index = steps - round_.first - 1;
  return make_bookmark(*source_, index < 0 ? round_start_ : round_.batches[index].after,
                       steps == batches_made());
}

std::vector<std::string> Feed::notes() const {
  std::vector<std::string> notes = source_->notes();
  if (!resume_note_.empty()) notes.push_back(resume_note_);
  return notes;
}

const Round& Feed::round(int64_t first, bool stop) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(has_round_, true) && round_.first == first) return round_;
  if (stop) last_ = std::min(last_, batches_made());
  make_round(first);
  return round_;
}

bool Feed::read_ahead(int64_t step) {
  // A trace is not read past the last step, where it might be at fault; and a checkpoint needs the
  // source to stand at its step.
  const bool ends_at_last = !source_->is_endless() || !options_.save.empty();
  while (batches_made() <= step) {
    if (round_.failure || (ends_at_last && batches_made() >= last_)) return false;
    if (!round_.batches.empty() && saves_after(batches_made())) return false;
    try {
      std::vector<HostBatch> batches = source_->next();
      if (batches.empty()) return false;
      round_.batches.push_back({std::move(batches), source_->place()});
    } catch (const Error&) {
      round_.failure = std::current_exception();
    }
  }
  return true;
}

void Feed::make_round(int64_t first) {
  // Long enough for a pipeline to settle, unless that takes too much memory.
  constexpr int64_t kMostSteps = 64;
  constexpr std::size_t kMostIntegers = 64 << 20;
  if (const int64_t done = first - round_.first; done > 0) {
    round_start_ = std::move(round_.batches[done - 1].after);
    round_.batches.erase(round_.batches.begin(), round_.batches.begin() + done);
  }
  round_.first = round_.end = first;
  const bool measured = first >= options_.warmup;
  const int64_t limit = std::min({first + kMostSteps, last_, measured ? last_ : options_.warmup});
  for (std::size_t size = 0;
       round_.end < limit && size < kMostIntegers && read_ahead(round_.end);) {
    for (const HostBatch& batch : round_.batches[round_.end - first].by_rank) {
      size += batch.ids.size() + batch.offsets.size();
      int64_t lacking = 0;
      for (std::size_t f = 0; f < batch.samples.size(); ++f) {
        lacking = std::max(lacking, layout_.features[f].samples - batch.samples[f]);
      }
      if (measured) samples_ += batch_per_rank(spec_) - lacking;
    }
    if (saves_after(++round_.end)) break;
  }
  read_ahead(round_.end + pipeline_shape(spec_).window - 2);
  round_.share_done = options_.steps ? static_cast<double>(round_.end) / static_cast<double>(last_)
                                     : source_->share_read();

  round_.expected.clear();
  for (int64_t step = first; reference_ && step < round_.end; ++step) {
    const std::vector<HostBatch>& batches = round_.batches[step - first].by_rank;
    reference_->admit(batches);
    for (std::size_t rank = 0; step + 1 == round_.end && rank < batches.size(); ++rank) {
      round_.expected.push_back(reference_->forward(batches[rank]));
    }
    follow(batches);
  }
}

void Feed::follow(const std::vector<HostBatch>& batches) {
  for (std::size_t rank = 0; rank < batches.size(); ++rank) {
    reference_->backward(batches[rank], gradients_[rank]);
  }
  reference_->update({});
}

}  // namespace rowstow::driver
