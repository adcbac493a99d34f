#include "rowstow/driver/batch_source.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "id_laws.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/runtime/internal/hash.hpp"
#include "trace_set.hpp"

namespace rowstow::driver {
namespace {

using std::int64_t;

/// Starting away from 0 and 1 keeps rounding errors from adding an id to a whole mean.
constexpr double kFirstOwed = 0.5 + 0x1p-13;

struct FeatureSource {
  Feature feature;
  /// Of one rank.
  int64_t samples = 0;
  /// The global batch, unless a trace has the feature.
  ColumnIds column;
};

struct TableSource {
  /// Into the features, which are in the spec's order.
  std::size_t first_feature = 0, end_feature = 0;
  std::unique_ptr<IdLaw> law;
  std::uint64_t seed = 0;
  Random random{seed};
  /// As in DrawPlace.
  std::uint64_t key = 0;
  double owed = kFirstOwed;
  bool draws = false;
};

/// Takes a table's key, a count and that many integers from the front of a draw memory.
std::pair<std::uint64_t, std::vector<int64_t>> take_entry(std::string_view& memory) {
  const auto take = [&](std::size_t most) {
    std::vector<int64_t> values(std::min(most, memory.size() / 8));
    std::copy_n(memory.data(), 8 * values.size(), reinterpret_cast<char*>(values.data()));
    memory.remove_prefix(8 * values.size());
    return values;
  };
  const std::vector<int64_t> head = take(2);
  return {head[0], take(head[1])};
}

}  // namespace

struct BatchSource::State {
  void draw(TableSource& table);

  TraceSet traces;
  int ranks = 1;
  int64_t global_samples = 0;
  bool weighted = false;
  std::vector<std::size_t> order;
  std::vector<TableSource> tables;
  std::vector<FeatureSource> features;
  std::vector<std::string> notes;
};

void BatchSource::State::draw(TableSource& table) {
  std::vector<FeatureSource*> drawn;
  for (std::size_t f = table.first_feature; f < table.end_feature; ++f) {
    if (traces.has(f)) continue;
    drawn.push_back(&features[f]);
    features[f].column.lengths.clear();
  }
  // Rank by rank, so that none gets more than its mean, rounded up.
  int64_t count = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    for (FeatureSource* source : drawn) {
      for (int64_t sample = 0; sample < source->samples; ++sample) {
        const auto length = static_cast<std::int32_t>(table.owed += source->feature.pooling_factor);
        table.owed -= length;
        source->column.lengths.push_back(length);
        count += length;
      }
    }
  }
  std::vector<int64_t> ids(count);
  table.law->draw(ids, table.random);
  auto next = ids.begin();
  for (FeatureSource* source : drawn) {
    const std::vector<std::int32_t>& lengths = source->column.lengths;
    const auto end = next + std::reduce(lengths.begin(), lengths.end(), int64_t{0});
    source->column.ids.assign(std::exchange(next, end), end);
  }
}

BatchSource::BatchSource(const Spec& spec, const SourceOptions& options)
    : state_(std::make_unique<State>(State{TraceSet(spec, options.traces)})) {
  State& state = *state_;
  state.ranks = spec.topology.world_size;
  state.global_samples = batch_per_rank(spec) * state.ranks;
  state.weighted = std::ranges::any_of(spec.tables, &Table::weighted);
  state.order = table_order(spec);
  state.notes = state.traces.notes();
  std::vector<std::string> drawn;
  for (const Table& table : spec.tables) {
    const std::uint64_t name = runtime::hash_of(qualified_name(table));
    TableSource source{.first_feature = state.features.size(),
                       .law = make_id_law(spec, table, options.sorted_ids),
                       .seed = name + options.seed,
                       .key = name + static_cast<std::uint64_t>(id_count(table))};
    for (const Feature& feature : features_of(table)) {
      if (!state.traces.has(state.features.size()) && feature.pooling_factor > 0) {
        drawn.push_back(feature.name);
        source.draws = true;
      }
      state.features.push_back({feature, feature.batch_size.value_or(batch_per_rank(spec))});
    }
    source.end_feature = state.features.size();
    state.tables.push_back(std::move(source));
  }
  if (is_endless()) return;
  if (drawn.empty() && options.sorted_ids) {
    throw InputError("--sorted-ids would have no effect: the traces have all features' ids",
                     "leave it out");
  }
  if (drawn.empty()) return;
  if (!options.draw_missing) throw state.traces.lacking(drawn);
  state.notes.push_back("ids are drawn for features in no trace: " + internal::listed(drawn));
}

