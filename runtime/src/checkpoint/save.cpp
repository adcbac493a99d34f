// A save writes a new subfolder, and only then replaces the manifest, by a rename. Whenever it
// stops, the manifest names a subfolder that is whole.

#include <fcntl.h>
#include <fmt/format.h>

#include <map>
#include <sstream>

#include "checkpoint/key_file.hpp"
#include "checkpoint/remap_file.hpp"
#include "checkpoint/save_checks.hpp"
#include "checkpoint/save_lock.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/runtime/internal/generation_lock.hpp"

namespace rowstow::runtime {
namespace {

namespace fs = std::filesystem;
using std::int64_t;

SavedPruning describe_pruning(const TableGrid& grid, std::size_t index) {
  SavedPruning pruning{grid.table->num_embeddings, grid.table->pruning->bucket_rows, grid.scored};
  // Only the last blocks can be without ids, so a remap table's index is its block's.
  for (int block = 0; block < grid.blocks() && grid.first_position(block) < pruning.ids; ++block) {
    const int64_t first = grid.first_position(block);
    pruning.remaps.push_back({fmt::format("ledger-{}-{}.safetensors", index, block),
                              {first, 0},
                              {grid.first_position(block + 1) - first, 1}});
  }
  return pruning;
}

SavedHashing describe_hashing(const TableGrid& grid, std::size_t index) {
  SavedHashing hashing{grid.table->hashing->bucket_rows};
  for (int block = 0; block < grid.blocks(); ++block) {
    const auto file = [&](const char* kind) {
      return SavedShard{fmt::format("{}-{}-{}.safetensors", kind, index, block),
                        {grid.row_starts[block], 0},
                        {grid.rows_of(block), 1}};
    };
    hashing.keys.push_back(file("keys"));
    if (grid.table->hashing->has_candidates()) hashing.candidates.push_back(file("candidates"));
  }
  return hashing;
}

Manifest describe(const Context& context, Progress progress, const Metadata& metadata) {
  Manifest manifest{.step = progress.step,
                    .metadata = metadata,
                    .skipped_steps = progress.skipped_steps,
                    .seed = context.options.seed};
  for (const TableGrid& grid : context.plan.tables) {
    SavedTable table{grid.name,
                     {physical_rows(*grid.table), grid.table->embedding_dim},
                     grid.table->data_type,
                     grid.optimizer,
                     grid.split.row_order};
    for (int block = 0; block < grid.blocks(); ++block) {
      for (int part = 0; part < grid.parts(); ++part) {
        table.shards.push_back({shard_file_name(manifest.tables.size(), block, part),
                                {grid.row_starts[block], grid.column_starts[part]},
                                {grid.rows_of(block), grid.columns_of(part)}});
      }
    }
    if (grid.table->pruning) table.pruning = describe_pruning(grid, manifest.tables.size());
    if (grid.table->hashing) table.hashing = describe_hashing(grid, manifest.tables.size());
    manifest.tables.push_back(std::move(table));
  }
  return manifest;
}

/// Removes the subfolders that the manifest does not name and no load is reading. They are only
/// litter, so a failure to remove one is no error; but nothing is removed on the word of a manifest
/// that cannot be read.
void tidy(const fs::path& folder) {
  try {
    const bool saved = fs::exists(folder / kManifestName);
    const std::string kept = saved ? read_manifest(folder).generation : "";
    for (const fs::path& generation : generations_in(folder)) {
      if (generation.filename() == kept) continue;
      const GenerationLock lock(generation, GenerationLock::kRemove);
      if (!lock.refused()) fs::remove_all(generation);
    }
  } catch (const std::runtime_error&) {
    return;
  }
}

void write_shard(SettledRank rank, CollectiveSection& section, int s, const fs::path& folder,
                 const SavedTable& table, SavedShard& saved) {
  const ops::ShardView& view = rank.shards[s];
  StagedRows staged = rank.rows.stage(s, 0, view.columns, /*with_state=*/true);
  saved.rows_per_block = staged.capacity;
  ShardWriter writer(folder, row_tensors(table, saved), saved);
  std::vector<int64_t> ids(staged.capacity);
  for (int64_t block = 0; block < writer.shape().blocks(); ++block) {
    staged.count = writer.shape().rows_in(block);
    for (int64_t i = 0; i < staged.count; ++i) {
      staged.rows[i] = writer.shape().first_row(block) + i;
      ids[i] = view.map.id_at(view.first_row + staged.rows[i]);
    }
    rank.rows.read(staged);
    writer.write(block, {ids.data(), staged.values.state, staged.values.weights});
    section.heartbeat();
  }
  writer.finish();
}

/// Returns a line for each file, with what only its writer knows.
std::string write_shards(SettledRank rank, CollectiveSection& section, const fs::path& folder,
                         Manifest& manifest) {
  const RankPlan& plan = rank.context.plan;
  std::string lines;
  for (int s = 0; s < rank.shards.count(); ++s) {
    const ShardId id = plan.local_shards()[s];
    const TableGrid& grid = plan.tables[id.table];
    if (grid.replicated && id.table % plan.world_size != plan.rank) continue;
    SavedTable& table = manifest.tables[id.table];
    const auto note = [&](const SavedShard& saved) {
      lines += fmt::format("{} {} {} {}\n", saved.file, saved.rows_per_block, saved.header_bytes,
                           saved.checksum);
    };
    const int index = id.block * grid.parts() + id.part;
    write_shard(rank, section, s, folder, table, table.shards[index]);
    note(table.shards[index]);
    if (id.part != 0) continue;
    if (table.pruning && rank.remaps[s].positions > 0) {
      SavedShard& remap = table.pruning->remaps[id.block];
      save_remap(rank, s, section, folder, *table.pruning, remap);
      note(remap);
    }
    for (const bool waits : {false, true}) {
      if (!table.hashing || (waits && table.hashing->candidates.empty())) continue;
      SavedShard& keys = (waits ? table.hashing->candidates : table.hashing->keys)[id.block];
      save_keys(rank, s, section, folder, waits, keys);
      note(keys);
    }
  }
  return lines;
}

void commit(const fs::path& folder, Manifest& manifest, const std::vector<std::string>& written,
            CollectiveSection& section) {
  std::map<std::string, SavedShard> noted;
  for (const std::string& lines : written) {
    std::istringstream words(lines);
    for (SavedShard file;
         words >> file.file >> file.rows_per_block >> file.header_bytes >> file.checksum;) {
      noted[file.file] = file;
    }
  }
  for_files(manifest, [&](const Tensors& tensors, SavedShard& saved) {
    SavedShard& file = noted.at(saved.file);
    file.offset = saved.offset;
    file.size = saved.size;
    saved = file;
    // Opening it proves that this rank sees what the others wrote.
    const ShardReader reader(folder / manifest.generation, tensors, saved);
    section.heartbeat();
  });
  // In the subfolder first, so that whatever a kill leaves behind is removed with that.
  const fs::path draft = folder / manifest.generation / kManifestName;
  internal::write_file(draft, manifest_text(manifest));
  File(folder / manifest.generation, O_RDONLY | O_DIRECTORY).sync();
  File(folder, O_RDONLY | O_DIRECTORY).sync();
  fs::rename(draft, folder / kManifestName);
  File(folder, O_RDONLY | O_DIRECTORY).sync();
}

}  // namespace

void check_save(SettledRank rank, const fs::path& folder, const SaveOptions& options) {
  CollectiveSection(rank.context).run([&] {
    if (rank.context.plan.rank != 0) return std::string();
    check_save_folder(folder);
    check_replaceable(folder, rank.history, options);
    check_room(folder, describe(rank.context, {}, {}), options);
    return std::string();
  });
}

void save_checkpoint(SettledRank rank, const fs::path& folder, Progress progress,
                     const Metadata& metadata, const SaveOptions& options) {
  const bool leads = rank.context.plan.rank == 0;
  CollectiveSection section(rank.context);
  Manifest manifest = describe(rank.context, progress, metadata);
  // Held from the look at what is there until the last tidying.
  std::optional<SaveLock> turn;
  manifest.generation = section.run([&]() -> std::string {
    if (!leads) return {};
    manifest_text(manifest);  // refuses bad metadata before anything is written
    fs::create_directories(folder);
    turn.emplace(folder, [&] { section.heartbeat(); });
    check_replaceable(folder, rank.history, options);
    tidy(folder);
    std::string generation = new_generation(progress.step);
    fs::create_directory(folder / generation);
    return generation;
  })[0];
  // Already now, since a save can fail after its manifest is in place.
  rank.history.insert(manifest.generation);
  try {
    const std::vector<std::string> written = section.run(
        [&] { return write_shards(rank, section, folder / manifest.generation, manifest); });
    section.run([&] {
      if (leads) commit(folder, manifest, written, section);
      return std::string();
    });
  } catch (const Error&) {
    if (leads) tidy(folder);
    throw;
  }
  if (leads) tidy(folder);
}

}  // namespace rowstow::runtime
