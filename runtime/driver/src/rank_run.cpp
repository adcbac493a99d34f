#include "rank_run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "rowstow/driver/counting_allocator.hpp"
#include "rowstow/runtime/internal/handles.hpp"
#include "saver.hpp"

namespace rowstow::driver {
namespace {

using std::int64_t;
using Clock = std::chrono::steady_clock;

double ms_between(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double, std::milli>(to - from).count();
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return values.empty() ? 0 : *middle;
}

/// Every rank's values, one rank after another.
template <class Value>
std::vector<Value> gather(Runtime& runtime, std::span<const Value> own) {
  static_assert(std::is_trivially_copyable_v<Value>);
  std::string all;
  for (const std::string& part :
       runtime.all_gather({reinterpret_cast<const char*>(own.data()), own.size_bytes()})) {
    all += part;
  }
  std::vector<Value> values(all.size() / sizeof(Value));
  std::memcpy(values.data(), all.data(), all.size());
  return values;
}

class RankRun {
 public:
  RankRun(const Spec& spec, const Plan& plan, const RunOptions& options, Feed& feed,
          RuntimeOptions settings)
      : options_(options),
        feed_(feed),
        device_(*settings.device),
        timed_(settings.time_stages),
        allocator_(device_),
        stream_(runtime::make_stream(device_)),
        output_(device_, batch_layout(spec).output_bytes),
        gradient_(device_, output_.size()),
        runtime_(spec, plan, (settings.allocator = &allocator_, std::move(settings))) {}

  RunReport run() {
    HostMatrix gradient = feed_.gradient(runtime_.rank());
    device_.copy_async(gradient_.data(), gradient.data(), gradient.size(), stream_);
    device_.finish(stream_);
    std::optional<CheckpointInfo> loaded;
    if (!options_.load.empty()) loaded = runtime_.load(options_.load, options_.load_options);
    Saver saver(runtime_, options_, feed_, loaded ? loaded->metadata : Metadata{});
    feed_.start(loaded);
    if (options_.before_training) options_.before_training();

    try {
      train_rounds(saver);
    } catch (const BatchError&) {
      failure_ = std::current_exception();
      runtime_.recover();
    }
    feed_.finish();
    if (!failure_ && !stopped_ && done_ <= options_.warmup) {
      failure_ = std::make_exception_ptr(InputError(
          fmt::format("the trace ends after {} steps, so none is left to measure", done_),
          "use a shorter warm-up, a smaller batch or a longer trace"));
    }
    if (failure_) saver.save_and_throw(failure_);
    saver.save();
    RunReport result = stopped_ ? RunReport{.stopped = true} : report(warm_, done_);
    result.saved = saver.has_saved();
    result.last_step = runtime_.step();
    return result;
  }

 private:
  void train_rounds(Saver& saver) {
    warm_ = runtime_.counters();
    while (const Round* round = next_round()) {
      train(*round);
      done_ = round->end;
      if (done_ <= options_.warmup) warm_ = runtime_.counters();
      // This starts the statistics afresh.
      if (done_ == options_.warmup && options_.observe) runtime_.observed_spec();
      if (options_.progress && runtime_.rank() == 0) options_.progress(done_, round->share_done);
      if (feed_.saves_after(done_)) saver.save();
    }
  }

  /// Null at the end, for whatever reason. It is made between two meetings of all ranks: none still
  /// reads the last round, and all start together.
  const Round* next_round() {
    const bool asked = options_.stop_requested && options_.stop_requested();
    for (const std::string& word : runtime_.all_gather(asked ? "stop" : "")) {
      stopped_ = stopped_ || !word.empty();
    }
    const Round& round = feed_.round(done_, stopped_);
    const std::size_t own = round.batches.size();
    const std::vector<std::size_t> batches = gather<std::size_t>(runtime_, {&own, 1});
    const bool alike = std::ranges::count(batches, own) == std::ssize(batches);
    if (alike && round.end > done_) return &round;
    share_failure(round.failure);
    if (!alike && !failure_ && !stopped_) {
      failure_ = std::make_exception_ptr(InputError("the ranks see traces of different lengths",
                                                    "name files that all ranks share"));
    }
    return nullptr;
  }

  /// If the source has failed on any rank, it fails all.
  void share_failure(const std::exception_ptr& own) {
    std::string message;
    try {
      if (own) std::rethrow_exception(own);
    } catch (const Cancelled&) {
      stopped_ = true;  // only within one process, where the ranks share a source
    } catch (const Error& error) {
      failure_ = own;
      message = error.what();
    }
    const std::vector<std::string> all = runtime_.all_gather(message);
    for (std::size_t rank = 0; rank < all.size() && !failure_; ++rank) {
      if (all[rank].empty()) continue;
      failure_ = std::make_exception_ptr(InputError(fmt::format("rank {}: {}", rank, all[rank])));
    }
  }

