#include "training.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "../emulator/emulator.hpp"
#include "rowstow/driver/counting_allocator.hpp"
#include "rowstow/runtime/internal/handles.hpp"
#include "rowstow/runtime/internal/hash.hpp"

namespace rowstow::testing {
namespace {

using driver::HostMatrix;
using driver::Reference;
using std::int64_t;

void copy_now(Device& device, void* to, const void* from, Bytes bytes) {
  if (bytes > 0) device.copy_async(to, from, bytes, nullptr);
  device.finish(nullptr);
}

Buffer uploaded(Device& device, HostMatrix matrix) {
  Buffer buffer(device, matrix.size());
  copy_now(device, buffer.data(), matrix.data(), matrix.size());
  return buffer;
}

HostMatrix downloaded(Device& device, const BatchLayout& layout, const Buffer& buffer) {
  HostMatrix matrix(layout);
  copy_now(device, matrix.data(), buffer.data(), matrix.size());
  return matrix;
}

Buffer all_ones(Device& device, const BatchLayout& layout) {
  HostMatrix ones(layout);
  for (std::size_t f = 0; f < layout.features.size(); ++f) {
    const FeatureLayout& feature = layout.features[f];
    const int64_t rows = feature.sequence ? layout.id_capacity[feature.table] : feature.samples;
    for (int64_t i = 0; i < rows * feature.columns; ++i) {
      ones.set(f, i / feature.columns, i % feature.columns, 1);
    }
  }
  return uploaded(device, std::move(ones));
}

RuntimeOptions on_device(RuntimeOptions options, std::shared_ptr<Device> device) {
  options.device = std::move(device);
  return options;
}

HostMatrix gradient_of(const BatchLayout& layout, const Step& step, std::size_t rank) {
  return driver::made_up_gradient(layout, step.gradient_seed + rank);
}

void admit(Reference& reference, const Step& step) {
  const bool admits = step.action == Action::kTrain || step.action == Action::kSkipAfterForward ||
                      (step.action == Action::kSkipBeforeForward && step.prepended);
  if (admits) reference.admit(step.batches);
}

void follow(Reference& reference, const BatchLayout& layout, const Step& step) {
  if (step.action != Action::kTrain) return;
  for (std::size_t rank = 0; rank < step.batches.size(); ++rank) {
    reference.backward(step.batches[rank], gradient_of(layout, step, rank));
  }
  reference.update(step.options);
}

/// A batch's arrays, one after another.
struct PackedBatch {
  PackedBatch(const HostBatch& source, bool narrow) : batch(source.view()) {
    for (Indices* indices : {&batch.ids, &batch.offsets}) {
      indices->width = narrow ? 4 : 8;
      for (const int64_t value : indices == &batch.ids ? source.ids : source.offsets) {
        bytes.append(reinterpret_cast<const char*>(&value), indices->width);
      }
    }
    for (const std::span<const float> floats : {batch.weights, batch.scores}) {
      bytes.append(reinterpret_cast<const char*>(floats.data()), floats.size_bytes());
    }
  }

  Batch at(const void* data) const {
    Batch placed = batch;
    const auto* next = static_cast<const char*>(data);
    placed.ids.data = next;
    placed.offsets.data = next += batch.ids.size * batch.ids.width;
    next += batch.offsets.size * batch.offsets.width;
    placed.weights = {reinterpret_cast<const float*>(next), batch.weights.size()};
    placed.scores = {placed.weights.data() + batch.weights.size(), batch.scores.size()};
    return placed;
  }

  /// The same arrays, cut into features.
  std::vector<FeatureIds> features_at(const void* data, const HostBatch& source, const Spec& spec,
                                      const BatchLayout& layout) const {
    const Batch placed = at(data);
    const auto cut = [](Indices all, int64_t first, int64_t count) {
      all.data = static_cast<const char*>(all.data) + first * all.width;
      all.size = count;
      return all;
    };
    std::vector<FeatureIds> features;
    int64_t bag = 0;
    for (const int64_t samples : source.samples) {
      const Table& table = spec.tables[layout.features[features.size()].table];
      const bool scored = table.pruning && table.pruning->has_scores() && !source.scores.empty();
      const int64_t first = source.offsets[bag];
      features.push_back({cut(placed.ids, first, source.offsets[bag + samples] - first),
                          cut(placed.offsets, bag, samples + 1), first,
                          table.weighted ? placed.weights.data() + first : nullptr,
                          scored ? placed.scores.data() + first : nullptr});
      bag += samples;
    }
    return features;
  }

