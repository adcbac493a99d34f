#include "rowstow/driver/reference.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "checkpoint_rows.hpp"
#include "file_rows.hpp"
#include "rowstow/runtime/internal/initial_row.hpp"
#include "rowstow/runtime/internal/numbers.hpp"

namespace rowstow::driver {
namespace {

using std::int64_t;

/// The relative error allowed for a sum or an optimizer step in fp32.
constexpr double kArithmetic = 2e-5;
/// The spacing of fp16's smallest numbers.
constexpr double kSmallestHalf = 0x1p-24;

/// One unit in the last place, at most, relative to the value.
double last_place(DataType type) {
  switch (type) {
    case DataType::kFp16: return 0x1p-10;
    case DataType::kBf16: return 0x1p-7;
    case DataType::kFp32: break;
  }
  return 0x1p-23;
}

double largest(const std::vector<double>& values) {
  double most = 0;
  for (const double value : values) most = std::max(most, std::abs(value));
  return most;
}

template <class Where>
void note(Deviation& worst, double found, double expected, double slack, Where where) {
  ++worst.values;
  const double error = std::abs(found - expected);
  const double ratio = error == 0 ? 0 : std::isnan(error) ? INFINITY : error / slack;
  if (ratio <= worst.ratio) return;
  worst.ratio = ratio;
  worst.where = fmt::format("{} is {:.8g}, and {:.8g} in the reference", where(), found, expected);
}

}  // namespace

void Deviation::merge(const Deviation& other) {
  values += other.values;
  if (other.ratio <= ratio) return;
  ratio = other.ratio;
  where = other.where;
}

double Reference::Row::slack() const {
  // Stochastic rounding's error has a deviation of at most half a place: this is eight of them.
  return drift + std::min(jitter, 4 * std::sqrt(jitter_squares));
}

Reference::Reference(Spec spec, const RuntimeOptions& options)
    : spec_(std::move(spec)),
      options_{.seed = options.seed,
               .tables = options.tables,
               .average_gradients = options.average_gradients},
      layout_(batch_layout(spec_)),
      remaps_(spec_.tables.size()),
      used_(spec_.tables.size()),
      keys_(spec_.tables.size()),
      saved_rows_(spec_.tables.size()),
      rows_(spec_.tables.size()),
      gradients_(spec_.tables.size()) {
  for (std::size_t t = 0; t < spec_.tables.size(); ++t) {
    options_.tables.try_emplace(qualified_name(spec_.tables[t]));
    if (spec_.tables[t].pruning) remaps_[t].emplace(spec_.tables[t]);
    if (spec_.tables[t].hashing) keys_[t].emplace(spec_.tables[t]);
  }
}

void Reference::start_from(const std::filesystem::path& checkpoint, const LoadOptions& options) {
  if (runtime::is_weights_file(checkpoint)) {
    checkpoint_ = std::make_shared<FileRows>(spec_, checkpoint, options);
  } else {
    checkpoint_ = std::make_shared<CheckpointRows>(spec_, checkpoint, options);
  }
  for (std::size_t t = 0; t < remaps_.size(); ++t) {
    if (auto& remap = remaps_[t]) checkpoint_->restore(t, *remap);
    if (auto& keys = keys_[t]) saved_rows_[t] = checkpoint_->restore(t, spec_.tables[t], *keys);
  }
  if (options.weights_only) return;
  step_ = checkpoint_->info().step;
  skipped_steps_ = checkpoint_->info().skipped_steps;
}

void Reference::release_checkpoint() {
  // An id that has lost its row reads one that no lookup may have used.
  for (std::size_t t = 0; checkpoint_ && t < used_.size(); ++t) {
    if (!remaps_[t]) continue;
    for (const int64_t id : used_[t]) row(t, remaps_[t]->row_of(id));
  }
  checkpoint_.reset();
}

const TableOptions& Reference::options_of(std::size_t table) const {
  return options_.tables.at(qualified_name(spec_.tables[table]));
}

bool Reference::trains(std::size_t table) const {
  return !options_of(table).frozen &&
         optimizer_of(spec_, spec_.tables[table]).type != OptimizerType::kNone;
}

double Reference::score_of(const HostBatch& batch, const Lookup& lookup) const {
  if (!batch.scores.empty()) return batch.scores[lookup.position];
  const FeatureLayout& feature = layout_.features[lookup.feature];
  const auto& constants = options_of(feature.table).feature_scores;
  return constants.contains(feature.name) ? constants.at(feature.name) : 1;
}

int64_t Reference::row_of(std::size_t table, int64_t id) {
  if (!remaps_[table]) return id;
  used_[table].insert(id);
  return remaps_[table]->row_of(id);
}

Reference::Row Reference::first_row(std::size_t table, int64_t index, int64_t step) const {
  const bool loaded =
      checkpoint_ && step == 0 && (!keys_[table] || saved_rows_[table].contains(index));
  if (auto saved =
          loaded ? checkpoint_->row(table, keys_[table] ? saved_rows_[table].at(index) : index)
                 : std::nullopt) {
    return {std::move(saved->weights), std::move(saved->first), std::move(saved->second)};
  }
  const Table& described = spec_.tables[table];
  std::vector<float> first(described.embedding_dim);
  if (described.pruning || index != padding_id(described)) {
    runtime::initial_row(described, options_, index, step, first);
  }
  return {{first.begin(), first.end()}};
}

Reference::Row& Reference::row(std::size_t table, int64_t index) {
  const auto [entry, fresh] = rows_[table].try_emplace(index);
  if (fresh) entry->second = first_row(table, index, 0);
  return entry->second;
}

double Reference::wire_error(const Table& table, bool forward) const {
  const DataType output = output_type_of(spec_, table);
  const Comms comms = spec_.training.comms.value_or(Comms{output, output});
  return kArithmetic + last_place(forward ? comms.forward : comms.backward) +
         (forward ? last_place(output) : 0);
}

template <class Visit>
void Reference::for_output_rows(const HostBatch& batch, Visit bag) {
  std::size_t first_bag = 0;
  int64_t sequence_row = 0;
  std::vector<Lookup> lookups;
  for (std::size_t f = 0; f < layout_.features.size(); first_bag += batch.samples[f++]) {
    const FeatureLayout& feature = layout_.features[f];
    const Table& table = spec_.tables[feature.table];
    if (f == 0 || layout_.features[f - 1].table != feature.table) sequence_row = 0;
    // A sequence shows the padding row, unless the table maps its ids and has none.
    const auto left_out = [&](int64_t id) {
      return id == padding_id(table) && (!feature.sequence || maps_ids(table));
    };
    const auto has_row = [&](int64_t id) {
      const auto& keys = keys_[feature.table];
      return keys ? keys->has_row(id) : id >= 0 && id < table.num_embeddings;
    };
    for (int64_t sample = 0; sample < feature.samples; ++sample) {
      const bool present = sample < batch.samples[f];
      const int64_t begin = present ? batch.offsets[first_bag + sample] : 0;
      const int64_t end = present ? batch.offsets[first_bag + sample + 1] : 0;
      const int64_t length =
          end - begin - std::count_if(batch.ids.begin() + begin, batch.ids.begin() + end, left_out);
      const double share =
          feature.mean ? 1.0 / static_cast<double>(std::max<int64_t>(length, 1)) : 1;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t output_row = feature.sequence ? sequence_row++ : sample;
        if (has_row(batch.ids[i]) && !left_out(batch.ids[i])) {
          lookups.push_back({f, static_cast<std::size_t>(i), batch.ids[i],
                             row_of(feature.table, batch.ids[i]), output_row,
                             table.weighted ? batch.weights[i] : 1.0, share});
        }
        if (!feature.sequence) continue;
        bag(f, output_row, lookups);
        lookups.clear();
      }
      if (!feature.sequence) bag(f, sample, lookups);
      lookups.clear();
    }
  }
}

