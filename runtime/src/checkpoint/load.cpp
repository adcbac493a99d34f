// A load reads its blocks twice: all ranks check theirs before any changes a weight.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "checkpoint/key_file.hpp"
#include "checkpoint/remap_file.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/runtime/internal/generation_lock.hpp"

namespace rowstow::runtime {
namespace {

namespace fs = std::filesystem;
using std::int64_t;

std::string pruning_in_words(int64_t ids, int64_t rows, int64_t bucket_rows) {
  return fmt::format("pruned from {} ids to {} rows in buckets of {}", ids, rows, bucket_rows);
}

const SavedTable& match(const Manifest& manifest, const TableGrid& grid, const fs::path& folder,
                        bool weights_only) {
  const auto refuse = [&](const std::string& problem, const std::string& hint) {
    return InputError(fmt::format("{}: table {} {}", folder.string(), grid.name, problem), hint);
  };
  const auto saved = std::ranges::find(manifest.tables, grid.name, &SavedTable::name);
  if (saved == manifest.tables.end()) {
    throw refuse("is not in the checkpoint",
                 "list the tables to load with --load-table or LoadOptions::tables; it has " +
                     internal::listed(info_of(manifest).tables));
  }
  const Table& table = *grid.table;
  if (table.hashing.has_value() != saved->hashing.has_value()) {
    throw refuse(
        table.hashing ? "is hashed, and was saved without keys"
                      : "is not hashed, and was saved with keys",
        "keep its `hashing`, or leave the table out with --load-table or LoadOptions::tables");
  }
  const std::string ours = !table.pruning
                               ? "unpruned"
                               : pruning_in_words(table.num_embeddings, physical_rows(table),
                                                  table.pruning->bucket_rows);
  const std::string theirs =
      !saved->pruning
          ? "unpruned"
          : pruning_in_words(saved->pruning->ids, saved->size.rows, saved->pruning->bucket_rows);
  if (ours != theirs) {
    throw refuse(
        fmt::format("is {}, and was saved {}", ours, theirs),
        "keep these three sizes, or leave the table out with --load-table or LoadOptions::tables");
  }
  if (saved->size.columns != table.embedding_dim ||
      (saved->size.rows > table.num_embeddings && !table.hashing)) {
    throw refuse(fmt::format("is {} x {}, and was saved as {} x {}", physical_rows(table),
                             table.embedding_dim, saved->size.rows, saved->size.columns),
                 "a table may gain rows, but not lose any or change its width");
  }
  if (!weights_only && state_floats(grid.optimizer, 1) > 0 && saved->optimizer != grid.optimizer) {
    throw refuse(fmt::format("trains with {}, and was saved with {}", name_of(grid.optimizer),
                             name_of(saved->optimizer)),
                 "load only the weights, with --weights-only or LoadOptions::weights_only");
  }
  return *saved;
}

/// Whether the runtime will hold all that the checkpoint has of the table, to the bit.
bool keeps_all_of(const SavedTable& saved, const TableGrid& grid) {
  const DataType type = grid.table->data_type;
  return (type == saved.data_type || type == DataType::kFp32) &&
         (grid.optimizer == saved.optimizer || state_floats(saved.optimizer, 1) == 0) &&
         (grid.scored || !saved.pruning || !saved.pruning->has_scores) &&
         (!saved.hashing || saved.hashing->candidates.empty() ||
          grid.table->hashing->has_candidates());
}

/// What one local shard takes from one file.
class Overlap {
 public:
  Overlap(const ops::ShardView& view, const TableGrid& grid, const SavedTable& table,
          const SavedShard& saved, const MovedRows* moved)
      : view_(view),
        moved_(moved),
        table_(table),
        saved_(saved),
        shape_(row_tensors(table, saved), saved),
        saved_map_(table.row_order, table.size.rows, table.name),
        same_order_(table.row_order == grid.split.row_order &&
                    (table.row_order == RowOrder::kIdentity ||
                     table.size.rows == grid.table->num_embeddings)),
        first_column_(std::max<int64_t>(view.first_column, saved.offset.columns)),
        columns_(std::min<int64_t>(view.first_column + view.columns,
                                   saved.offset.columns + saved.size.columns) -
                 first_column_) {}

