#include "rowstow/runtime/internal/manifest.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <random>
#include <set>

#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/runtime/internal/hash.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/internal/json.hpp"
#include "rowstow/spec/internal/json_node.hpp"
#include "rowstow/spec/row_order.hpp"
#include "rowstow/spec/table.hpp"

namespace rowstow {
namespace runtime {
namespace {

using internal::Json;
using internal::Node;

constexpr int kVersion = 1;
constexpr std::string_view kGenerationPrefix = "rowstow-step-";
// Far above what is ever written; they keep sizes within 64 bits and buffers bounded.
constexpr std::int64_t kMaxRows = std::int64_t{1} << 40, kMaxColumns = 1 << 16,
                       kMaxBlockElements = 1 << 22;

std::string hex(std::uint64_t value) { return fmt::format("{:016x}", value); }

bool only(std::string_view text, const char* characters) {
  return !text.empty() && text.find_first_not_of(characters) == std::string_view::npos;
}

std::int64_t within(const Node& node, std::int64_t least, std::int64_t most) {
  const std::int64_t value = node.count();
  if (value < least || value > most) node.fail(fmt::format("must be from {} to {}", least, most));
  return value;
}

std::uint64_t read_hex(const Node& node) {
  const std::string digits = node.text();
  if (digits.size() != 16 || !only(digits, "0123456789abcdef")) {
    node.fail("must be 16 hexadecimal digits");
  }
  return std::stoull(digits, nullptr, 16);
}

Extent read_extent(const Node& node, std::int64_t least) {
  const std::vector<Node> pair = node.elements();
  if (pair.size() != 2) node.fail("must be [rows, columns]");
  return {within(pair[0], least, kMaxRows), within(pair[1], least, kMaxColumns)};
}

SavedShard read_shard(const Node& node) {
  SavedShard shard{node.require("file").text(), read_extent(node.require("offset"), 0),
                   read_extent(node.require("size"), 1)};
  if (!only(shard.file, "abcdefghijklmnopqrstuvwxyz0123456789-.") || shard.file[0] == '.') {
    node.require("file").fail("must be a plain file name");
  }
  shard.rows_per_block =
      within(node.require("rows_per_block"), 1, kMaxBlockElements / shard.size.columns);
  shard.header_bytes = within(node.require("header_bytes"), 8, kMiB);
  shard.checksum = read_hex(node.require("checksum"));
  return shard;
}

bool shards_tile(const std::vector<SavedShard>& shards, Extent whole) {
  using Interval = std::pair<std::int64_t, std::int64_t>;
  std::set<Interval> rows, columns, corners;
  for (const SavedShard& shard : shards) {
    rows.emplace(shard.offset.rows, shard.size.rows);
    columns.emplace(shard.offset.columns, shard.size.columns);
    corners.emplace(shard.offset.rows, shard.offset.columns);
  }
  const auto covered = [](const std::set<Interval>& intervals) {
    std::int64_t end = 0;
    for (const auto& [offset, size] : intervals) end = offset == end ? end + size : -1;
    return end;
  };
  return Extent{covered(rows), covered(columns)} == whole && corners.size() == shards.size() &&
         corners.size() == rows.size() * columns.size();
}

std::vector<SavedShard> read_shards(const Node& node, Extent whole) {
  std::vector<SavedShard> shards;
  for (const Node& shard : node.elements()) shards.push_back(read_shard(shard));
  if (!shards_tile(shards, whole)) node.fail("must cover the table exactly once");
  std::ranges::stable_sort(shards, {}, [](const SavedShard& shard) { return shard.offset.rows; });
  return shards;
}

SavedHashing read_hashing(const Node& node, const SavedTable& table) {
  if (table.pruning || table.row_order != RowOrder::kIdentity) {
    node.fail("excludes pruning and a scrambled row order");
  }
  const Extent whole{table.size.rows, 1};
  SavedHashing hashing{within(node.require("bucket_rows"), kKeyWays, kMaxKeyBucketRows),
                       read_shards(node.require("keys"), whole)};
  if (const auto files = node.find("candidates")) hashing.candidates = read_shards(*files, whole);
  return hashing;
}

Json shards_value(const std::vector<SavedShard>& shards) {
  Json value = Json::array();
  for (const SavedShard& shard : shards) {
    value.push_back({{"file", shard.file},
                     {"offset", {shard.offset.rows, shard.offset.columns}},
                     {"size", {shard.size.rows, shard.size.columns}},
                     {"rows_per_block", shard.rows_per_block},
                     {"header_bytes", shard.header_bytes},
                     {"checksum", hex(shard.checksum)}});
  }
  return value;
}

Manifest read_document(Json document) {
  const Node root(document);
  if (root.require("format").text() != kManifestFormat) {
    root.require("format").fail(fmt::format("must be \"{}\"", kManifestFormat));
  }
  root.allow_version(kVersion);
  const std::string checksum = root.require("checksum").text();
  document.erase("checksum");
  if (checksum != hex(hash_of(document.dump()))) {
    throw InputError("the checksum does not match: the file was altered",
                     "restore the checkpoint from a copy");
  }
  within(root.require("scramble_version"), kScrambleVersion, kScrambleVersion);

  Manifest manifest{within(root.require("step"), 0, std::int64_t{1} << 62)};
  if (const auto skipped = root.find("skipped_steps")) {
    manifest.skipped_steps = within(*skipped, 0, manifest.step);
  }
  if (const auto seed = root.find("seed")) manifest.seed = read_hex(*seed);
  const Node metadata = root.require("metadata");
  if (!metadata.is_object()) metadata.fail("must be an object");
  for (const auto& entry : document["metadata"].items()) {
    manifest.metadata[entry.key()] = metadata.require(entry.key()).text();
  }
  manifest.generation = root.require("folder").text();
  if (!is_generation(manifest.generation)) root.require("folder").fail("must be a save's folder");
  for (const Node& node : root.require("tables").elements()) {
    SavedTable table{node.require("name").text(), read_extent(node.require("size"), 1),
                     node.require("data_type").as<DataType>(),
                     node.require("optimizer").as<OptimizerType>(),
                     node.require("row_order").as<RowOrder>()};
    table.shards = read_shards(node.require("shards"), table.size);
    if (const auto pruning = node.find("pruning")) {
      const std::int64_t ids = within(pruning->require("ids"), table.size.rows, kMaxRows);
      table.pruning = {ids, within(pruning->require("bucket_rows"), 2, 256),
                       pruning->require("has_scores").boolean(),
                       read_shards(pruning->require("ledgers"), {ids, 1})};
    }
    if (const auto hashing = node.find("hashing")) table.hashing = read_hashing(*hashing, table);
    manifest.tables.push_back(std::move(table));
  }
  return manifest;
}

}  // namespace

std::string manifest_text(const Manifest& manifest) {
  Json tables = Json::array();
  for (const SavedTable& table : manifest.tables) {
    tables.push_back({{"name", table.name},
                      {"size", {table.size.rows, table.size.columns}},
                      {"data_type", name_of(table.data_type)},
                      {"optimizer", name_of(table.optimizer)},
                      {"row_order", name_of(table.row_order)},
                      {"shards", shards_value(table.shards)}});
    if (table.hashing) {
      Json& hashing = tables.back()["hashing"] = {{"bucket_rows", table.hashing->bucket_rows},
                                                  {"keys", shards_value(table.hashing->keys)}};
      if (!table.hashing->candidates.empty())
        hashing["candidates"] = shards_value(table.hashing->candidates);
    }
    if (!table.pruning) continue;
    tables.back()["pruning"] = {{"ids", table.pruning->ids},
                                {"bucket_rows", table.pruning->bucket_rows},
                                {"has_scores", table.pruning->has_scores},
                                {"ledgers", shards_value(table.pruning->remaps)}};
  }
  Json document{{"format", kManifestFormat},
                {"version", kVersion},
                {"step", manifest.step},
                {"metadata", manifest.metadata},
                {"folder", manifest.generation},
                {"scramble_version", kScrambleVersion},
                {"skipped_steps", manifest.skipped_steps}};
  if (manifest.seed) document["seed"] = hex(*manifest.seed);
  document["tables"] = std::move(tables);
  try {
    document["checksum"] = hex(hash_of(document.dump()));
  } catch (const Json::type_error&) {
    throw InputError("a checkpoint's metadata must be UTF-8", "encode binary data, as with base64");
  }
  return internal::dump_by_line(document);
}

Manifest read_manifest(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kManifestName;
  const std::string text = internal::read_file(path, kGiB);
  try {
    return read_document(internal::parse_json(text));
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path.string(), error.what()), error.hint());
  }
}

