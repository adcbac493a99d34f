// A spec as its author stated it. A figure that a preset or a default supplied must stay theirs:
// once written out, it would no longer follow a change of hardware.

#include <algorithm>
#include <optional>

#include "readers.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/spec/internal/documents.hpp"

namespace rowstow {
namespace internal {
namespace {

std::optional<Spec> read_alone(const Json& document) {
  SpecFiles files;
  ReadContext context{files};
  try {
    return read_spec(document, context);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

/// Makes in `stated` the changes that lead from `before` to `after`.
void carry_changes(const Json& before, const Json& after, Json& stated) {
  for (const auto& member : before.items()) {
    if (!after.contains(member.key())) stated.erase(member.key());
  }
  for (const auto& member : after.items()) {
    const Json old = before.value(member.key(), Json());
    if (old == member.value()) continue;
    // A profile adds one key to this block, which may come from `defaults`.
    if (member.key() == "hashing" && old.is_object()) {
      carry_changes(old, member.value(), stated.emplace("hashing", Json::object()).first.value());
    } else {
      stated[member.key()] = member.value();
    }
  }
}

/// Absent if the changes cannot be made key by key, as when tables were added.
std::optional<Json> amended_origin(const Spec& spec) {
  if (!spec.origin.json) return std::nullopt;
  Json stated{{"version", kFormatVersion}};
  stated.update(Json::parse(*spec.origin.json));
  const std::optional<Spec> original = read_alone(stated);
  if (original == spec) return stated;
  if (!original || original->tables.size() != spec.tables.size()) return std::nullopt;
  const Json before = spec_document(*original);
  const Json after = spec_document(spec);
  if (original->cost_model != spec.cost_model) stated["cost_model"] = after["cost_model"];
  for (const char* block : {"topology", "training"}) {
    carry_changes(before[block], after[block], stated[block]);
  }
  for (std::size_t i = 0; i < spec.tables.size(); ++i) {
    carry_changes(before["tables"][i], after["tables"][i], stated["tables"][i]);
  }
  return read_alone(stated) == spec ? std::optional(stated) : std::nullopt;
}

void drop_equal(Json& block, const Json& supplied, std::initializer_list<const char*> required) {
  for (const auto& member : supplied.items()) {
    if (std::ranges::count(required, member.key()) > 0) continue;
    if (block.value(member.key(), Json()) == member.value()) block.erase(member.key());
  }
}

/// For a spec that was built in code.
Json without_defaults(const Spec& spec) {
  Json document = spec_document(spec);
  Spec plain{.tables = {Table{}}};
  const bool has_preset = document["topology"].contains("hardware");
  if (has_preset) plain.topology = make_topology(spec.topology.hardware, spec.topology.world_size);
  const Json supplied = spec_document(plain);
  if (has_preset)
    drop_equal(document["topology"], supplied["topology"], {"world_size", "hardware"});
  drop_equal(document["training"], supplied["training"], {"optimizer"});
  for (Json& table : document["tables"]) {
    drop_equal(table, supplied["tables"][0], {"name", "num_embeddings", "embedding_dim"});
  }
  return document;
}

}  // namespace

Json stated_document(const Spec& spec) {
  std::optional<Json> stated = amended_origin(spec);
  return stated ? *std::move(stated) : without_defaults(spec);
}

}  // namespace internal

std::string to_stated_json(const Spec& spec) {
  return internal::dump_by_line(internal::stated_document(spec));
}

void save_spec(const Spec& spec, const std::filesystem::path& path) {
  internal::write_file(path, to_stated_json(spec));
}

}  // namespace rowstow
