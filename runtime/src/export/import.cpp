// As in a checkpoint's load, all ranks check their rows before any changes a weight.

#include "export/import.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "exchange/rank_agreement.hpp"
#include "id_map/remap_check.hpp"
#include "rowstow/runtime/internal/weights_file.hpp"

namespace rowstow::runtime {
namespace {

using std::int64_t;

/// One pass of one rank over the file.
class ImportPass {
 public:
  ImportPass(SettledRank rank, const WeightsFile& weights, CollectiveSection& section, bool apply)
      : rank_(rank), weights_(weights), file_(weights.file()), section_(section), apply_(apply) {}

  void run() {
    std::map<int, std::vector<int>> held;
    for (int s = 0; s < rank_.shards.count(); ++s) held[rank_.shards[s].table].push_back(s);
    for (const auto& [table, shards] : held) {
      const TableGrid& grid = rank_.context.plan.tables[table];
      const TableTensors& tensors = weights_[grid.spec_index];
      if (tensors.rows == nullptr) continue;
      const std::vector<int64_t> keys =
          tensors.keys != nullptr ? take_keys(table) : std::vector<int64_t>();
      for (const int s : shards) {
        take_rows(s, *tensors.rows, keys);
        if (tensors.map != nullptr) take_map(s, *tensors.map);
      }
    }
  }

 private:
  /// Rows of the file between two heartbeats.
  static constexpr int64_t kStretch = 1 << 15;

  std::vector<int64_t> take_keys(int table) const {
    std::vector<int64_t> keys = weights_.read_keys(rank_.context.plan.tables[table].spec_index);
    KeyIo& io = rank_.rows.keys();
    try {
      apply_ ? io.set_keys(table, keys) : io.check_keys(table, keys);
    } catch (const InputError& error) {
      file_.refuse(error.what(), error.hint());
    }
    return keys;
  }

  /// The table's row for each of these rows of the file. Keys have none yet while they are checked,
  /// so all count as the shard's.
  std::vector<int64_t> places_of(const ops::ShardView& view, std::span<const int64_t> keys,
                                 int64_t first, int64_t count) const {
    if (view.hashed && apply_) return rank_.rows.rows_of(view.table, keys.subspan(first, count));
    std::vector<int64_t> places(count, view.first_row);
    for (int64_t i = 0; !view.hashed && i < count; ++i) places[i] = view.map.position_of(first + i);
    return places;
  }

  void take_rows(int s, const TensorEntry& tensor, std::span<const int64_t> keys) const {
    const ops::ShardView& view = rank_.shards[s];
    const bool in_order =
        !view.hashed && rank_.shards.table_of(s).split.row_order == RowOrder::kIdentity;
    const int64_t end = in_order ? view.first_row + view.rows : tensor.rows();
    const RowDecoder decode = row_decoder(tensor);
    TensorRows stored(file_, tensor);
    std::vector<float> values(view.columns);
    for (int64_t first = in_order ? view.first_row : 0; first < end; first += kStretch) {
      const std::vector<int64_t> places =
          places_of(view, keys, first, std::min(kStretch, end - first));
      StagedRows staged = rank_.rows.stage(s, 0, view.columns, /*with_state=*/false);
      for (int64_t i = 0; i < std::ssize(places); ++i) {
        const int64_t row = places[i] - view.first_row;
        if (row < 0 || row >= view.rows) continue;
        decode(stored[first + i], view.table_columns, view.first_column, values);
        // In both passes, since the file may have been changed in between.
        std::byte* to = staged.values.weights + staged.count * staged.row_bytes;
        if (const auto bad = encode_row(values, static_cast<ExportType>(view.type), to)) {
          refuse_weight(s, tensor, first + i, *bad);
        }
        if (!apply_) continue;
        staged.rows[staged.count++] = row;
        if (staged.count < staged.capacity) continue;
        rank_.rows.write(staged);
        staged.count = 0;
      }
      if (staged.count > 0) rank_.rows.write(staged);
      section_.heartbeat();
    }
  }

  [[noreturn]] void refuse_weight(int s, const TensorEntry& tensor, int64_t row,
                                  float weight) const {
    const bool overflows = std::isfinite(weight);
    file_.refuse(
        fmt::format("a weight in row {} of tensor {} is {}, {} table {}", row, tensor.name, weight,
                    overflows
                        ? fmt::format("too large for the {} of", name_of(rank_.shards[s].type))
                        : "which would spoil",
                    rank_.shards.table_of(s).name),
        overflows ? "give the table a wider data_type" : "load weights from before they diverged");
  }

