#include "rowstow/runtime/runtime.hpp"

#include <fmt/format.h>

#include <atomic>

#include "checkpoint/checkpointer.hpp"
#include "exchange/rank_agreement.hpp"
#include "export/exporter.hpp"
#include "export/import.hpp"
#include "rowstow/runtime/internal/weights_file.hpp"
#include "stats/observer.hpp"
#include "step/pipeline.hpp"
#include "storage/row_io.hpp"
#include "storage/table_parts.hpp"

namespace rowstow {

struct Runtime::Parts {
  Parts(const Spec& spec, const Plan& plan, RuntimeOptions options)
      : context(spec, plan, std::move(options)) {}

  /// Runs one call of the API.
  template <class Body>
  auto call(Body body) {
    if (busy.exchange(true, std::memory_order_acquire)) {
      throw InputError("two threads are calling one runtime at once", "guard it with a mutex");
    }
    const auto release = [](std::atomic<bool>* flag) { flag->store(false); };
    const std::unique_ptr<std::atomic<bool>, decltype(release)> guard(&busy, release);
    if (failure) throw EnvironmentError(*failure);
    const DeviceScope scope(context.device);
    return body();
  }

  /// A failure leaves a step half enqueued, so it ends this rank, and with it the others.
  template <class Body>
  void step(Body body) {
    call([&] {
      try {
        body();
      } catch (const EnvironmentError& error) {
        failure = error;
        if (context.options.collectives) context.options.collectives->abort(error.what());
        throw;
      }
    });
  }

  /// A step that enqueues work on the caller's stream. `name` shows in a profile.
  template <class Body>
  void enqueue(const char* name, Stream stream, Body body) {
    step([&] {
      const ProfileRange range(context.device, name);
      context.device.check_caller(stream);
      body();
    });
  }

  template <class Body>
  auto settled(Body body) {
    step([&] { pipeline.settle(); });
    return call(body);
  }

  runtime::PartIo part(const std::string& table, TablePart which, std::int64_t first,
                       std::size_t words) {
    return {context, shards, remaps, rows, context.plan.table_named(table), which, first, words};
  }

  void require_no_gradient(const char* call) const {
    if (!pipeline.awaits_gradient()) return;
    throw InputError(fmt::format("{}: a batch is waiting for its gradient", call),
                     "call backward or skip first");
  }

  TrainingProgress progress() {
    return {pipeline.step(), pipeline.skipped_steps(), context.options.seed};
  }

  void resume(const TrainingProgress& progress) {
    if (progress.seed != context.options.seed) {
      pipeline.drop_side_lane();
      context.options.seed = progress.seed;
      shards.reseed();
    }
    pipeline.resume_at(progress.step, progress.skipped_steps);
  }

  runtime::SettledRank rank() { return {context, shards, remaps, rows, history}; }

  ExportInfo export_rank(const std::filesystem::path& file,
                         const std::optional<ExportOptions>& options) {
    return settled([&] {
      ExportInfo info = runtime::export_rank(rank(), exported, file, pipeline.step(), options);
      for (runtime::Shards* views : {&shards, pipeline.side_shards()}) {
        if (views != nullptr) views->set_marks(exported.shard_marks);
      }
      return info;
    });
  }