  Batch batch;
  std::string bytes;
};

/// Each feature's rows within one matrix.
std::vector<FeatureRows> rows_in(const Buffer& matrix, const BatchLayout& layout,
                                 const HostBatch& batch) {
  std::vector<FeatureRows> rows;
  std::map<std::size_t, int64_t> sequence_rows;
  int64_t bag = 0;
  for (const FeatureLayout& feature : layout.features) {
    const int64_t end = bag + batch.samples[rows.size()];
    const int64_t first = feature.sequence ? sequence_rows[feature.table] : 0;
    rows.push_back(
        {static_cast<std::byte*>(matrix.data()) + feature.offset + first * feature.stride,
         feature.stride});
    if (feature.sequence) sequence_rows[feature.table] += batch.offsets[end] - batch.offsets[bag];
    bag = end;
  }
  return rows;
}

/// One rank's buffers for a whole script, so that it never has to wait.
class Caller {
 public:
  Caller(Device& device, const Spec& spec, const Script& script, int rank, const Setup& setup)
      : device_(device),
        spec_(spec),
        layout_(batch_layout(spec)),
        script_(script),
        rank_(rank),
        seed_(setup.seed),
        by_feature_(setup.by_feature),
        settles_(setup.settles) {
    const BatchLayout& layout = layout_;
    HostMatrix rubbish(layout);
    std::memset(rubbish.data(), 0x7F, rubbish.size());
    Bytes longest = 0;
    for (std::size_t i = 0; i < script.size(); ++i) {
      const HostBatch& batch = script[i].batches[rank];
      const bool fits =
          std::ranges::all_of(batch.ids, [](int64_t id) { return id == int32_t(id); });
      steps_.push_back({PackedBatch(batch, fits && chooses(i, 0)),
                        // Outputs by feature have no rows for the samples that a batch lacks.
                        uploaded(device, by_feature(i, 7) ? HostMatrix(layout) : rubbish),
                        uploaded(device, gradient_of(layout, script[i], rank)),
                        Buffer(device, 4 * std::ssize(batch.ids) + 4)});
      longest = std::max<Bytes>(longest, std::ssize(steps_.back().input.bytes));
    }
    for (int i = 0; i < 2; ++i) {
      streams_[i] = runtime::make_stream(device);
      inputs_[i] = Buffer(device, longest);
    }
  }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller() {
    try {
      for (Stream stream : streams_) device_.finish(stream);
    } catch (const Error&) {
      // A test made the device fail.
    }
  }

  void run(Runtime& runtime, const Setup& setup) {
    const bool prefetch_after_forward = setup.prefetch_after_forward;
    std::size_t next = 0;
    const auto fill = [&] {
      while (next < script_.size() && runtime.in_flight() < runtime.window()) {
        if (!script_[next].prepended) hand_over(runtime, next);
        ++next;
      }
    };
    for (std::size_t i = 0; i < script_.size(); ++i) {
      if (!prefetch_after_forward || runtime.in_flight() == 0) fill();
      const Step& step = script_[i];
      if (step.prepended) hand_over(runtime, i);
      if (step.action != Action::kSkipBeforeForward) forward(runtime, i);
      if (prefetch_after_forward) fill();
      // By the rank's own choice: a call that is local must not put the ranks out of step.
      if (settles_ && chooses(i + rank_, 10) == 1) runtime.progress();
      if (setup.at_moment) setup.at_moment(runtime, 2 * i);
      if (step.action == Action::kTrain) {
        backward(runtime, i);
      } else if (step.action != Action::kEvaluate) {
        runtime.skip(streams_[chooses(i, 4)]);
      }
      if (setup.at_moment) setup.at_moment(runtime, 2 * i + 1);
      if (chooses(i, 5) == 1) take_scores(runtime);
    }
    runtime.synchronize();
    take_scores(runtime);
  }

