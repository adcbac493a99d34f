// The input is a manifest for the stored checkpoint's files. Its checksum is made right, so that
// changes reach the code behind it. What follows a zero byte overwrites the start of one file.

#include <fmt/format.h>

#include <algorithm>
#include <fstream>

#include "fuzzer.hpp"
#include "rowstow/runtime/internal/hash.hpp"
#include "rowstow/runtime/internal/manifest.hpp"
#include "rowstow/runtime/runtime.hpp"
#include "rowstow/spec/internal/json.hpp"
#include "rowstow/spec/io.hpp"

namespace rowstow::testing {
namespace {

namespace fs = std::filesystem;

/// Every table whole on one rank, so that a load must put the saved shards together.
Runtime one_rank() {
  Spec spec = load_spec(source_path("tests/data/v1/spec.json"));
  spec.topology = make_topology("h100-80gb", 1);
  Plan plan;
  for (Table& table : spec.tables) {
    table.constraints = {};
    plan.tables.push_back({.name = table.name,
                           .module = table.module,
                           .shards = {{0, {}, {physical_rows(table), table.embedding_dim}}}});
  }
  return {spec, plan, {.device = make_cpu_device(1)}};
}

std::string signed_manifest(const std::string& text) {
  internal::Json document = internal::parse_json(text);
  if (!document.is_object() || !document.contains("checksum")) return text;
  document.erase("checksum");
  document["checksum"] = fmt::format("{:016x}", runtime::hash_of(document.dump()));
  return document.dump();
}

}  // namespace

void fuzz(const std::string& input) {
  static const fs::path stored = source_path("tests/data/v1/checkpoint");
  static const runtime::Manifest original = runtime::read_manifest(stored);
  static const ScratchFolder folder;
  static Runtime runtime = one_rank();

  const std::size_t end = std::min(input.find('\0'), input.size());
  const std::string manifest = signed_manifest(input.substr(0, end));
  fs::copy(stored, folder.path(),
           fs::copy_options::recursive | fs::copy_options::overwrite_existing);
  folder.write(runtime::kManifestName, manifest);
  if (end < input.size()) {
    const fs::path file =
        fs::path(folder.path(original.generation)) / original.tables[0].shards[0].file;
    std::fstream(file, std::ios::in | std::ios::out | std::ios::binary) << input.substr(end + 1);
  }

  const std::uint64_t before = runtime.weights_checksum();
  try {
    runtime.load(folder.path());
  } catch (const InputError&) {
    expect(runtime.weights_checksum() == before, "a refused load changes no weight");
  }
}

}  // namespace rowstow::testing