void Reference::admit(std::span<const HostBatch> batches) {
  std::vector<std::set<int64_t>> seen(keys_.size());
  for (const HostBatch& batch : batches) {
    for (std::size_t f = 0, bag = 0; f < layout_.features.size(); bag += batch.samples[f++]) {
      const std::size_t t = layout_.features[f].table;
      if (!keys_[t]) continue;
      seen[t].insert(batch.ids.begin() + batch.offsets[bag],
                     batch.ids.begin() + batch.offsets[bag + batch.samples[f]]);
    }
  }
  for (std::size_t t = 0; t < keys_.size(); ++t) {
    if (!keys_[t] || !trains(t)) continue;
    if (const auto padding = padding_id(spec_.tables[t])) seen[t].erase(*padding);
    used_[t].insert(seen[t].begin(), seen[t].end());
    for (const int64_t evicted : keys_[t]->sight(seen[t])) {
      rows_[t].erase(evicted);
      saved_rows_[t].erase(evicted);
    }
  }
}

std::vector<Reference::Expected> Reference::forward(const HostBatch& batch) {
  std::vector<Expected> expected;
  for_output_rows(batch, [&](std::size_t f, int64_t output_row, const std::vector<Lookup>& ids) {
    const std::size_t t = layout_.features[f].table;
    Expected sum{f, output_row, std::vector<double>(layout_.features[f].columns)};
    // A bag is added up one row at a time, so a long one's error grows with its length.
    const double error =
        wire_error(spec_.tables[t], true) + 0x1p-24 * static_cast<double>(ids.size());
    for (const Lookup& lookup : ids) {
      const Row& found = row(t, lookup.row);
      const double scale = lookup.weight * lookup.share;
      for (std::size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += scale * found.weights[i];
      sum.slack +=
          std::abs(scale) * (found.slack() + error * largest(found.weights)) + kSmallestHalf;
    }
    expected.push_back(std::move(sum));
  });
  return expected;
}

std::vector<Reference::Expected> Reference::weight_gradients(const HostBatch& batch,
                                                             const HostMatrix& gradient) {
  std::vector<Expected> expected(batch.ids.size(), {0, 0, {0.0}});
  for (int64_t i = 0; i < std::ssize(expected); ++i) expected[i].row = i;
  for_output_rows(batch, [&](std::size_t f, int64_t, const std::vector<Lookup>& ids) {
    const std::size_t t = layout_.features[f].table;
    if (!spec_.tables[t].weighted) return;
    // The owner has the gradient from the wire; under the row exchanges, the source has the row.
    const double error =
        std::max(wire_error(spec_.tables[t], false), wire_error(spec_.tables[t], true));
    for (const Lookup& lookup : ids) {
      const Row& found = row(t, lookup.row);
      Expected& dot = expected[lookup.position];
      dot.feature = f;
      for (int64_t i = 0; i < std::ssize(found.weights); ++i) {
        const double scaled = lookup.share * gradient.get(f, lookup.output_row, i);
        dot.values[0] += scaled * found.weights[i];
        dot.slack += std::abs(scaled) * (found.slack() + error * std::abs(found.weights[i]));
      }
    }
  });
  return expected;
}

void Reference::backward(const HostBatch& batch, const HostMatrix& gradient) {
  for_output_rows(batch, [&](std::size_t f, int64_t, const std::vector<Lookup>& ids) {
    const FeatureLayout& feature = layout_.features[f];
    for (const Lookup& lookup : ids) {
      if (lookup.id == padding_id(spec_.tables[feature.table])) continue;
      if (auto& remap = remaps_[feature.table]; remap && trains(feature.table)) {
        remap->add(lookup.id, score_of(batch, lookup), step_ + 1);
      }
      std::vector<double>& sum = gradients_[feature.table][lookup.row];
      sum.resize(feature.columns);
      for (int64_t i = 0; i < feature.columns; ++i) {
        sum[i] += lookup.weight * lookup.share * gradient.get(f, lookup.output_row, i);
      }
    }
  });
}

void Reference::update(const StepOptions& options) {
  ++step_;
  const double divisor =
      options.loss_scale * (options_.average_gradients ? spec_.topology.world_size : 1);
  const double limit = options.max_gradient.value_or(INFINITY);
  for (std::size_t t = 0; t < spec_.tables.size(); ++t) {
    const Table& table = spec_.tables[t];
    const Optimizer& optimizer = optimizer_of(spec_, table);
    const bool trained = trains(t);
    const double rate =
        options.learning_rate_factor * options.learning_rate.value_or(optimizer.learning_rate);
    for (auto& [index, gradient] : gradients_[t]) {
      for (double& value : gradient) value = std::clamp(value / divisor, -limit, limit);
      Row& found = row(t, index);
      if (trained) update_row(table, optimizer, rate, found, gradient);
    }
    gradients_[t].clear();
    if (!trained || !remaps_[t]) continue;
    for (const int64_t index : remaps_[t]->end_step(step_))
      rows_[t][index] = first_row(t, index, step_);
  }
}

void Reference::update_row(const Table& table, const Optimizer& optimizer, double rate, Row& row,
                           const std::vector<double>& gradient) const {
  const std::size_t columns = gradient.size();
  const double epsilon = optimizer.epsilon;
  const double decay = optimizer.weight_decay;
  std::vector<double>& w = row.weights;
  std::vector<double> g = gradient;
  std::vector<double> change(columns);
  const auto is_rejected = [&](std::size_t i) {
    return !(std::abs(w[i] - change[i]) <= ops::largest_of(table.data_type));
  };
  if (optimizer.type == OptimizerType::kSgd) {
    for (std::size_t i = 0; i < columns; ++i) change[i] = rate * (g[i] + decay * w[i]);
  } else if (optimizer.type == OptimizerType::kAdagrad) {
    row.second.resize(columns, optimizer.initial_accumulator_value);
    for (std::size_t i = 0; i < columns; ++i) {
      g[i] += decay * w[i];
      const double second = row.second[i] + g[i] * g[i];
      change[i] = rate * g[i] / (std::sqrt(second) + epsilon);
      if (!is_rejected(i)) row.second[i] = second;
    }
  } else if (optimizer.type == OptimizerType::kRowwiseAdagrad) {
    const bool l2 = optimizer.weight_decay_mode == WeightDecayMode::kL2;
    row.second.resize(1, optimizer.initial_accumulator_value);
    for (std::size_t i = 0; i < columns; ++i) {
      if (l2) g[i] += decay * w[i];
      row.second[0] += g[i] * g[i] / static_cast<double>(columns);
    }
    for (std::size_t i = 0; i < columns; ++i) {
      change[i] = rate * (g[i] / (std::sqrt(row.second[0]) + epsilon) + (l2 ? 0 : decay * w[i]));
    }
  } else {
    row.first.resize(columns);
    row.second.resize(columns);
    const double bias1 = 1 - std::pow(optimizer.beta1, step_ - skipped_steps_);
    const double bias2 = 1 - std::pow(optimizer.beta2, step_ - skipped_steps_);
    for (std::size_t i = 0; i < columns; ++i) {
      const double first = optimizer.beta1 * row.first[i] + (1 - optimizer.beta1) * g[i];
      const double second = optimizer.beta2 * row.second[i] + (1 - optimizer.beta2) * g[i] * g[i];
      change[i] = rate * (first / bias1 / (std::sqrt(second / bias2) + epsilon) + decay * w[i]);
      if (is_rejected(i)) continue;
      row.first[i] = first;
      row.second[i] = second;
    }
  }
  for (std::size_t i = 0; i < columns; ++i) {
    if (is_rejected(i)) change[i] = 0;
    w[i] -= change[i];
  }

  row.drift += 2 * wire_error(table, false) * largest(change) + 0x1p-22 * largest(w);
  if (table.data_type == DataType::kFp32) return;
  const double place = last_place(table.data_type) * (largest(w) + row.slack()) + kSmallestHalf;
  row.jitter += place;
  row.jitter_squares += place * place;
}

Deviation Reference::compare(const std::vector<Expected>& expected,
                             const HostMatrix& output) const {
  Deviation worst;
  for (const Expected& row : expected) {
    for (int64_t i = 0; i < std::ssize(row.values); ++i) {
      note(worst, output.get(row.feature, row.row, i), row.values[i], row.slack, [&] {
        return fmt::format("output [{}, {}] of feature {}", row.row, i,
                           layout_.features[row.feature].name);
      });
    }
  }
  return worst;
}

Deviation Reference::compare(const std::vector<Expected>& expected,
                             std::span<const float> gradients) const {
  Deviation worst;
  for (const Expected& dot : expected) {
    note(worst, gradients[dot.row], dot.values[0], dot.slack, [&] {
      return fmt::format("the gradient of weight {} (feature {})", dot.row,
                         layout_.features[dot.feature].name);
    });
  }
  return worst;
}

Deviation Reference::compare(const ScoreBlock& block) const {
  Deviation worst;
  for (int64_t i = 0; i < std::ssize(block.rows); ++i) {
    const RowScore found = block.rows[i];
    const RowScore expected = remaps_[block.table]->scores_of(block.first_row + i);
    const auto where = [&] {
      return fmt::format("the owner, score or utility of row {} of table {} at step {}",
                         block.first_row + i, qualified_name(spec_.tables[block.table]),
                         block.step);
    };
    note(worst, static_cast<double>(found.id), static_cast<double>(expected.id), 0, where);
    note(worst, found.score, expected.score, 0, where);
    note(worst, found.utility, expected.utility, 0, where);
  }
  return worst;
}

Deviation Reference::compare_weights(Runtime& runtime) const {
  // A NaN that no weight can be: it marks what this rank does not hold.
  constexpr std::uint32_t kNotHeld = 0x7FD5A5A5;
  Deviation worst;
  for (std::size_t t = 0; t < spec_.tables.size(); ++t) {
    const std::string name = qualified_name(spec_.tables[t]);
    const auto columns = static_cast<std::size_t>(spec_.tables[t].embedding_dim);
    std::vector<int64_t> ids(used_[t].begin(), used_[t].end());
    if (!remaps_[t]) {
      for (const auto& [id, row] : rows_[t]) ids.push_back(id);
    }
    std::vector<float> found(ids.size() * columns, std::bit_cast<float>(kNotHeld));
    runtime.read_rows(name, ids, found);
    for (std::size_t r = 0; r < ids.size(); ++r) {
      const int64_t index = remaps_[t] ? remaps_[t]->row_of(ids[r]) : ids[r];
      Row expected = rows_[t].contains(index) ? rows_[t].at(index) : first_row(t, index, 0);
      if (keys_[t] && !keys_[t]->has_row(index)) expected = {std::vector<double>(columns)};
      for (std::size_t i = 0; i < columns; ++i) {
        if (std::bit_cast<std::uint32_t>(found[r * columns + i]) == kNotHeld) continue;
        note(worst, found[r * columns + i], expected.weights[i], expected.slack(),
             [&] { return fmt::format("weight [{}, {}] of table {}", ids[r], i, name); });
      }
    }
  }
  return worst;
}

}  // namespace rowstow::driver
