// `PATH=VALUE` edits. They change the document, not the Spec, so that the reader's rules and
// defaults apply to the result.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "quantity.hpp"
#include "readers.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/device_fields.hpp"
#include "rowstow/spec/internal/documents.hpp"
#include "rowstow/spec/internal/field_error.hpp"
#include "rowstow/spec/internal/json.hpp"
#include "rowstow/spec/internal/settings.hpp"
#include "rowstow/spec/internal/sharding_rules.hpp"
#include "validation.hpp"

namespace rowstow::internal {
namespace {

using Keys = std::vector<std::string>;

struct Setting {
  std::string path;
  /// The pattern of `tables[...]`, if the path starts so.
  std::optional<std::string> tables;
  Keys keys;
  Json value;
  /// For a value such as `x2`.
  std::optional<double> factor;
};

void read_value(std::string_view text, Setting& setting) {
  setting.value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (setting.value.is_discarded()) setting.value = text;
  if (!text.starts_with('x')) return;
  const Json factor = Json::parse(text.substr(1), nullptr, /*allow_exceptions=*/false);
  if (factor.is_number()) setting.factor = factor.get<double>();
}

Setting parse_setting(const std::string& text) {
  const auto malformed = [&] {
    return InputError(fmt::format("\"{}\" is not a setting", text),
                      "write PATH=VALUE, as in topology.world_size=16 or "
                      "'tables[user*].num_embeddings=x2'");
  };
  Setting setting;
  std::size_t start = 0;
  if (text.starts_with("tables[")) {
    const std::size_t end = text.find("].");
    if (end == std::string::npos) throw malformed();
    setting.tables = text.substr(7, end - 7);
    start = end + 2;
  } else if (text.starts_with("tables.")) {
    setting.tables = "*";
    start = 7;
  }
  const std::size_t equals = text.find('=', start);
  if (equals == std::string::npos || equals + 1 == text.size()) throw malformed();
  setting.path = text.substr(0, equals);
  while (start <= equals) {
    const std::size_t end = std::min(text.find('.', start), equals);
    setting.keys.emplace_back(trimmed(std::string_view(text).substr(start, end - start)));
    if (setting.keys.back().empty() || setting.keys.size() > 8) throw malformed();
    start = end + 1;
  }
  read_value(trimmed(std::string_view(text).substr(equals + 1)), setting);
  return setting;
}

Json multiplied(const Json& value, const Setting& setting, double factor) {
  if (value.is_number_float()) return value.get<double>() * factor;
  if (value.is_number()) return std::round(value.get<double>() * factor);
  const auto* text = value.get_ptr<const std::string*>();
  if (text == nullptr || text->find_first_of("0123456789") != 0) {
    throw FieldError(setting.path, "", "has no number to multiply", "give the value itself");
  }
  const Quantity quantity = split_quantity(*text);
  return fmt::format("{} {}", quantity.number * factor, quantity.unit);
}

Json value_at(const Json& object, const Keys& keys) {
  const Json* value = &object;
  for (const std::string& key : keys) {
    if (!value->is_object() || !value->contains(key)) return nullptr;
    value = &(*value)[key];
  }
  return *value;
}

/// Sets a member, and drops the members that it is an alternative to.
void assign(Json& object, const Keys& keys, Json value) {
  Json* parent = &object;
  for (std::size_t i = 0; i + 1 < keys.size(); ++i) {
    if (!parent->is_object()) break;
    parent = &(*parent)[keys[i]];
    if (keys[i] == "optimizer" && parent->is_string()) *parent = Json{{"type", *parent}};
    if (parent->is_null()) *parent = Json::object();
  }
  if (!parent->is_object()) {
    throw FieldError(fmt::format("{}", fmt::join(keys, ".")), "", "is not a field of the spec");
  }
  const std::string& key = keys.back();
  if (key == "optimizer" && !value.is_null()) {
    // Key by key, as a table's optimizer lies over the training's: a new type keeps the rate.
    Json& optimizer = (*parent)[key];
    if (optimizer.is_string() && value.is_object()) optimizer = Json{{"type", optimizer}};
    if (optimizer.is_object()) {
      return optimizer.update(value.is_object() ? value : Json{{"type", value}});
    }
  }
  if (key == "zipf") parent->clear();
  for (const auto& [one, other] : {std::pair{"batch_size", "global_batch_size"},
                                   {"ddr_per_host", "ddr_per_rank"},
                                   {"dense_ms", "dense"},
                                   {"pooling_factor", "features"}}) {
    if (key == one) parent->erase(other);
    if (key == other) parent->erase(one);
  }
  if (key == "hardware") {
    for (const char* figure : {"hbm", "devices", "price_per_device_hour", "compute_device",
                               "timing", "nvlink_domain_size", "peak_flops"}) {
      parent->erase(figure);
    }
    for (const BandwidthField& field : kBandwidthFields) parent->erase(field.key);
  }
  (*parent)[key] = std::move(value);
}

Json spelled_out(const Optimizer& optimizer) {
  return {{"type", name_of(optimizer.type)},
          {"learning_rate", optimizer.learning_rate},
          {"epsilon", optimizer.epsilon},
          {"beta1", optimizer.beta1},
          {"beta2", optimizer.beta2},
          {"weight_decay", optimizer.weight_decay},
          {"weight_decay_mode", name_of(optimizer.weight_decay_mode)},
          {"initial_accumulator_value", optimizer.initial_accumulator_value}};
}

/// The spec with every figure that a setting can multiply, also those given another way.
Json current_figures(const Spec& spec) {
  Json figures = spec_document(spec);
  const Topology& topology = spec.topology;
  const int local = topology.local_world_size;
  const Bytes pool = topology.ddr_per_host.value_or(topology.ddr_per_rank.value_or(0) * local);
  figures["topology"]["ddr_per_host"] = pool;
  figures["topology"]["ddr_per_rank"] = pool / local;
  if (topology.ddr_per_host && !topology.reserved_ddr) {
    figures["topology"]["reserved_ddr"] = kDefaultReservedDdr.share;
  }
  figures["training"]["batch_size"] = batch_per_rank(spec);
  figures["training"]["global_batch_size"] = global_batch(spec);
  figures["training"]["optimizer"] = spelled_out(spec.training.optimizer);
  for (std::size_t i = 0; i < spec.tables.size(); ++i) {
    figures["tables"][i]["optimizer"] = spelled_out(optimizer_of(spec, spec.tables[i]));
    if (spec.tables[i].hashing)
      figures["tables"][i]["hashing"]["expected_keys"] = id_count(spec.tables[i]);
  }
  return figures;
}

Keys expected_keys_path() { return {"hashing", "expected_keys"}; }

/// Another capacity does not change a hashed table's keys, so they are written down first.
void pin_keys(Json& table, const Json& current) {
  if (Json keys = value_at(current, expected_keys_path()); !keys.is_null())
    assign(table, expected_keys_path(), std::move(keys));
}

void apply_to(Json& object, const Json& current, const Setting& setting) {
  if (setting.keys == Keys{"pooling_factor"} && setting.factor &&
      current.contains("max_pooling_factor")) {
    assign(object, {"max_pooling_factor"},
           multiplied(current["max_pooling_factor"], setting, *setting.factor));
  }
  // A shared table has one pooling factor for each feature.
  if (setting.keys == Keys{"pooling_factor"} && current.contains("features")) {
    Json features = current["features"];
    for (Json& feature : features) apply_to(feature, Json(feature), setting);
    return assign(object, {"features"}, features);
  }
  // A feature's own pooling would hide the table's.
  if (setting.keys == Keys{"pooling"} && current.contains("features")) {
    Json features = current["features"];
    for (Json& feature : features) {
      if (feature.is_object()) feature.erase("pooling");
    }
    assign(object, {"features"}, features);
  }
  assign(object, setting.keys,
         setting.factor ? multiplied(value_at(current, setting.keys), setting, *setting.factor)
                        : setting.value);
}

void apply_to_tables(Json& document, const Json& current, const Setting& setting,
                     const std::string& pattern, bool pins_keys) {
  std::vector<std::string> names;
  std::vector<std::size_t> chosen;
  for (const Node& table : Node(current).require("tables").elements()) {
    std::string module;
    table.read("module", module);
    const std::string name = table.require("name").text();
    names.push_back(qualified_name(module, name));
    if (matches_glob(pattern, name) || matches_glob(pattern, names.back())) {
      chosen.push_back(names.size() - 1);
    }
  }
  for (std::size_t i = 0; chosen.empty() && i < names.size(); ++i) {
    if (pattern == std::to_string(i)) chosen.push_back(i);  // the path as errors print it
  }
  if (chosen.empty())
    throw FieldError(setting.path, "", "matches no table", suggestion(pattern, names));
  // Plain tables have no keys to multiply.
  const auto is_plain = [&](std::size_t i) { return !current["tables"][i].contains("hashing"); };
  if (setting.factor && setting.keys == expected_keys_path() &&
      !std::ranges::all_of(chosen, is_plain)) {
    std::erase_if(chosen, is_plain);
  }
  const bool scales_torchrec_width =
      setting.factor && setting.keys == Keys{"embedding_dim"} &&
      current.value("cost_model", Json()) == name_of(CostModelKind::kTorchRec);
  for (std::size_t i : chosen) {
    Json& table = document["tables"][i];
    if (pins_keys && setting.keys == Keys{"num_embeddings"}) pin_keys(table, current["tables"][i]);
    apply_to(table, current["tables"][i], setting);
    if (!scales_torchrec_width || !table["embedding_dim"].is_number()) continue;
    const double steps = table["embedding_dim"].get<double>() / kTorchRecWidthStep;
    table["embedding_dim"] = std::ceil(steps) * kTorchRecWidthStep;
  }
}

/// The keys of an optimizer that the setting names.
Keys optimizer_keys(const Setting& setting) {
  const auto optimizer = std::ranges::find(setting.keys, "optimizer");
  if (optimizer == setting.keys.end()) return {};
  if (optimizer + 1 != setting.keys.end()) return {optimizer[1]};
  if (!setting.value.is_object()) return {"type"};
  Keys keys;
  for (const auto& member : setting.value.items()) keys.push_back(member.key());
  return keys;
}

void note_optimizer_keys(const Setting& setting, ReadContext& context) {
  for (const std::string& key : optimizer_keys(setting)) {
    if (key == "type") context.retypes_optimizer = true;
    context.optimizer_keys_set.push_back(key);
  }
}

/// Refuses a setting of the training's optimizer that reaches no table.
void refuse_hidden_optimizer_keys(const Setting& setting, const Spec& spec) {
  if (setting.tables || setting.keys[0] != "training") return;
  for (const std::string& key : optimizer_keys(setting)) {
    const Json value = spelled_out(spec.training.optimizer)[key];
    const auto takes_it = [&](const Table& table) {
      return spelled_out(optimizer_of(spec, table))[key] == value;
    };
    if (std::ranges::any_of(spec.tables, takes_it)) continue;
    throw FieldError("training.optimizer." + key, value.dump(),
                     "would have no effect, as every table has its own",
                     fmt::format("set tables.optimizer.{} instead", key));
  }
}

std::optional<Spec> read_if_valid(const Json& document, ReadContext context) {
  try {
    return read_spec(document, context);
  } catch (const InputError&) {
    return std::nullopt;  // a later setting may mend it
  }
}

/// Records where each table's ids were measured, if the edits moved the spec away from there.
void pin_miss_curves(const Spec& before, Spec& after) {
  for (std::size_t i = 0; i < std::min(before.tables.size(), after.tables.size()); ++i) {
    const Table& old_table = before.tables[i];
    Table& table = after.tables[i];
    if (!table.access || !old_table.access) continue;
    Access& access = *table.access;
    const Access& old_access = *old_table.access;
    // Points that were measured under another law would overrule the new one.
    if (!access.distinct_ids.empty() && access.distinct_ids == old_access.distinct_ids &&
        (access.zipf != old_access.zipf || access.unique_lookups != old_access.unique_lookups)) {
      access.distinct_ids.clear();
      if (access.zipf) access = {.zipf = access.zipf};
    }
    if (access != old_access || (access.zipf && access.distinct_ids.empty())) continue;
    const auto pin = [](auto& pinned, auto old_value, auto value) {
      if (!pinned && old_value != value) pinned = old_value;
    };
    if (!access.zipf) pin(access.global_batch_size, global_batch(before), global_batch(after));
    pin(access.num_embeddings, id_count(old_table), id_count(table));
    if (const double factor = total_pooling_factor(old_table); factor > 0) {
      pin(access.pooling_factor, factor, total_pooling_factor(table));
    }
  }
}

double batch_ratio(const Spec& before, const Spec& after) {
  return static_cast<double>(batch_per_rank(after)) / static_cast<double>(batch_per_rank(before));
}

/// How many times longer dense work takes. Cards whose peak is not known compare by their HBM.
double card_ratio(const Topology& before, const Topology& after) {
  if (before.peak_flops > 0 && after.peak_flops > 0) return before.peak_flops / after.peak_flops;
  const bool comparable = before.bandwidth.hbm > 0 && after.bandwidth.hbm > 0;
  return before.hardware != after.hardware && comparable
             ? before.bandwidth.hbm / after.bandwidth.hbm
             : 1;
}

/// `before` is the document's spec, if it is valid. There must be a setting.
Json edited_document(const Json& document, const std::vector<std::string>& settings,
                     const std::optional<Spec>& before, ReadContext& context) {
  std::vector<Setting> parsed;
  parsed.reserve(settings.size());
  for (const std::string& text : settings) parsed.push_back(parse_setting(text));
  // A new preset replaces the device's figures, so it goes before settings that adjust them.
  std::stable_partition(parsed.begin(), parsed.end(),
                        [](const Setting& s) { return s.keys.back() == "hardware"; });

  if (const Setting& first = parsed.front(); first.keys.back() == "hardware") {
    context.folder = folder_for(first.value, context);
  }
  Json edited = document;
  for (const Setting& setting : parsed) {
    note_optimizer_keys(setting, context);
    Json current;
    const bool resizes_all =
        context.pins_keys && setting.keys == Keys{"defaults", "num_embeddings"};
    if (setting.factor || setting.tables || resizes_all) {
      const auto spec = &setting == parsed.data() ? before : read_if_valid(edited, context);
      current = spec ? current_figures(*spec) : edited;
      for (std::size_t i = 0; resizes_all && spec && i < spec->tables.size(); ++i) {
        if (spec->tables[i].hashing) pin_keys(edited["tables"][i], current["tables"][i]);
      }
    }
    if (setting.tables) {
      apply_to_tables(edited, current, setting, *setting.tables, context.pins_keys);
    } else {
      apply_to(edited, setting.keys[0] == "defaults" ? Json(edited) : current, setting);
    }
  }
  return edited;
}

/// The spec in which a figure was stated: the file's, or what the last setting that gives the
/// figure made of it. Absent if no setting comes after that.
std::optional<Spec> where_stated(const Json& document, const std::vector<std::string>& settings,
                                 const std::optional<Spec>& before, const ReadContext& context,
                                 const Keys& keys) {
  const auto gives_it = [&](const std::string& text) {
    const Setting setting = parse_setting(text);
    return !setting.factor && std::ranges::count(keys, setting.keys.back()) > 0;
  };
  for (auto end = std::find_if(settings.rbegin(), settings.rend(), gives_it).base();
       end != settings.end(); ++end) {
    ReadContext own = context;
    std::optional<Spec> spec = before;
    if (end != settings.begin()) {
      const Json edited = edited_document(document, {settings.begin(), end}, before, own);
      spec = read_if_valid(edited, own);
    }
    if (spec) return spec;
  }
  return std::nullopt;
}

bool has_own_batch(const Table& table) {
  return std::ranges::any_of(table.features,
                             [](const Feature& f) { return f.batch_size.has_value(); });
}

void scale_feature_batches(double ratio, Spec& spec) {
  for (Table& table : spec.tables) {
    for (Feature& feature : table.features) {
      if (!feature.batch_size || *feature.batch_size < 1) continue;
      const double scaled = static_cast<double>(*feature.batch_size) * ratio;
      feature.batch_size = std::llround(std::clamp(scaled, 1.0, 1e18));
    }
  }
}

}  // namespace

std::string setting_path(const std::string& setting) {
  const std::size_t pattern_end = setting.starts_with("tables[") ? setting.find("].") : 0;
  return setting.substr(0, setting.find('=', pattern_end));
}

std::string setting_value(const std::string& setting) {
  return setting.substr(std::min(setting.size(), setting_path(setting).size() + 1));
}

std::filesystem::path folder_for(const Json& value, const ReadContext& context) {
  return value.is_string() && context.files.exists(value.get<std::string>()) ? "" : context.folder;
}

Spec read_spec_with(const Json& document, const std::vector<std::string>& settings,
                    ReadContext& context) {
  if (settings.empty()) return read_spec(document, context);
  const ReadContext unedited = context;
  const std::optional<Spec> before = read_if_valid(document, context);
  const Json edited = edited_document(document, settings, before, context);
  Spec result = read_spec(edited, context, [&](Spec& spec) {
    // The batch is worked out from the topology, so both must be valid first.
    validate_cluster(spec);
    if (spec.training.dense_ms > 0) {
      if (const auto stated =
              where_stated(document, settings, before, unedited, {"training", "dense_ms"})) {
        spec.training.dense_ms *=
            batch_ratio(*stated, spec) * card_ratio(stated->topology, spec.topology);
      }
    }
    if (std::ranges::any_of(spec.tables, has_own_batch)) {
      if (const auto stated =
              where_stated(document, settings, before, unedited, {"defaults", "features"})) {
        scale_feature_batches(batch_ratio(*stated, spec), spec);
      }
    }
    if (before) pin_miss_curves(*before, spec);
  });
  for (const std::string& text : settings)
    refuse_hidden_optimizer_keys(parse_setting(text), result);
  return result;
}

}  // namespace rowstow::internal
