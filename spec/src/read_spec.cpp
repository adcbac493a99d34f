#include <algorithm>

#include "readers.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/documents.hpp"
#include "rowstow/spec/internal/field_error.hpp"
#include "rowstow/spec/internal/json.hpp"
#include "rowstow/spec/internal/settings.hpp"
#include "table_sheet.hpp"

namespace rowstow {
namespace internal {
namespace {

Dense read_dense(const Node& node) {
  node.allow_only({"flops_per_sample", "parameters", "gradient_data_type"});
  Dense dense{node.require("flops_per_sample").number(), node.require("parameters").count()};
  node.read("gradient_data_type", dense.gradient_data_type);
  return dense;
}

Training read_training(const Node& node) {
  node.allow_only({"batch_size", "global_batch_size", "optimizer", "pipeline", "prefetch_depth",
                   "lookahead", "comms", "id_headroom", "dense_ms", "dense",
                   "reserved_hbm_per_sample"});
  Training training;
  node.read("batch_size", training.batch_size);
  node.read("global_batch_size", training.global_batch_size);
  const Node optimizer = node.require(
      "optimizer", "add \"optimizer\": sgd, adagrad, rowwise_adagrad, adam, or none for inference");
  if (optimizer.is_object()) optimizer.require("type");
  training.optimizer = read_optimizer(optimizer, {});
  node.read("pipeline", training.pipeline);
  node.read("prefetch_depth", training.prefetch_depth);
  node.read("lookahead", training.lookahead);
  node.read("id_headroom", training.id_headroom);
  node.read("dense_ms", training.dense_ms);
  if (const auto dense = node.find("dense")) training.dense = read_dense(*dense);
  if (const auto reserve = node.find("reserved_hbm_per_sample")) {
    training.reserved_hbm_per_sample = reserve->bytes();
  }
  if (const auto comms = node.find("comms")) {
    comms->allow_only({"forward", "backward"});
    training.comms =
        Comms{comms->require("forward").as<DataType>(), comms->require("backward").as<DataType>()};
  }
  return training;
}

/// Whether the object has a member at a dotted path; a list index ends the path.
bool has_path(const Node& object, std::string_view path) {
  const std::size_t end = path.find_first_of(".[");
  const auto member = object.find(path.substr(0, end));
  if (!member || end == std::string_view::npos || path[end] == '[') return member.has_value();
  return member->is_object() && has_path(*member, path.substr(end + 1));
}

/// Validates, and points at `defaults` where a table inherited the bad value.
void validate_as_written(const Spec& spec, const Node& root) {
  try {
    validate(spec);
  } catch (const FieldError& error) {
    const auto defaults = root.find("defaults");
    const auto& [field, table] = error.path;
    if (!defaults || !table || !has_path(*defaults, field)) throw;
    if (has_path(root.require("tables").elements()[*table], field)) throw;
    throw FieldError("defaults." + field, error.value, error.rule, error.hint());
  }
}

/// Notes a table field's default if some table is left with it.
void note_table_defaults(const Node& root, ReadContext& context) {
  const auto defaults = root.find("defaults");
  const std::vector<Node> tables = root.require("tables").elements();
  const auto note = [&](std::string_view key, std::string_view alternative, const char* value) {
    const auto lacks = [&](const Node& node) { return !node.find(key) && !node.find(alternative); };
    if ((!defaults || lacks(*defaults)) && std::ranges::any_of(tables, lacks)) {
      context.defaults_used.push_back({std::string(key), value});
    }
  };
  note("data_type", "", "fp32");
  note("pooling", "", "sum");
  note("pooling_factor", "features", "1");
}

void note_defaults(const Spec& spec, const Node& root, ReadContext& context) {
  auto& used = context.defaults_used;
  const Node training = root.require("training");
  if (!root.find("cost_model")) used.push_back({"cost_model", "native"});
  if (!spec.training.pipeline)
    used.push_back({"pipeline", std::string(name_of(pipeline_of(spec)))});
  if (spec.cost_model == CostModelKind::kNative) {
    if (!training.find("prefetch_depth")) used.push_back({"prefetch_depth", "1"});
    if (!training.find("id_headroom")) used.push_back({"id_headroom", "1.5"});
    if (!training.find("dense_ms") && !spec.training.dense) used.push_back({"dense_ms", "0"});
  } else if (std::ranges::any_of(spec.tables,
                                 [](const Table& t) { return !t.constraints.min_partition; })) {
    used.push_back({"min_partition", "128"});
  }
  note_table_defaults(root, context);
}

/// A new type may leave the old one's keys idle, which a file may hold only among all the keys.
void spell_out_optimizers(Json& document, const Spec& spec) {
  const Json whole = spec_document(spec);
  document["training"]["optimizer"] = whole["training"]["optimizer"];
  if (Node(document).find("defaults")) document["defaults"].erase("optimizer");
  for (std::size_t i = 0; i < spec.tables.size(); ++i) {
    if (spec.tables[i].optimizer)
      document["tables"][i]["optimizer"] = whole["tables"][i]["optimizer"];
  }
}

/// A sheet's cells are text, which is given the spelling that the schema has.
void respell(Json& stated, const Json& standard) {
  if (!stated.is_object() || !standard.is_object()) {
    stated = standard;
    return;
  }
  for (const auto& member : stated.items()) {
    if (standard.contains(member.key())) respell(member.value(), standard[member.key()]);
  }
}

/// A preset's file may be out of reach of a saved spec, so its contents take the place of its name.
SpecOrigin origin_of(Json document, const Spec& spec, const ReadContext& context) {
  if (!context.preset_file.is_null()) document["topology"]["hardware"] = context.preset_file;
  if (context.has_sheet) {
    const Json standard = spec_document(spec)["tables"];
    for (std::size_t i = 0; i < standard.size(); ++i) respell(document["tables"][i], standard[i]);
  }
  if (context.retypes_optimizer) spell_out_optimizers(document, spec);
  return {std::make_shared<const std::string>(
      document.dump(-1, ' ', false, Json::error_handler_t::replace))};
}

/// Replaces a `tables` that names a file by its rows, and points errors in them at their lines.
Spec read_with_sheet(Json& document, std::vector<std::string> settings, ReadContext& context) {
  std::filesystem::path folder = context.folder;
  std::erase_if(settings, [&](const std::string& setting) {
    if (setting_path(setting) != "tables" || !document.is_object()) return false;
    const std::string value = setting_value(setting);
    const Json parsed = Json::parse(value, nullptr, /*allow_exceptions=*/false);
    document["tables"] = parsed.is_discarded() ? Json(value) : parsed;
    folder = folder_for(document["tables"], context);
    return true;
  });
  const auto tables = Node(document).find("tables");
  if (!tables || !(tables->is_text() || tables->is_object())) {
    return read_spec_with(document, settings, context);
  }
  Node(document).allow_version(kFormatVersion);
  TableSheet sheet = load_table_sheet(*tables, folder, context.files);
  document["tables"] = std::move(sheet.tables);
  context.has_sheet = true;
  try {
    Spec spec = read_spec_with(document, settings, context);
    spec.origin.notes = std::move(sheet.notes);
    return spec;
  } catch (const FieldError& error) {
    throw sheet.located(error);
  }
}

}  // namespace

Spec read_spec(const Json& document, ReadContext& context,
               const std::function<void(Spec&)>& amend) {
  const Node root(document);
  root.allow_version(kFormatVersion);
  if (root.find("estimate") && !root.find("topology")) {
    throw InputError("this is a plan, where a spec was expected", "give the spec first");
  }
  root.allow_only({"version", "description", "cost_model", "topology", "training", "defaults",
                   "tables", "$schema"});
  Spec spec;
  root.read("cost_model", spec.cost_model);
  spec.topology = read_topology(root.require("topology"), context);
  spec.training = read_training(root.require("training"));
  spec.tables = read_tables(root, spec.training.optimizer);
  if (amend) amend(spec);
  validate_as_written(spec, root);
  refuse_idle_optimizer_keys(root, spec, context);
  note_defaults(spec, root, context);
  spec.origin = origin_of(document, spec, context);
  return spec;
}

}  // namespace internal

Spec parse_spec(std::string_view text, const SpecOptions& options,
                const std::filesystem::path& source) {
  const std::string name = internal::source_name(source);
  auto document = internal::naming_source(name, [&] { return internal::parse_json(text); });
  SpecFiles own_files;
  internal::ReadContext context{options.files != nullptr ? *options.files : own_files,
                                source.parent_path()};
  context.pins_keys = options.pins_keys;
  const std::string edits =
      options.settings.empty() ? "" : " with " + internal::listed(options.settings);
  Spec spec = internal::naming_source(
      name + edits, [&] { return internal::read_with_sheet(document, options.settings, context); });
  if (options.defaults_used != nullptr) *options.defaults_used = std::move(context.defaults_used);
  return spec;
}

Spec load_spec(const std::filesystem::path& path, const SpecOptions& options) {
  return parse_spec(internal::read_file(path, internal::kMaxSpecBytes), options, path);
}

Spec with_settings(const Spec& spec, const std::vector<std::string>& settings) {
  SpecFiles files;
  internal::ReadContext context{files};
  return read_spec_with(internal::stated_document(spec), settings, context);
}

}  // namespace rowstow