CheckpointInfo info_of(const Manifest& manifest) {
  CheckpointInfo info{manifest.step, manifest.metadata, {}, manifest.skipped_steps, manifest.seed};
  for (const SavedTable& table : manifest.tables) info.tables.push_back(table.name);
  return info;
}

std::string shard_file_name(std::size_t table, int block, int part) {
  return fmt::format("table-{}-{}-{}.safetensors", table, block, part);
}

std::string new_generation(std::int64_t step) {
  return fmt::format("{}{}-{:08x}", kGenerationPrefix, step, std::random_device{}());
}

bool is_generation(const std::string& name) {
  constexpr std::size_t kDigits = 8;
  if (!name.starts_with(kGenerationPrefix)) return false;
  const std::string_view rest = std::string_view(name).substr(kGenerationPrefix.size());
  const std::size_t dash = rest.find('-');
  return dash != std::string_view::npos && only(rest.substr(0, dash), "0123456789") &&
         rest.size() == dash + 1 + kDigits && only(rest.substr(dash + 1), "0123456789abcdef");
}

std::vector<std::filesystem::path> generations_in(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> found;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (is_generation(entry.path().filename())) found.push_back(entry.path());
  }
  return found;
}

}  // namespace runtime

CheckpointInfo read_checkpoint_info(const std::filesystem::path& folder) {
  return runtime::info_of(runtime::read_manifest(folder));
}

}  // namespace rowstow