  void check(Reference& reference, RankOutcome& outcome) {
    for (std::size_t i = 0; i < script_.size(); follow(reference, layout_, script_[i++])) {
      check_scores(reference, outcome);
      const Step& step = script_[i];
      const HostBatch& batch = step.batches[rank_];
      admit(reference, step);
      if (step.action == Action::kSkipBeforeForward) continue;
      HostMatrix output = downloaded(device_, layout_, steps_[i].output);
      outcome.outputs = runtime::hash_of(output.data(), output.size(), outcome.outputs);
      outcome.deviation.merge(reference.compare(reference.forward(batch), output));
      if (!step.weight_gradients || step.action != Action::kTrain) continue;
      std::vector<float> found(batch.ids.size());
      copy_now(device_, found.data(), steps_[i].weight_gradients.data(), 4 * std::ssize(found));
      outcome.deviation.merge(reference.compare(
          reference.weight_gradients(batch, gradient_of(layout_, step, rank_)), found));
    }
    check_scores(reference, outcome);
  }

 private:
  struct Buffers {
    PackedBatch input;
    Buffer output, gradient, weight_gradients;
  };

  void take_scores(Runtime& runtime) {
    runtime.take_scores([&](const ScoreBlock& block) {
      scores_.insert({block.step, {block, {block.rows.begin(), block.rows.end()}}});
    });
  }

  void check_scores(const Reference& reference, RankOutcome& outcome) const {
    if (!scores_.contains(reference.step())) return;
    auto [block, rows] = scores_.at(reference.step());
    block.rows = rows;
    outcome.deviation.merge(reference.compare(block));
  }

  int chooses(std::size_t step, int choice) const {
    return static_cast<int>(runtime::hash_of(&step, sizeof step, seed_) >> choice & 1);
  }

  /// Choice 6 is the batch's, and the later ones are its passes'.
  bool by_feature(std::size_t i, int choice) const {
    return script_[i].prepended || (by_feature_ && chooses(i, 6) == 1 && chooses(i, choice) == 1);
  }

  void forward(Runtime& runtime, std::size_t i) {
    const Buffer& output = steps_[i].output;
    Stream stream = streams_[chooses(i, 3)];
    if (!by_feature(i, 7)) return runtime.forward(output.data(), stream);
    runtime.forward_features(rows_in(output, layout_, script_[i].batches[rank_]), stream);
  }

  void backward(Runtime& runtime, std::size_t i) {
    const Step& step = script_[i];
    Stream stream = streams_[chooses(i, 4)];
    StepOptions options = step.options;
    if (step.weight_gradients) {
      options.weight_gradients = static_cast<float*>(steps_[i].weight_gradients.data());
    }
    if (!by_feature(i, 8)) return runtime.backward(steps_[i].gradient.data(), options, stream);
    const auto rows = rows_in(steps_[i].gradient, layout_, step.batches[rank_]);
    if (step.weight_gradients && chooses(i, 9) == 1) {
      runtime.weight_gradients(rows, std::exchange(options.weight_gradients, nullptr), stream);
    }
    runtime.backward_features(rows, options, stream);
  }

  void hand_over(Runtime& runtime, std::size_t i) {
    const PackedBatch& input = steps_[i].input;
    const int lane = chooses(i, 1);
    const bool on_device = chooses(i, 2) == 1 || by_feature(i, 6);
    std::vector<char> on_host(input.bytes.begin(), input.bytes.end());
    Batch batch = input.at(on_device ? inputs_[lane].data() : on_host.data());
    std::vector<FeatureIds> features;
    if (by_feature(i, 6)) {
      features = input.features_at(inputs_[lane].data(), script_[i].batches[rank_], spec_, layout_);
      batch = {.features = features};
    }
    batch.on_device = on_device;
    batch.training = script_[i].action != Action::kEvaluate;
    if (on_device) {
      device_.copy_async(inputs_[lane].data(), input.bytes.data(), std::ssize(input.bytes),
                         streams_[lane]);
    }
    (runtime.*(script_[i].prepended ? &Runtime::prepend : &Runtime::prefetch))(batch,
                                                                               streams_[lane]);
    std::ranges::fill(on_host, -1);
    device_.zero_async(inputs_[lane].data(), inputs_[lane].size(), streams_[lane]);
  }

