#include "rowstow/driver/batch_source.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "hash.hpp"
#include "id_laws.hpp"
#include "rowstow/profiler/internal/feature_columns.hpp"
#include "rowstow/spec/internal/text.hpp"

namespace rowstow::driver {
namespace {

using std::int64_t;

struct FeatureSource {
  Feature feature;
  /// Of one rank.
  int64_t samples = 0;
  /// Into the traces, or -1 if it is drawn.
  int trace = -1;
  /// The global batch.
  ColumnIds column;
};

struct TableSource {
  /// Into the features, which are in the spec's order.
  std::size_t first_feature, end_feature;
  std::unique_ptr<IdLaw> law;
  Random random;
  /// The part of an id that the bags so far are short of their mean.
  double owed = 0;
};

/// The reader's hints speak of a bare `--column`, which chooses the one column of a profile.
TraceReader open_reader(const Trace& trace, const std::vector<TraceColumn>& columns) {
  try {
    return {trace.path, columns, trace.options};
  } catch (const InputError& error) {
    const std::string& hint = error.hint();
    if (!hint.starts_with("choose")) throw;
    throw InputError(error.what(),
                     "give --trace FILE --column FEATURE=COLUMN, with a name or a position from 1" +
                         hint.substr(std::min(hint.find(": "), hint.size())));
  }
}

}  // namespace

struct BatchSource::State {
  void open(const Spec& spec, const Trace& trace);
  /// False at the end of a trace.
  bool read_traces(int64_t samples);
  void draw(TableSource& table);

  int ranks = 1;
  int64_t global_samples = 0;
  bool weighted = false;
  std::vector<std::size_t> order;
  std::vector<TableSource> tables;
  std::vector<FeatureSource> features;
  std::vector<TraceReader> readers;
  TracePosition position;
  std::vector<std::string> notes;
};

void BatchSource::State::open(const Spec& spec, const Trace& trace) {
  std::vector<TraceColumn> columns = profiler::columns_for(spec, trace.columns);
  TraceReader reader = open_reader(trace, columns);
  if (columns.size() == 1 && !reader.has_column(0) && trace.path != "-") {
    reader = open_reader(trace, {{"", columns[0].num_embeddings}});
  }
  const int index = static_cast<int>(readers.size());
  for (std::size_t f = 0; f < features.size(); ++f) {
    if (!reader.has_column(f)) continue;
    const auto refuse = [&](const char* problem, const char* hint) {
      return InputError(
          fmt::format("{}: feature {} {}", reader.name(), features[f].feature.name, problem), hint);
    };
    if (features[f].trace >= 0) throw refuse("is in an earlier trace too", "give it once");
    if (features[f].samples * ranks != global_samples) {
      throw refuse("has its own batch size, so it cannot take one line of the trace per sample",
                   "leave its column out, and its ids are drawn");
    }
    features[f].trace = index;
  }
  if (std::ranges::count(features, index, &FeatureSource::trace) == 0) {
    throw InputError(fmt::format("{}: no column is named after a feature", reader.name()),
                     "pair them with --column FEATURE=COLUMN");
  }
  notes.insert(notes.end(), reader.notes().begin(), reader.notes().end());
  readers.push_back(std::move(reader));
}

bool BatchSource::State::read_traces(int64_t samples) {
  std::vector<ColumnIds> columns;
  for (int index = 0; index < std::ssize(readers); ++index) {
    if (readers[index].read(samples, columns) == 0) return false;
    for (std::size_t f = 0; f < features.size(); ++f) {
      if (features[f].trace == index) features[f].column = std::move(columns[f]);
    }
  }
  const int64_t first = position.samples;
  for (const FeatureSource& source : features) {
    if (source.trace < 0) continue;
    const std::uint64_t seed = runtime::hash_of(source.feature.name);
    const int64_t* ids = source.column.ids.data();
    int64_t sample = first;
    for (const std::int32_t length : source.column.lengths) {
      if (length > 0) position.checksum += runtime::hash_of(ids, Bytes{8} * length, seed + sample);
      ids += length;
      ++sample;
    }
    position.samples = std::max(position.samples, sample);
  }
  return true;
}

void BatchSource::State::draw(TableSource& table) {
  std::vector<FeatureSource*> drawn;
  for (std::size_t f = table.first_feature; f < table.end_feature; ++f) {
    if (features[f].trace >= 0) continue;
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
    : state_(std::make_unique<State>()) {
  State& state = *state_;
  state.ranks = spec.topology.world_size;
  state.global_samples = batch_per_rank(spec) * state.ranks;
  state.weighted = std::ranges::any_of(spec.tables, &Table::weighted);
  state.order = table_order(spec);
  for (const Table& table : spec.tables) {
    const std::size_t first = state.features.size();
    for (const Feature& feature : features_of(table)) {
      state.features.push_back({feature, feature.batch_size.value_or(batch_per_rank(spec))});
    }
    // Starting away from 0 and 1 keeps rounding errors from adding an id to a whole mean.
    state.tables.push_back(
        {first, state.features.size(), make_id_law(spec, table, options.sorted_ids),
         Random(runtime::hash_of(qualified_name(table)) + options.seed), 0.5 + 0x1p-13});
  }
  for (const Trace& trace : options.traces) state.open(spec, trace);

  std::vector<std::string> drawn;
  for (const FeatureSource& source : state.features) {
    if (source.trace < 0) drawn.push_back(source.feature.name);
  }
  if (!is_endless() && !drawn.empty()) {
    state.notes.push_back("ids are drawn for features in no trace: " + internal::listed(drawn));
  }
}

BatchSource::~BatchSource() = default;

std::vector<HostBatch> BatchSource::next(int64_t most_trace_samples) {
  State& state = *state_;
  if (!state.read_traces(std::min(state.global_samples, most_trace_samples))) return {};
  std::vector<HostBatch> batches(state.ranks);
  for (const std::size_t index : state.order) {
    TableSource& table = state.tables[index];
    state.draw(table);
    for (std::size_t f = table.first_feature; f < table.end_feature; ++f) {
      const auto& [ids, lengths] = state.features[f].column;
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
          batch.weights.push_back(static_cast<float>(0.5 + table.random.unit()));
        }
      }
    }
  }
  return batches;
}

TracePosition BatchSource::position() const { return state_->position; }

bool BatchSource::is_endless() const { return state_->readers.empty(); }

std::optional<double> BatchSource::share_read() const {
  std::optional<double> most;
  for (const TraceReader& reader : state_->readers) most = std::max(most, reader.share_read());
  return most;
}

const std::vector<std::string>& BatchSource::notes() const { return state_->notes; }

}  // namespace rowstow::driver
