// Each rank spools the rows of its shards, and rank 0 joins them. Only it can: a row's columns may
// lie on several ranks, and the rows of one rank all over the file.

#include "export/exporter.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <sstream>
#include <utility>

#include "exchange/rank_agreement.hpp"
#include "export/spool.hpp"

namespace rowstow::runtime {
namespace {

namespace fs = std::filesystem;
using std::int64_t;
using Marks = std::vector<std::uint32_t>;

int64_t mark_words(const ops::ShardView& view) { return (view.rows + 31) / 32; }

bool holds_full_export(const fs::path& file) {
  try {
    return read_export_info(file).base.empty();
  } catch (const InputError&) {
    return false;
  }
}

/// One rank's part in one export.
class RankExport {
 public:
  RankExport(SettledRank rank, ExportBase& base, const std::optional<ExportOptions>& options)
      : rank_(rank),
        context_(rank.context),
        plan_(rank.context.plan),
        base_(base),
        section_(rank.context),
        delta_(!options),
        tracks_(!options || options->deltas),
        data_type_(options ? options->data_type : base.data_type) {
    for (int s = 0; s < rank.shards.count(); ++s) {
      // A replica is written by one rank.
      const int table = rank.shards[s].table;
      if (!plan_.tables[table].replicated || table % plan_.world_size == plan_.rank)
        written_.push_back(s);
    }
  }

  ExportInfo run(const fs::path& file, int64_t step) {
    prepare(file);
    std::optional<SpoolIndex> marks;
    if (delta_) marks.emplace(folder_, 0, section_.run([&] { return spool_marks(); }));
    const SpoolIndex spooled(folder_, 1, section_.run([&] { return spool_shards(marks); }));
    ExportInfo info{.step = step, .base = delta_ ? base_.id : ""};
    if (!delta_ && tracks_ && is_unchanged()) info.id = base_.id;
    std::istringstream(section_.run([&] { return join(spooled, info); })[0]) >> info.id >>
        info.tables >> info.rows >> info.bytes;
    if (tracks_) rebase(info.id);
    return info;
  }

 private:
  ShardId id_of(int s) const { return plan_.local_shards()[s]; }

  void prepare(const fs::path& file) {
    const std::string call =
        fmt::format("{:d}{:d}{}\n", delta_, tracks_, data_type_ ? name_of(*data_type_) : "");
    const std::vector<std::string> calls = section_.run([&] {
      if (delta_ && base_.id.empty()) {
        throw InputError("there is no earlier export for a delta to follow",
                         "start with a full export");
      }
      if (tracks_ && base_.id.empty()) allocate_marks();
      if (plan_.rank != 0) return std::string(call);
      if (delta_ && holds_full_export(file)) {
        throw InputError(file.string() + ": a delta would replace a full export",
                         "give each delta a file of its own");
      }
      return call + draft_.emplace(file, std::vector<fs::path>()).folder().string();
    });
    if (!std::ranges::all_of(calls, [&](const auto& each) { return each.starts_with(call); })) {
      throw InputError("the ranks ask for different exports", "make the same call on all ranks");
    }
    folder_ = calls[0].substr(call.size());
    owners_.resize(rank_.shards.count());
  }

  void allocate_marks() {
    int64_t words = 0;
    for (int s = 0; s < rank_.shards.count(); ++s) words += mark_words(rank_.shards[s]);
    Allocator* given = context_.options.allocator;
    new_marks_ = Buffer(given != nullptr ? *given : context_.device, 4 * words);
  }

  Marks read_marks(int s) const {
    Marks marks(mark_words(rank_.shards[s]));
    context_.copy_array(marks.data(), base_.shard_marks[s], std::ssize(marks),
                        context_.input_stream);
    context_.exchanger.finish(context_.input_stream);
    return marks;
  }

  /// `write_rows` is local, so it may have changed a row in only one of its column parts.
  std::string spool_marks() {
    std::optional<Spool> spool;
    for (const int s : written_) {
      if (rank_.shards[s].column_parts == 1) continue;
      if (!spool) spool.emplace(folder_, 0, plan_.rank, plan_.world_size > 1);
      const Marks marks = read_marks(s);
      spool->begin(id_of(s), Spooled::kMarks, 4);
      spool->add(marks.data(), std::ssize(marks));
      section_.heartbeat();
    }
    return spool ? spool->finish() : "";
  }