BatchSource::~BatchSource() = default;

std::vector<HostBatch> BatchSource::next(int64_t most_trace_samples) {
  State& state = *state_;
  if (!is_endless() && !state.traces.read(std::min(state.global_samples, most_trace_samples))) {
    return {};
  }
  std::vector<HostBatch> batches(state.ranks);
  for (const std::size_t index : state.order) {
    TableSource& table = state.tables[index];
    state.draw(table);
    for (std::size_t f = table.first_feature; f < table.end_feature; ++f) {
      const bool traced = state.traces.has(f);
      const auto& [ids, lengths] = traced ? state.traces.column(f) : state.features[f].column;
      auto id = ids.begin();
      int64_t sample = 0;
      for (HostBatch& batch : batches) {
        const int64_t end = std::min(sample + state.features[f].samples, std::ssize(lengths));
        batch.samples.push_back(end - sample);
        for (; sample < end; ++sample)
          batch.offsets.push_back(batch.offsets.back() + lengths[sample]);
        const int64_t count = batch.offsets.back() - std::ssize(batch.ids);
        batch.ids.insert(batch.ids.end(), id, id + count);
        id += count;
        for (int64_t i = 0; state.weighted && i < count; ++i) {
          // A trace has no weights, and none are made up for it.
          batch.weights.push_back(traced ? 1 : static_cast<float>(0.5 + table.random.unit()));
        }
      }
    }
  }
  return batches;
}

void BatchSource::check_lengths() const { state_->traces.check_lengths(); }

TracePosition BatchSource::position() const { return state_->traces.position(); }

SourcePlace BatchSource::place() const {
  SourcePlace place{position(), state_->traces.places()};
  for (const TableSource& table : state_->tables) {
    if (table.draws) place.draws.push_back({table.key, table.random.place(), table.owed});
  }
  return place;
}

std::optional<std::uint64_t> BatchSource::fingerprint(const SourcePlace& place) const {
  return state_->traces.fingerprint(place.traces);
}

void BatchSource::go_to_in_traces(const SourcePlace& place) {
  state_->traces.go_to(place.position, place.traces);
}

std::string BatchSource::draw_memory() const {
  std::string memory;
  for (const TableSource& table : state_->tables) {
    std::vector<int64_t> entry = table.law->memory();
    if (entry.empty()) continue;
    entry.insert(entry.begin(), {static_cast<int64_t>(table.key), std::ssize(entry)});
    memory.append(reinterpret_cast<const char*>(entry.data()), 8 * entry.size());
  }
  return memory;
}

void BatchSource::go_on_drawing(const std::vector<DrawPlace>& draws, std::string_view memory,
                                int64_t steps) {
  std::map<std::uint64_t, DrawPlace> places;
  for (const DrawPlace& place : draws) places[place.table_key] = place;
  std::map<std::uint64_t, std::vector<int64_t>> memories;
  while (memory.size() >= 16) memories.insert(take_entry(memory));
  for (TableSource& table : state_->tables) {
    table.law->remember(memories[table.key]);
    table.random = Random(table.seed + ops::mix(steps));
    if (const auto place = places.find(table.key); place != places.end()) {
      table.random.go_to(place->second.random);
      table.owed = place->second.owed;
    }
  }
}

bool BatchSource::is_endless() const { return state_->traces.empty(); }

std::optional<double> BatchSource::share_read() const { return state_->traces.share_read(); }

const std::vector<std::string>& BatchSource::notes() const { return state_->notes; }

}  // namespace rowstow::driver
