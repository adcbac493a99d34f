#include "feed.hpp"

#include <algorithm>
#include <limits>

namespace rowstow::driver {

using std::int64_t;

Feed::Feed(const Spec& spec, const RunOptions& options)
    : spec_(spec),
      options_(options),
      layout_(batch_layout(spec)),
      source_(spec, options.source),
      last_(options.steps ? options.warmup + *options.steps : std::numeric_limits<int64_t>::max()) {
  if (!options.verify) return;
  reference_.emplace(spec, options.runtime);
  for (int rank = 0; rank < spec.topology.world_size; ++rank) gradients_.push_back(gradient(rank));
}

HostMatrix Feed::gradient(int rank) const { return made_up_gradient(layout_, rank); }

const Round& Feed::round(int64_t first, int64_t loaded) {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  if (round_.first == first) return round_;
  try {
    for (int64_t step = 0; first == 0 && step < loaded; ++step) {
      const std::vector<HostBatch> batches = source_.next();
      if (batches.empty()) break;
      follow(batches);
    }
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
    if (!source_.is_endless() && round_.first + std::ssize(round_.batches) >= last_) return false;
    std::vector<HostBatch> batches = source_.next();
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
                                     : source_.share_read();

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