  Marks changed_rows(int s, const SpoolIndex& spooled) const {
    Marks marks = read_marks(s);
    for (int part = 0; part < rank_.shards[s].column_parts; ++part) {
      if (part == id_of(s).part) continue;
      const PieceReader theirs =
          spooled.list({id_of(s).table, id_of(s).block, part}, Spooled::kMarks).open();
      for (int64_t word = 0; word < std::ssize(marks); ++word) {
        marks[word] |= *static_cast<const std::uint32_t*>(theirs(word));
      }
    }
    return marks;
  }

  RowOwners read_owners(int s) {
    const Table& table = *rank_.shards.table_of(s).table;
    RowOwners owners;
    const int64_t positions = table.pruning && id_of(s).part == 0 ? rank_.remaps[s].positions : 0;
    owners.map.reserve(positions);
    while (std::ssize(owners.map) < positions) {
      const StagedRemap staged = rank_.rows.read_remap(s, std::ssize(owners.map));
      owners.map.insert(owners.map.end(), staged.map, staged.map + staged.count);
      section_.heartbeat();
    }
    const int64_t rows = table.hashing ? rank_.shards[s].rows : 0;
    owners.keys.reserve(rows);
    for (int64_t first = 0; first < rows; first += KeyIo::kWindowRows) {
      for (const StoredKey owner :
           rank_.rows.keys().read(s, first, std::min(KeyIo::kWindowRows, rows - first))) {
        owners.keys.push_back(owner.key);
        owners.owned.push_back(owner.count > 0);
      }
      section_.heartbeat();
    }
    return owners;
  }

  std::string spool_shards(const std::optional<SpoolIndex>& spooled_marks) {
    Spool spool(folder_, 1, plan_.rank, plan_.world_size > 1);
    for (const int s : written_) {
      const ops::ShardView& view = rank_.shards[s];
      RowOwners owners = read_owners(s);
      const Marks marks = delta_ ? changed_rows(s, *spooled_marks) : Marks(mark_words(view), ~0U);
      const auto for_chosen = [&](auto visit) {
        for (int64_t word = 0; word < std::ssize(marks); ++word) {
          for (std::uint32_t bits = marks[word]; bits != 0; bits &= bits - 1) {
            const int64_t row = 32 * word + std::countr_zero(bits);
            if (row < view.rows && (!view.hashed || owners.owned[row])) visit(row);
          }
          if (word % 4096 == 0) section_.heartbeat();
        }
      };
      spool_rows(spool, s, for_chosen);
      if (view.column_part != 0) continue;
      if (delta_ || view.hashed) {
        spool.begin(id_of(s), Spooled::kKeys, 8);
        for_chosen([&](int64_t row) {
          const int64_t key = view.hashed ? owners.keys[row] : view.map.id_at(view.first_row + row);
          spool.add(&key);
        });
      }
      if (delta_ && view.hashed) spool_evicted(spool, s, owners);
      if (!owners.map.empty()) spool_map(spool, s, owners.map);
      if (tracks_) owners_[s] = std::move(owners);
    }
    return spool.finish();
  }

  template <class ForChosen>
  void spool_rows(Spool& spool, int s, ForChosen for_chosen) {
    StagedRows staged = rank_.rows.stage(s, 0, rank_.shards[s].columns, /*with_state=*/false);
    spool.begin(id_of(s), Spooled::kRows, staged.row_bytes);
    const auto flush = [&] {
      rank_.rows.read(staged);
      spool.add(staged.values.weights, std::exchange(staged.count, 0));
      section_.heartbeat();
    };
    for_chosen([&](int64_t row) {
      staged.rows[staged.count++] = row;
      if (staged.count == staged.capacity) flush();
    });
    flush();
  }

  void spool_evicted(Spool& spool, int s, const RowOwners& now) const {
    const RowOwners& before = base_.owners[s];
    std::vector<int64_t> left, came;
    for (std::size_t row = 0; row < now.keys.size(); ++row) {
      if (before.owned[row] == now.owned[row] && before.keys[row] == now.keys[row]) continue;
      if (before.owned[row]) left.push_back(before.keys[row]);
      if (now.owned[row]) came.push_back(now.keys[row]);
    }
    // A key that has come back to another row has only changed.
    std::ranges::sort(came);
    spool.begin(id_of(s), Spooled::kEvicted, 8);
    for (const int64_t key : left) {
      if (!std::ranges::binary_search(came, key)) spool.add(&key);
    }
  }