  runtime::Context context;
  runtime::ExportBase exported;
  runtime::Shards shards{context};
  runtime::RemapTables remaps{context, shards};
  runtime::KeyTables key_tables{context, shards};
  runtime::KeyIo keys{context, shards, key_tables};
  runtime::RowIo rows{context, shards, remaps, keys};
  runtime::Observer observer{context, shards, remaps, rows};
  runtime::Pipeline pipeline{context, shards, remaps, key_tables};
  runtime::SaveHistory history;
  std::atomic<bool> busy = false;
  std::optional<EnvironmentError> failure;
};

Runtime::Runtime(const Spec& spec, const Plan& plan, RuntimeOptions options) {
  const std::shared_ptr<Collectives> collectives = options.collectives;
  if (!collectives || collectives->world_size() == 1) {
    parts_ = std::make_unique<Parts>(spec, plan, std::move(options));
    return;
  }
  const std::shared_ptr<Device> device = options.device;
  try {
    parts_ = std::make_unique<Parts>(spec, plan, std::move(options));
  } catch (const std::exception& error) {
    runtime::report_failed_start(spec, device, *collectives, error);
    throw;
  }
  runtime::agree_on_start(parts_->context);
}

Runtime::Runtime(Runtime&&) noexcept = default;
Runtime& Runtime::operator=(Runtime&&) noexcept = default;
Runtime::~Runtime() = default;

const BatchLayout& Runtime::layout() const { return parts_->context.plan.batch; }
Device& Runtime::device() const { return parts_->context.device; }
int Runtime::rank() const { return parts_->context.plan.rank; }
int Runtime::window() const { return parts_->context.plan.pipeline.window; }
int Runtime::in_flight() const { return parts_->pipeline.in_flight(); }
std::int64_t Runtime::step() const { return parts_->pipeline.step(); }
MemoryBytes Runtime::carved_bytes() const { return parts_->context.arena.used(); }

void Runtime::prefetch(const Batch& batch, Stream stream) {
  parts_->enqueue("prefetch", stream, [&] { parts_->pipeline.prefetch(batch, stream); });
}

void Runtime::forward(void* output, Stream stream) {
  parts_->enqueue("forward", stream, [&] { parts_->pipeline.forward({output}, stream); });
}

void Runtime::backward(const void* gradient, const StepOptions& options, Stream stream) {
  parts_->enqueue("backward", stream, [&] {
    parts_->pipeline.backward({const_cast<void*>(gradient)}, options, stream);
  });
}

void Runtime::skip(Stream stream) {
  parts_->enqueue("skip", stream, [&] { parts_->pipeline.skip(stream); });
}

void Runtime::prepend(const Batch& batch, Stream stream) {
  parts_->enqueue("prepend", stream, [&] { parts_->pipeline.prepend(batch, stream); });
}

void Runtime::forward_features(std::span<const FeatureRows> outputs, Stream stream) {
  parts_->enqueue("forward", stream, [&] {
    parts_->pipeline.forward({nullptr, outputs, true}, stream);
  });
}

void Runtime::backward_features(std::span<const FeatureRows> gradients, const StepOptions& options,
                                Stream stream) {
  parts_->enqueue("backward", stream, [&] {
    parts_->pipeline.backward({nullptr, gradients, true}, options, stream);
  });
}

void Runtime::weight_gradients(std::span<const FeatureRows> gradients, float* result,
                               Stream stream) {
  parts_->enqueue("weigh_gradients", stream, [&] {
    parts_->pipeline.weigh_gradients({nullptr, gradients, true}, result, stream);
  });
}

void Runtime::synchronize() {
  parts_->step([&] { parts_->pipeline.synchronize(); });
}

void Runtime::poll() {
  parts_->step([&] { parts_->pipeline.poll(); });
}

void Runtime::recover() {
  parts_->step([&] { parts_->pipeline.recover(); });
}

Counters Runtime::counters() {
  return parts_->call([&] {
    parts_->pipeline.collect_finished();
    Counters counters = parts_->context.counters;
    counters.bytes_sent = parts_->context.exchanger.bytes_sent();
    counters.bytes_sent_across_hosts = parts_->context.exchanger.bytes_sent_across_hosts();
    return counters;
  });
}

void Runtime::take_scores(const std::function<void(const ScoreBlock&)>& visit) {
  parts_->call([&] { parts_->pipeline.take_scores(visit); });
}

void Runtime::set_frozen(const std::string& table, bool frozen) {
  parts_->settled([&] {
    const int index = parts_->context.plan.table_named(table);
    if (in_flight() > 0) {
      throw InputError("set_frozen: batches are in flight", "finish or skip them first");
    }
    parts_->pipeline.collect_finished();
    parts_->pipeline.drop_side_lane();
    parts_->shards.set_frozen(index, frozen);
  });
}

void Runtime::read_rows(const std::string& table, std::span<const std::int64_t> ids,
                        std::span<float> values) {
  parts_->settled(
      [&] { parts_->rows.read_rows(parts_->context.plan.table_named(table), ids, values); });
}

void Runtime::write_rows(const std::string& table, std::span<const std::int64_t> ids,
                         std::span<const float> values) {
  parts_->settled(
      [&] { parts_->rows.write_rows(parts_->context.plan.table_named(table), ids, values); });
}

std::vector<std::int64_t> Runtime::rows_of(const std::string& table,
                                           std::span<const std::int64_t> ids) {
  return parts_->settled(
      [&] { return parts_->rows.rows_of(parts_->context.plan.table_named(table), ids); });
}

std::vector<std::int64_t> Runtime::keys(const std::string& table) {
  return parts_->settled(
      [&] { return parts_->keys.keys_of(parts_->context.plan.table_named(table)); });
}

void Runtime::set_keys(const std::string& table, std::span<const std::int64_t> keys) {
  parts_->settled([&] {
    parts_->require_no_gradient("set_keys");
    const int index = parts_->context.plan.table_named(table);
    runtime::CollectiveSection(parts_->context).run([&] {
      parts_->keys.check_keys(index, keys);
      return std::string();
    });
    parts_->keys.set_keys(index, keys);
  });
}

void Runtime::read_part(const std::string& table, TablePart part, std::int64_t first,
                        std::span<std::uint32_t> words) {
  parts_->settled([&] { parts_->part(table, part, first, words.size()).read(words); });
}

void Runtime::write_part(const std::string& table, TablePart part, std::int64_t first,
                         std::span<const std::uint32_t> words) {
  parts_->settled([&] {
    if (part == TablePart::kLedger) parts_->require_no_gradient("write_part");
    parts_->part(table, part, first, words.size()).write(words);
    if (part == TablePart::kLedger) parts_->resume(parts_->progress());
  });
}

TrainingProgress Runtime::progress() {
  return parts_->settled([&] { return parts_->progress(); });
}

void Runtime::set_progress(const TrainingProgress& progress) {
  parts_->settled([&] {
    if (progress.skipped_steps < 0 || progress.skipped_steps > progress.step) {
      throw InputError(fmt::format("{} of {} steps cannot have been skipped",
                                   progress.skipped_steps, progress.step));
    }
    parts_->require_no_gradient("set_progress");
    parts_->resume(progress);
  });
}

Spec Runtime::observed_spec() {
  Spec spec;
  parts_->step([&] {
    parts_->pipeline.settle();
    parts_->pipeline.collect_finished();
    spec = parts_->observer.observed_spec();
  });
  return spec;
}

std::uint64_t Runtime::weights_checksum() {
  const std::uint64_t own = parts_->settled([&] { return parts_->rows.checksum(); });
  std::uint64_t sum = 0;
  for (const std::string& part : all_gather(fmt::format("{:016x}", own))) {
    sum += std::stoull(part, nullptr, 16);
  }
  return sum;
}

std::vector<std::string> Runtime::all_gather(const std::string& bytes) {
  std::vector<std::string> all;
  parts_->step([&] {
    ++parts_->context.counters.host_waits;
    all = parts_->context.exchanger.all_gather(bytes);
  });
  return all;
}

void Runtime::check_save(const std::filesystem::path& folder, const SaveOptions& options) {
  parts_->settled([&] { runtime::check_save(parts_->rank(), folder, options); });
}

void Runtime::save(const std::filesystem::path& folder, const Metadata& metadata,
                   const SaveOptions& options) {
  parts_->settled([&] {
    runtime::save_checkpoint(parts_->rank(), folder, {step(), parts_->pipeline.skipped_steps()},
                             metadata, options);
  });
}

CheckpointInfo Runtime::load(const std::filesystem::path& folder, const LoadOptions& options) {
  return parts_->settled([&] {
    parts_->require_no_gradient("load");
    try {
      const bool is_file = runtime::is_weights_file(folder);
      CheckpointInfo info = is_file ? runtime::import_weights(parts_->rank(), folder, options)
                                    : runtime::load_checkpoint(parts_->rank(), folder, options);
      TrainingProgress progress = parts_->progress();
      if (!options.weights_only && !is_file) {
        progress = {info.step, info.skipped_steps,
                    options.keep_seed ? progress.seed : info.seed.value_or(progress.seed)};
      }
      parts_->resume(progress);
      return info;
    } catch (const runtime::PartialLoad& error) {
      parts_->failure = error;
      throw;
    }
  });
}

ExportInfo Runtime::export_weights(const std::filesystem::path& file,
                                   const ExportOptions& options) {
  return parts_->export_rank(file, options);
}

ExportInfo Runtime::export_delta(const std::filesystem::path& file) {
  return parts_->export_rank(file, std::nullopt);
}

}  // namespace rowstow