  Device& device_;
  const Spec& spec_;
  BatchLayout layout_;
  const Script& script_;
  int rank_;
  std::uint64_t seed_;
  bool by_feature_, settles_;
  std::vector<Buffers> steps_;
  /// By step, each with a copy of its rows.
  std::map<int64_t, std::pair<ScoreBlock, std::vector<RowScore>>> scores_;
  runtime::OwnedStream streams_[2];
  Buffer inputs_[2];
};

}  // namespace

Trainer::Trainer(const Case& problem, std::shared_ptr<Device> device, RuntimeOptions options)
    : spec_(problem.spec),
      device_(std::move(device)),
      output_(*device_, batch_layout(spec_).output_bytes),
      ones_(all_ones(*device_, batch_layout(spec_))),
      runtime_(spec_, problem.plan, on_device(std::move(options), device_)) {}

void Trainer::step(const HostBatch& batch, const StepOptions& options) {
  prefetch(batch);
  forward();
  backward(options);
}

HostMatrix Trainer::output() { return downloaded(*device_, runtime_.layout(), output_); }

std::vector<float> Trainer::row(const std::string& table, int64_t id) {
  std::vector<float> values(std::ranges::find(spec_.tables, table, &Table::name)->embedding_dim);
  runtime_.read_rows(table, {&id, 1}, values);
  return values;
}

std::uint64_t Outcome::outputs() const {
  std::uint64_t hash = 0;
  for (const RankOutcome& rank : ranks) hash = runtime::hash_of(&rank.outputs, 8, hash);
  return hash;
}

std::string Outcome::mismatch() const {
  driver::Deviation worst;
  for (const RankOutcome& rank : ranks) worst.merge(rank.deviation);
  return worst.values == 0 ? "nothing was compared" : worst.within_rounding() ? "" : worst.where;
}

TableCounters Outcome::totals() const {
  TableCounters sum;
  for (const RankOutcome& rank : ranks) {
    for (const TableCounters& table : rank.counters.tables) sum += table;
  }
  return sum;
}

RankOutcome train_rank(const Case& problem, const Script& script, const Setup& setup,
                       std::shared_ptr<Collectives> collectives) {
  const int rank = collectives->rank();
  std::shared_ptr<Device> device = make_device(setup.machine, rank, setup.threads);
  if (setup.wrap_device) device = setup.wrap_device(device);
  driver::CountingAllocator allocator(*device);
  RuntimeOptions options = on_device(setup.options, device);
  options.allocator = &allocator;
  options.collectives = !setup.nccl ? std::move(collectives)
                        : setup.machine == Machine::kEmulator
                            ? emulated::make_nccl(*collectives, *device)
                            : make_nccl_collectives(*collectives, *device);

  const BatchLayout layout = batch_layout(problem.spec);
  Caller caller(*device, problem.spec, script, rank, setup);
  Runtime runtime(setup.planned_for.value_or(problem.spec), problem.plan, options);
  if (!setup.load.empty()) runtime.load(setup.load);
  caller.run(runtime, setup);
  if (!setup.save.empty()) runtime.save(setup.save);

  RankOutcome outcome{.counters = runtime.counters(), .step = runtime.step()};
  Reference reference(problem.spec, options);
  for (const Step& step : setup.earlier) {
    admit(reference, step);
    follow(reference, layout, step);
  }
  caller.check(reference, outcome);
  outcome.deviation.merge(reference.compare_weights(runtime));
  outcome.weights = runtime.weights_checksum();
  outcome.hbm_peak = allocator.hbm.peak;
  outcome.host_peak = allocator.host.peak;
  return outcome;
}

Outcome train(const Case& problem, const Script& script, const Setup& setup) {
  emulator::configure({.seed = setup.seed, .guard_device_memory = setup.seed % 16 == 9});
  Outcome outcome{std::vector<RankOutcome>(problem.spec.topology.world_size)};
  run_ranks(
      problem.spec.topology.world_size,
      [&](const std::shared_ptr<Collectives>& group) {
        outcome.ranks[group->rank()] = train_rank(problem, script, setup, group);
      },
      setup.peers);
  emulator::configure({});
  return outcome;
}

}  // namespace rowstow::testing