  /// Reads and checks the blocks that hold any of the shard's rows; with `apply`, loads them.
  void visit(SettledRank rank, int shard, CollectiveSection& section, const fs::path& folder,
             bool apply, bool with_state) const {
    if (columns_ <= 0) return;
    int64_t first = 0;
    int64_t end = saved_.size.rows;
    if (moved_ != nullptr) {
      first = std::max(first, moved_->first - saved_.offset.rows);
      end = std::min(end, moved_->first + std::ssize(moved_->rows) - saved_.offset.rows);
    } else if (same_order_) {
      first = std::max(first, view_.first_row - saved_.offset.rows);
      end = std::min(end, view_.first_row + view_.rows - saved_.offset.rows);
    }
    StagedRows staged = rank.rows.stage(shard, static_cast<int>(first_column_) - view_.first_column,
                                        static_cast<int>(columns_), with_state);
    std::optional<ShardReader> reader;
    while (first < end) {
      const int64_t block = first / saved_.rows_per_block;
      const int64_t stop = std::min(end, shape_.first_row(block + 1));
      std::optional<Block> bytes;
      for (; first < stop; ++first) {
        const int64_t row = local_row(first);
        if (row < 0 || row >= view_.rows) continue;
        if (!reader) reader.emplace(folder, row_tensors(table_, saved_), saved_);
        if (!bytes) bytes = reader->read(block);
        if (!apply) {
          check_values(folder, first, *bytes, first - shape_.first_row(block), staged.state_floats);
          continue;
        }
        append(staged, row, *bytes, first - shape_.first_row(block));
        if (staged.count < staged.capacity) continue;
        rank.rows.write(staged);
        staged.count = 0;
      }
      first = stop;
      section.heartbeat();
    }
    if (staged.count > 0) rank.rows.write(staged);
  }

 private:
  int64_t local_row(int64_t saved_row) const {
    const int64_t position = saved_.offset.rows + saved_row;
    if (moved_ != nullptr) return moved_->rows[position - moved_->first];
    return (same_order_ ? position : view_.map.position_of(saved_map_.id_at(position))) -
           view_.first_row;
  }

  /// Refuses a weight or a state that would be NaN or infinite once it is loaded.
  void check_values(const fs::path& folder, int64_t saved_row, const Block& bytes, int64_t index,
                    int64_t state_floats) const {
    const auto refuse = [&](const char* what, float value) {
      const bool overflows = std::isfinite(value);
      return InputError(
          fmt::format("{}: {} of row {} of table {} is {}{}", (folder / saved_.file).string(), what,
                      saved_map_.id_at(saved_.offset.rows + saved_row), table_.name, value,
                      overflows ? fmt::format(", too large for {}", name_of(view_.type)) : ""),
          overflows ? fmt::format("keep the table's data_type at {}", name_of(table_.data_type))
                    : "load an earlier checkpoint, or leave the table out with --load-table or "
                      "LoadOptions::tables");
    };
    const int64_t from = index * saved_.size.columns + first_column_ - saved_.offset.columns;
    for (int64_t i = from; i < from + columns_; ++i) {
      const float weight = ops::load(bytes[2], table_.data_type, i);
      if (!ops::within(ops::rounded(weight, view_.type))) throw refuse("a weight", weight);
    }
    const int64_t floats = state_floats == 0 ? 0 : shape_.row_bytes(1) / 4;
    for (int64_t i = index * floats; i < (index + 1) * floats; ++i) {
      const float state = ops::load(bytes[1], DataType::kFp32, i);
      if (!std::isfinite(state)) throw refuse("the optimizer's state", state);
    }
  }