  void take_map(int s, const TensorEntry& tensor) const {
    const ops::RemapTable& remap = rank_.remaps[s];
    const auto refuse = [&] {
      file_.refuse(fmt::format("tensor {} does not fit the buckets of table {}", tensor.name,
                               rank_.shards.table_of(s).name),
                   "keep a pruned table's name, sizes and bucket_rows");
    };
    std::vector<std::uint8_t> map(remap.positions);
    TensorRows listed(file_, tensor);
    for (int64_t id = 0; id < tensor.rows(); ++id) {
      if (id % kStretch == 0) section_.heartbeat();
      const int64_t position = remap.order.position_of(id);
      const int64_t at = position - remap.first_position;
      if (at < 0 || at >= remap.positions) continue;
      const int64_t first_row = remap.buckets.first_row(remap.buckets.of_position(position));
      const int64_t row = listed.integer(id);
      if (row < first_row || row > first_row + UINT8_MAX) refuse();
      map[at] = static_cast<std::uint8_t>(row - first_row);
    }
    if (!RemapCheck(remap).accepts(map.data(), remap.positions)) refuse();
    for (int64_t first = 0; apply_ && first < remap.positions; first += StagedRemap::kCapacity) {
      const StagedRemap staged =
          rank_.rows.stage_remap(std::min(remap.positions - first, StagedRemap::kCapacity));
      std::copy_n(&map[first], staged.count, staged.map);
      std::fill_n(staged.utilities, staged.count, 0);
      std::fill_n(staged.scores, staged.count, 0);
      rank_.rows.write_remap(s, first, staged);
    }
  }

  SettledRank rank_;
  const WeightsFile& weights_;
  const SafetensorsFile& file_;
  CollectiveSection& section_;
  bool apply_;
};

/// Each rank adds up a share of every tensor that is loaded.
void check_export(const RankPlan& plan, const WeightsFile& weights, CollectiveSection& section) {
  std::vector<const TensorEntry*> tensors;
  for (std::size_t t = 0; t < plan.tables.size(); ++t) {
    for (const TensorEntry* tensor : {weights[t].rows, weights[t].keys, weights[t].map}) {
      if (tensor != nullptr) tensors.push_back(tensor);
    }
  }
  const std::vector<std::string> shares = section.run([&] {
    std::string sums;
    for (const TensorEntry* tensor : tensors) {
      const int64_t most = tensor->rows() / plan.world_size + 1;
      const auto cut = [&](int rank) { return std::min(rank * most, tensor->rows()); };
      sums += checksum_text(checksum_of_rows(weights.file(), *tensor, cut(plan.rank),
                                             cut(plan.rank + 1), [&] { section.heartbeat(); }));
    }
    return sums;
  });
  const std::size_t digits = checksum_text(0).size();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    std::uint64_t sum = 0;
    for (const std::string& sums : shares)
      sum += std::stoull(sums.substr(i * digits, digits), nullptr, 16);
    check_checksum(weights.file(), *tensors[i], sum);
  }
}

}  // namespace

CheckpointInfo import_weights(SettledRank rank, const std::filesystem::path& file,
                              const LoadOptions& options) {
  CollectiveSection section(rank.context);
  // It stays open, so an export that replaces the file meanwhile changes nothing here.
  std::optional<WeightsFile> weights;
  const std::vector<std::string> seen = section.run([&] {
    weights.emplace(file, rank.context.plan.spec, options);
    std::string choice = checksum_text(weights->file().header_hash());
    for (std::size_t t = 0; t < rank.context.plan.tables.size(); ++t) {
      const TensorEntry* rows = (*weights)[t].rows;
      choice += fmt::format(" {}", rows != nullptr ? rows->start : 0);
    }
    return checksum_text(hash_of(choice));
  });
  if (std::ranges::count(seen, seen[0]) != std::ssize(seen)) {
    throw InputError(fmt::format("{}: the ranks see different files or tensors", file.string()),
                     "use a file that all ranks share; if it has just been replaced, load again");
  }
  if (is_export(weights->file())) check_export(rank.context.plan, *weights, section);
  check_then_apply([&](bool apply) {
    section.run([&] {
      ImportPass(rank, *weights, section, apply).run();
      return std::string();
    });
  });
  return weights->info();
}

}  // namespace rowstow::runtime