  void train(const Round& round) {
    const bool measured = round.first >= options_.warmup;
    const Counters before = runtime_.counters();
    auto stages = before.stage_seconds;
    const Clock::time_point start = Clock::now();
    Clock::time_point last = start;
    for (int64_t step = round.first; step < round.end; ++step) {
      for (int64_t next = step - round.first + runtime_.in_flight();
           runtime_.in_flight() < runtime_.window() && next < std::ssize(round.batches); ++next) {
        runtime_.prefetch(round.batches[next].by_rank[runtime_.rank()].view(), stream_);
      }
      runtime_.forward(output_.data(), stream_);
      runtime_.backward(gradient_.data(), {}, stream_);
      // Taking them keeps the export going, so that its cost is measured.
      runtime_.take_scores([](const ScoreBlock&) {});
      if (!measured) continue;
      const Clock::time_point now = Clock::now();
      step_ms_.push_back(ms_between(std::exchange(last, now), now));
      if (!timed_) continue;
      const auto earlier = std::exchange(stages, runtime_.counters().stage_seconds);
      for (std::size_t s = 0; s < stages.size(); ++s) {
        stage_ms_[s].push_back(1e3 * (stages[s] - earlier[s]));
      }
    }
    const Counters after = runtime_.counters();
    runtime_.synchronize();
    if (measured) {
      own_.seconds += ms_between(start, Clock::now()) / 1e3;
      own_.host_waits += after.host_waits - before.host_waits;
      own_.back_pressure_waits += after.back_pressure_waits - before.back_pressure_waits;
      own_.bytes_sent += after.bytes_sent - before.bytes_sent;
      own_.bytes_sent_across_hosts +=
          after.bytes_sent_across_hosts - before.bytes_sent_across_hosts;
      own_.spilled_batches += after.spilled_batches - before.spilled_batches;
    }
    if (feed_.reference() == nullptr) return;
    HostMatrix output(runtime_.layout());
    device_.copy_async(output.data(), output_.data(), output.size(), stream_);
    device_.finish(stream_);
    deviation_.merge(feed_.reference()->compare(round.expected[runtime_.rank()], output));
  }

  Totals totals(const Counters& counters, int64_t steps) {
    Totals sums{steps, std::vector<TableCounters>(counters.tables.size())};
    const std::vector<TableCounters> all = gather<TableCounters>(runtime_, counters.tables);
    for (std::size_t i = 0; i < all.size(); ++i) sums.tables[i % sums.tables.size()] += all[i];
    return sums;
  }

  Deviation worst_deviation() {
    deviation_.merge(feed_.reference()->compare_weights(runtime_));
    const std::vector<double> ratios = gather<double>(runtime_, {&deviation_.ratio, 1});
    const std::vector<int64_t> values = gather<int64_t>(runtime_, {&deviation_.values, 1});
    const std::vector<std::string> places = runtime_.all_gather(deviation_.where);
    Deviation worst;
    for (std::size_t rank = 0; rank < places.size(); ++rank) {
      worst.merge({ratios[rank], places[rank], values[rank]});
    }
    return worst;
  }

  RunReport report(const Counters& warm, int64_t steps) {
    RunReport report{.backend = device_.backend(), .device = device_.description()};
    Counters counters = runtime_.counters();
    report.whole = totals(counters, steps);
    for (std::size_t t = 0; t < warm.tables.size(); ++t) counters.tables[t] -= warm.tables[t];
    report.steady = totals(counters, steps - options_.warmup);

    own_.hbm_bytes = allocator_.hbm.peak;
    own_.host_bytes = allocator_.host.peak;
    own_.carved_hbm_bytes = runtime_.carved_bytes().hbm.total();
    own_.carved_host_bytes = runtime_.carved_bytes().host.total();
    own_.step_ms = median(step_ms_);
    for (std::size_t s = 0; s < stage_ms_.size(); ++s) own_.stage_ms[s] = median(stage_ms_[s]);
    report.ranks = gather<RankReport>(runtime_, {&own_, 1});
    StageTimes slowest{};
    double seconds = 0;
    for (const RankReport& rank : report.ranks) {
      report.step_ms = std::max(report.step_ms, rank.step_ms);
      seconds = std::max(seconds, rank.seconds);
      for (std::size_t s = 0; s < slowest.size(); ++s) {
        slowest[s] = std::max(slowest[s], rank.stage_ms[s]);
      }
    }
    if (timed_) report.stage_ms = slowest;
    report.samples_per_s = static_cast<double>(feed_.samples()) / seconds;
    report.skipped_steps = runtime_.progress().skipped_steps;
    if (options_.checksum) report.weights_checksum = runtime_.weights_checksum();
    if (feed_.reference() != nullptr) report.deviation = worst_deviation();
    if (options_.observe) report.observed = runtime_.observed_spec();
    report.notes = feed_.notes();
    return report;
  }

  const RunOptions& options_;
  Feed& feed_;
  Device& device_;
  bool timed_;
  // The runtime comes last: its destructor waits for the work that uses the others.
  CountingAllocator allocator_;
  runtime::OwnedStream stream_;
  Buffer output_, gradient_;
  Runtime runtime_;

  /// This run's steps, and the counters at the end of its warm-up.
  int64_t done_ = 0;
  Counters warm_;
  bool stopped_ = false;
  /// What ended the run with the weights still sound, on all ranks alike.
  std::exception_ptr failure_;

  RankReport own_;
  std::vector<double> step_ms_;
  std::array<std::vector<double>, StageTimes{}.size()> stage_ms_;
  Deviation deviation_;
};

}  // namespace

RunReport run_rank(const Spec& spec, const Plan& plan, const RunOptions& options, Feed& feed,
                   const std::shared_ptr<Device>& device,
                   const std::shared_ptr<Collectives>& collectives) {
  RuntimeOptions settings = options.runtime;
  settings.device = device;
  settings.collectives = collectives;
  settings.time_stages |= device->is_host();
  RunReport report = RankRun(spec, plan, options, feed, std::move(settings)).run();
  report.collectives = collectives->name();
  return report;
}

}  // namespace rowstow::driver