  void append(StagedRows& staged, int64_t row, const Block& bytes, int64_t index) const {
    const int64_t to = staged.count++;
    const int64_t skipped = first_column_ - saved_.offset.columns;
    const int64_t from = index * saved_.size.columns + skipped;
    staged.rows[to] = row;
    std::byte* weights = staged.values.weights + to * staged.row_bytes;
    if (table_.data_type == view_.type) {
      std::memcpy(weights, static_cast<const std::byte*>(bytes[2]) + from * size_of(view_.type),
                  staged.row_bytes);
    } else {
      for (int64_t i = 0; i < columns_; ++i) {
        ops::store(weights, view_.type, i, ops::load(bytes[2], table_.data_type, from + i));
      }
    }

    if (staged.state_floats == 0) return;
    const auto* saved = static_cast<const std::byte*>(bytes[1]) + index * shape_.row_bytes(1);
    float* state = staged.values.state + to * staged.state_floats;
    if (table_.optimizer == OptimizerType::kRowwiseAdagrad) {
      std::memcpy(state, saved, 4);
      return;
    }
    for (int64_t plane = 0; plane < staged.state_floats / columns_; ++plane) {
      std::memcpy(state + plane * columns_, saved + 4 * (plane * saved_.size.columns + skipped),
                  4 * columns_);
    }
  }

  const ops::ShardView& view_;
  /// Null unless the table is hashed.
  const MovedRows* moved_;
  const SavedTable& table_;
  const SavedShard& saved_;
  ShardFileShape shape_;
  RowMap saved_map_;
  bool same_order_;
  /// Within the table.
  int64_t first_column_, columns_;
};

}  // namespace

void check_then_apply(const std::function<void(bool apply)>& pass) {
  pass(/*apply=*/false);
  try {
    pass(/*apply=*/true);
  } catch (const Error& error) {
    throw PartialLoad(fmt::format("{}; the weights are partly replaced", error.what()),
                      "make a new runtime, and load again");
  }
}

CheckpointInfo load_checkpoint(SettledRank rank, const fs::path& folder,
                               const LoadOptions& options) {
  const RankPlan& plan = rank.context.plan;
  CollectiveSection section(rank.context);
  Manifest manifest;
  std::optional<GenerationLock> lock;
  std::vector<const SavedTable*> saved(plan.tables.size());
  const std::vector<std::string> generations = section.run([&] {
    manifest = read_and_lock(folder, lock, [&] { section.heartbeat(); });
    if (!options.tensors.empty()) {
      throw InputError(folder.string() + ": a checkpoint has no tensors to choose from");
    }
    std::vector<bool> wanted(plan.tables.size(), options.tables.empty());
    for (const std::string& name : options.tables) wanted[plan.table_named(name)] = true;
    for (std::size_t t = 0; t < saved.size(); ++t) {
      if (wanted[t]) saved[t] = &match(manifest, plan.tables[t], folder, options.weights_only);
    }
    return manifest.generation;
  });
  if (std::ranges::count(generations, generations[0]) != std::ssize(generations)) {
    throw InputError(
        fmt::format("{}: the ranks see different checkpoints", folder.string()),
        "use a folder that all ranks share; if a job has just saved there, load again");
  }

  const auto pass = [&](bool apply) {
    section.run([&] {
      for (int s = 0; s < rank.shards.count(); ++s) {
        const SavedTable* table = saved[rank.shards[s].table];
        if (table == nullptr) continue;
        const fs::path files = folder / manifest.generation;
        const auto take_rows = [&](const MovedRows* moved) {
          for (const SavedShard& file : table->shards) {
            Overlap(rank.shards[s], rank.shards.table_of(s), *table, file, moved)
                .visit(rank, s, section, files, apply, !options.weights_only);
          }
        };
        if (table->hashing) {
          load_keys(rank, s, section, files, *table, apply,
                    [&](const MovedRows& moved) { take_rows(&moved); });
        } else {
          take_rows(nullptr);
        }
        if (table->pruning) load_remap(rank, s, section, files, *table->pruning, apply);
      }
      return std::string();
    });
  };
  check_then_apply(pass);
  std::size_t whole = 0;
  for (std::size_t t = 0; t < saved.size(); ++t) {
    whole += saved[t] != nullptr && keeps_all_of(*saved[t], plan.tables[t]);
  }
  if (whole == manifest.tables.size() && !options.weights_only) {
    rank.history.insert(manifest.generation);
  }
  return info_of(manifest);
}

}  // namespace rowstow::runtime