  void spool_map(Spool& spool, int s, const std::vector<std::uint8_t>& map) {
    const ops::RemapTable& remap = rank_.remaps[s];
    spool.begin(id_of(s), Spooled::kMap, delta_ ? sizeof(Remapped) : 1);
    for (int64_t first = 0; first < remap.positions; first += kMiB) {
      const int64_t end = std::min(first + kMiB, remap.positions);
      if (!delta_) spool.add(&map[first], end - first);
      for (int64_t i = first; delta_ && i < end; ++i) {
        if (map[i] == base_.owners[s].map[i]) continue;
        const int64_t position = remap.first_position + i;
        const Remapped move{remap.order.id_at(position),
                            remap.buckets.first_row(remap.buckets.of_position(position)) + map[i]};
        spool.add(&move);
      }
      section_.heartbeat();
    }
  }

  /// Whether a delta would be empty. Servers that follow the deltas can then go on.
  bool is_unchanged() {
    if (base_.id.empty() || data_type_ != base_.data_type) return false;
    const auto changed = [&](int s) {
      const Marks marks = read_marks(s);
      return std::ranges::count(marks, 0U) < std::ssize(marks) || owners_[s] != base_.owners[s];
    };
    return std::ranges::all_of(
        section_.run([&] { return std::ranges::any_of(written_, changed) ? "changed" : ""; }),
        &std::string::empty);
  }

  StoredTable stored(int t, const SpoolIndex& spooled) const {
    const TableGrid& grid = plan_.tables[t];
    const Table& table = *grid.table;
    StoredTable result{.name = grid.name,
                       .size = {0, table.embedding_dim},
                       .data_type = table.data_type,
                       .row_order = grid.split.row_order,
                       .hashed = table.hashing.has_value(),
                       .pruning = table.pruning,
                       .ids = table.num_embeddings};
    for (int block = 0; block < grid.blocks(); ++block) {
      const int64_t rows = spooled.list({t, block}, Spooled::kRows).size.rows;
      for (int part = 0; rows > 0 && part < grid.parts(); ++part) {
        result.weights.push_back({{result.size.rows, grid.column_starts[part]},
                                  {rows, grid.columns_of(part)},
                                  spooled.list({t, block, part}, Spooled::kRows).open});
      }
      result.size.rows += rows;
      result.keys.push_back(spooled.list({t, block}, Spooled::kKeys));
      result.evicted.push_back(spooled.list({t, block}, Spooled::kEvicted));
      result.map.push_back(spooled.list({t, block}, Spooled::kMap));
    }
    return result;
  }

  /// Returns what the other ranks do not know of the file.
  std::string join(const SpoolIndex& spooled, const ExportInfo& known) {
    if (plan_.rank != 0) return {};
    std::vector<StoredTable> tables;
    tables.reserve(plan_.tables.size());
    for (int t = 0; t < std::ssize(plan_.tables); ++t) tables.push_back(stored(t, spooled));
    const ExportInfo info = join_tables(
        tables, *draft_,
        {.data_type = data_type_, .info = known, .tick = [&](double) { section_.heartbeat(); }});
    draft_.reset();
    return fmt::format("{} {} {} {}", info.id, info.tables, info.rows, info.bytes);
  }

  void rebase(const std::string& id) {
    if (base_.id.empty()) {
      base_.marks = std::move(new_marks_);
      auto* next = static_cast<std::uint32_t*>(base_.marks.data());
      for (int s = 0; s < rank_.shards.count(); next += mark_words(rank_.shards[s++])) {
        base_.shard_marks.push_back(next);
      }
    }
    base_.id = id;
    base_.data_type = data_type_;
    base_.owners = std::move(owners_);
    if (base_.marks.size() == 0) return;
    context_.device.zero_async(base_.marks.data(), base_.marks.size(), context_.input_stream);
    context_.exchanger.finish(context_.input_stream);
  }

  SettledRank rank_;
  Context& context_;
  const RankPlan& plan_;
  ExportBase& base_;
  CollectiveSection section_;
  /// `tracks_` if a delta may follow this export.
  bool delta_, tracks_;
  std::optional<ExportType> data_type_;
  std::vector<int> written_;
  /// Rank 0's.
  std::optional<Draft> draft_;
  fs::path folder_;
  Buffer new_marks_;
  std::vector<RowOwners> owners_;
};

}  // namespace

ExportInfo export_rank(SettledRank rank, ExportBase& base, const fs::path& file, int64_t step,
                       const std::optional<ExportOptions>& options) {
  return RankExport(rank, base, options).run(file, step);
}

}  // namespace rowstow::runtime
