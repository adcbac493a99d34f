#include "storage/table_parts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "id_map/remap_check.hpp"

namespace rowstow {
namespace {

using std::int64_t;
using std::uint32_t;

constexpr int kRemapWords = 4, kKeyWords = sizeof(runtime::StoredKey) / 4;

}  // namespace

Extent extent_of(const Spec& spec, const Table& table, TablePart part) {
  if (part == TablePart::kLedger && table.hashing) {
    return {table.num_embeddings * (table.hashing->has_candidates() ? 2 : 1), kKeyWords};
  }
  if (part == TablePart::kLedger) return {table.num_embeddings, table.pruning ? kRemapWords : 0};
  return {physical_rows(table),
          part == TablePart::kWeights
              ? table.embedding_dim
              : state_floats(optimizer_of(spec, table).type, table.embedding_dim)};
}

namespace runtime {

PartIo::PartIo(Context& context, const Shards& shards, const RemapTables& remaps, RowIo& rows,
               int table, TablePart part, int64_t first, std::size_t words)
    : shards_(shards),
      remaps_(remaps),
      rows_(rows),
      grid_(context.plan.tables[table]),
      part_(part),
      extent_(extent_of(context.plan.spec, *grid_.table, part)),
      first_(first) {
  if (extent_.columns > 0) count_ = static_cast<int64_t>(words) / extent_.columns;
  if (count_ * extent_.columns != static_cast<int64_t>(words) || first < 0 ||
      first > extent_.rows - count_) {
    throw InputError(fmt::format("the {} of table {} is {} by {}, and has no {} words from row {}",
                                 name_of(part), grid_.name, extent_.rows, extent_.columns, words,
                                 first));
  }
  for (int shard = 0; count_ > 0 && shard < shards.count(); ++shard) {
    if (shards[shard].table == table) held_.push_back(shard);
  }
}

template <class Visit>
void PartIo::for_held_rows(Visit visit) {
  for (const int shard : held_) {
    const ops::ShardView& view = shards_[shard];
    StagedRows staged = rows_.stage(shard, 0, view.columns, part_ == TablePart::kOptimizerState);
    std::vector<int64_t> indices;
    for (int64_t index = 0; index < count_; ++index) {
      const int64_t row = view.map.position_of(first_ + index) - view.first_row;
      if (row >= 0 && row < view.rows) {
        staged.rows[staged.count++] = row;
        indices.push_back(index);
      }
      if (staged.count < staged.capacity && index + 1 < count_) continue;
      rows_.read(staged);
      visit(staged, indices);
      staged.count = 0;
      indices.clear();
    }
  }
}

template <class Visit>
void PartIo::for_values(const StagedRows& staged, std::span<const int64_t> indices,
                        Visit visit) const {
  const ops::ShardView& view = shards_[staged.shard];
  const bool state = part_ == TablePart::kOptimizerState;
  // Each column shard has the whole of a row-wise state.
  const bool rowwise = state && view.config.type == OptimizerType::kRowwiseAdagrad;
  const int columns = rowwise ? 1 : view.columns;
  const int64_t planes = state ? staged.state_floats / columns : 1;
  void* stored = state ? static_cast<void*>(staged.values.state) : staged.values.weights;
  const DataType type = state ? DataType::kFp32 : view.type;
  int64_t at = 0;
  for (const int64_t index : indices) {
    for (int64_t plane = 0; plane < planes; ++plane) {
      const int64_t first =
          index * extent_.columns + plane * view.table_columns + (rowwise ? 0 : view.first_column);
      for (int column = 0; column < columns; ++column) visit(stored, type, at++, first + column);
    }
  }
}

void PartIo::read(std::span<uint32_t> words) {
  if (part_ == TablePart::kLedger) {
    for (const int shard : held_) {
      grid_.table->hashing ? read_keys(shard, words) : read_remap(shard, words);
    }
    return;
  }
  for_held_rows([&](const StagedRows& staged, const auto& indices) {
    for_values(staged, indices, [&](void* stored, DataType type, int64_t at, int64_t word) {
      words[word] = std::bit_cast<uint32_t>(ops::load(stored, type, at));
    });
  });
}

void PartIo::write(std::span<const uint32_t> words) {
  if (part_ == TablePart::kLedger) {
    if (count_ != extent_.rows) {
      throw InputError(fmt::format("the ledger of table {} must be written whole", grid_.name));
    }
    if (grid_.table->hashing) {
      for (const bool apply : {false, true}) write_keys(words, apply);
      return;
    }
    for (const int shard : held_) check_remap(shard, words);
    for (const int shard : held_) write_remap(shard, words);
    return;
  }
  std::vector<float> row(extent_.columns);
  for (int64_t index = 0; index < count_; ++index) {
    std::ranges::transform(words.subspan(index * row.size(), row.size()), row.begin(),
                           [](uint32_t word) { return std::bit_cast<float>(word); });
    check_finite(row, part_ == TablePart::kWeights ? grid_.table->data_type : DataType::kFp32,
                 first_ + index, grid_.name);
  }
  for_held_rows([&](const StagedRows& staged, const auto& indices) {
    for_values(staged, indices, [&](void* stored, DataType type, int64_t at, int64_t word) {
      ops::store(stored, type, at, std::bit_cast<float>(words[word]));
    });
    rows_.write(staged);
  });
}

void PartIo::read_keys(int shard, std::span<uint32_t> words) {
  const ops::ShardView& view = shards_[shard];
  for (const bool waits : {false, true}) {
    const int64_t start = view.first_row + (waits ? grid_.table->num_embeddings : 0);
    const int64_t end = std::min(first_ + count_, start + view.rows);
    for (int64_t row = std::max(first_, start); row < end; row += KeyIo::kWindowRows) {
      const std::vector<StoredKey> keys =
          rows_.keys().read(shard, row - start, std::min(KeyIo::kWindowRows, end - row), waits);
      std::memcpy(&words[(row - first_) * kKeyWords], keys.data(), std::span(keys).size_bytes());
    }
  }
}

void PartIo::write_keys(std::span<const uint32_t> words, bool apply) {
  const int64_t capacity = grid_.table->num_embeddings;
  for (const int shard : held_) {
    for (int64_t start = 0; start < extent_.rows; start += capacity) {
      for (int64_t first = 0; first < shards_[shard].rows; first += KeyIo::kWindowRows) {
        KeyWindow window = rows_.keys().window(shard, first);
        for (int64_t row = 0; row < window.view().rows; ++row) {
          const uint32_t* entry = &words[(start + window.view().first_row + row) * kKeyWords];
          window.put(row, {static_cast<int64_t>(entry[0] | std::uint64_t{entry[1]} << 32), entry[2],
                           entry[3]});
        }
        if (!window.is_sound()) {
          throw InputError(
              fmt::format("the ledger of table {} has keys in rows that they cannot have",
                          grid_.name),
              "it may be of a table with another name or other bucket_rows");
        }
        if (apply) rows_.keys().write(shard, window, /*waits=*/start > 0, /*renews=*/false);
      }
    }
  }
}

void PartIo::read_remap(int shard, std::span<uint32_t> words) {
  const ops::RemapTable& remap = remaps_[shard];
  const int64_t end = std::min(first_ + count_, remap.first_position + remap.positions);
  for (int64_t position = std::max(first_, remap.first_position); position < end;) {
    const StagedRemap staged = rows_.read_remap(shard, position - remap.first_position);
    for (int64_t i = 0; i < staged.count && position < end; ++i, ++position) {
      const std::uint64_t score = remap.scores != nullptr ? staged.scores[i] : 0;
      std::ranges::copy(std::array<uint32_t, kRemapWords>{staged.map[i], staged.utilities[i],
                                                          static_cast<uint32_t>(score),
                                                          static_cast<uint32_t>(score >> 32)},
                        &words[(position - first_) * kRemapWords]);
    }
  }
}

void PartIo::check_remap(int shard, std::span<const uint32_t> words) const {
  const ops::RemapTable& remap = remaps_[shard];
  RemapCheck check(remap);
  for (int64_t i = 0; i < remap.positions; ++i) {
    const uint32_t word = words[(remap.first_position + i) * kRemapWords];
    const auto entry = static_cast<std::uint8_t>(word);
    if (entry == word && check.accepts(&entry, 1)) continue;
    throw InputError(
        fmt::format("the ledger of table {} does not give each row to exactly one id", grid_.name),
        "it may be of a table with another name or other pruning");
  }
}

void PartIo::write_remap(int shard, std::span<const uint32_t> words) {
  const ops::RemapTable& remap = remaps_[shard];
  for (int64_t done = 0; done < remap.positions; done += StagedRemap::kCapacity) {
    const StagedRemap staged =
        rows_.stage_remap(std::min(remap.positions - done, StagedRemap::kCapacity));
    for (int64_t i = 0; i < staged.count; ++i) {
      const uint32_t* entry = &words[(remap.first_position + done + i) * kRemapWords];
      staged.map[i] = static_cast<std::uint8_t>(entry[0]);
      staged.utilities[i] = entry[1];
      staged.scores[i] = entry[2] | std::uint64_t{entry[3]} << 32;
    }
    rows_.write_remap(shard, done, staged);
  }
}

}  // namespace runtime
}  // namespace rowstow
