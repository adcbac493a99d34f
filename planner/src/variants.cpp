#include "variants.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/documents.hpp"
#include "rowstow/spec/internal/field_error.hpp"
#include "rowstow/spec/internal/json.hpp"
#include "rowstow/spec/internal/json_node.hpp"
#include "rowstow/spec/internal/settings.hpp"

namespace rowstow {
namespace internal {
namespace {

constexpr std::size_t kMaxScenarios = 10000;

/// Splits at the commas that lie outside JSON lists, objects and strings.
std::vector<std::string> split_values(std::string_view text) {
  std::vector<std::string> values(1);
  int depth = 0;
  bool quoted = false;
  bool escaped = false;
  for (char letter : text) {
    if (letter == ',' && depth == 0 && !quoted) {
      values.emplace_back();
      continue;
    }
    values.back() += letter;
    if (letter == '"' && !escaped) quoted = !quoted;
    escaped = letter == '\\' && !escaped;
    if (!quoted) depth += (letter == '[' || letter == '{') - (letter == ']' || letter == '}');
  }
  return values;
}

bool gives_own_value(const std::vector<std::string>& settings, std::string_view path_end) {
  return std::ranges::any_of(settings, [&](const std::string& setting) {
    return setting_path(setting).ends_with(path_end) && !setting_value(setting).starts_with('x');
  });
}

Variant read_variant(const Json& value, const Node& node) {
  node.allow_only({"name", "settings"});
  Variant variant;
  node.read("name", variant.name);
  const Node settings = node.require("settings", R"(add "settings": {"topology.world_size": 16})");
  if (!settings.is_object()) {
    variant.settings = settings.as<std::vector<std::string>>();
    return variant;
  }
  for (const auto& item : value["settings"].items()) {
    const Json& given = item.value();
    variant.settings.push_back(item.key() + "=" +
                               (given.is_string() ? given.get<std::string>() : given.dump()));
  }
  // An object has no order, so what it gives for a batch is for its own.
  std::stable_partition(variant.settings.begin(), variant.settings.end(), [](const std::string& s) {
    return !gives_own_value({s}, "dense_ms") && !gives_own_value({s}, ".features");
  });
  return variant;
}

}  // namespace

std::vector<std::string> settings_of_variation(const std::string& variation) {
  const auto malformed = [&](const char* fault) {
    return InputError(fmt::format("the variation \"{}\" {}", variation, fault),
                      "write PATH=V1,V2, as in topology.world_size=8,16 or "
                      "'tables[*].num_embeddings=x1,x2'");
  };
  const std::string path = setting_path(variation);
  if (path.empty() || path == variation) throw malformed("is not a path and its values");
  std::vector<std::string> settings;
  for (const std::string& value : split_values(setting_value(variation))) {
    if (trimmed(value).empty()) throw malformed("has an empty value");
    if (value.size() == 3 && value[0] == '0' &&
        value.find_first_not_of("0123456789") == value.npos) {
      throw malformed("may have a comma between thousands");
    }
    std::string setting = fmt::format("{}={}", path, trimmed(value));
    if (std::ranges::count(settings, setting) > 0) throw malformed("repeats a value");
    settings.push_back(std::move(setting));
  }
  return settings;
}

std::vector<Variant> combinations(const std::vector<Variant>& variants,
                                  const std::vector<std::string>& variations) {
  std::vector<Variant> all = variants.empty() ? std::vector<Variant>(1) : variants;
  const auto require_few = [](std::size_t count) {
    if (count <= kMaxScenarios) return;
    throw InputError(fmt::format("that makes more than {} scenarios", kMaxScenarios),
                     "vary fewer values at once");
  };
  require_few(all.size());
  for (const std::string& variation : variations) {
    const std::vector<std::string> settings = settings_of_variation(variation);
    require_few(all.size() * settings.size());
    std::vector<Variant> longer;
    for (const Variant& variant : all) {
      for (const std::string& setting : settings) {
        longer.emplace_back(variant).settings.push_back(setting);
      }
    }
    all = std::move(longer);
  }
  return all;
}

std::vector<std::string> growth_settings(const Question& question, const Spec& spec,
                                         const std::string& factor) {
  std::vector<std::string> settings{question.grow + "=x" + factor};
  const auto is_hashed = [](const Table& table) { return table.hashing.has_value(); };
  if (question.grow == Question().grow && std::ranges::any_of(spec.tables, is_hashed))
    settings.push_back("tables[*].hashing.expected_keys=x" + factor);
  return settings;
}

std::vector<Variant> variants_by_year(const Question& question, const SpecMaker& maker) {
  if (!question.yearly_growth) return question.variants;
  std::vector<Variant> all;
  for (const Variant& variant : combinations(question.variants, {})) {
    const Spec today = maker.make(variant.settings);
    for (int year = 0; year <= question.years; ++year) {
      Variant& grown = all.emplace_back(variant);
      grown.name += variant.name.empty() ? "" : ", ";
      grown.name += year == 0 ? "today" : "in " + counted(year, "year");
      const double factor = std::pow(1 + *question.yearly_growth / 100, year);
      for (std::string& setting : growth_settings(question, today, fmt::format("{:.4g}", factor)))
        grown.settings.push_back(std::move(setting));
    }
  }
  return all;
}

SpecMaker::SpecMaker(const SpecSource& source, const std::map<std::string, double>& prices)
    : source_(source), files_(source.files) {
  parse_spec(source.text, {source.settings, &defaults_used_, &files_}, source.path);
  for (const auto& [preset, price] : prices) {
    if (!(price > 0 && price < 1e9)) {
      throw InputError(fmt::format("the price of {} is {}: must be above 0", preset, price),
                       "give US dollars per device and hour");
    }
    prices_[make({"topology.hardware=" + preset}).topology.hardware] = price;
  }
}

Scenario SpecMaker::scenario(const Variant& variant) const {
  std::vector<UsedDefault> defaults;
  SpecOptions options{source_.settings, &defaults, &files_};
  options.settings.insert(options.settings.end(), variant.settings.begin(), variant.settings.end());
  Scenario made{variant.name, variant.settings, parse_spec(source_.text, options, source_.path)};
  made.host_memory_guessed = std::ranges::any_of(
      defaults, [](const UsedDefault& used) { return used.key.starts_with("ddr_per_"); });
  Topology& topology = made.spec.topology;
  const auto price = prices_.find(topology.hardware);
  if (price != prices_.end() && !gives_own_value(variant.settings, "price_per_device_hour")) {
    topology.price_per_device_hour = price->second;
  }
  return made;
}

}  // namespace internal

SpecSource read_source(const std::filesystem::path& path, std::vector<std::string> settings) {
  return {internal::read_file(path, internal::kMaxSpecBytes), path, std::move(settings)};
}

SpecSource source_of(const Spec& spec) {
  validate(spec);
  return {to_stated_json(spec)};
}

std::vector<Variant> parse_variants(std::string_view text, const std::string& source) {
  return internal::naming_source(source, [&] {
    const internal::Json document = internal::parse_json(text);
    const internal::Node root(document);
    if (root.is_object()) root.allow_only({"description", "scenarios"});
    const auto nodes = (root.is_object() ? root.require("scenarios") : root).elements();
    if (nodes.empty()) throw InputError("there are no scenarios", "list at least one");
    const internal::Json& values = root.is_object() ? document["scenarios"] : document;
    std::vector<Variant> variants;
    variants.reserve(nodes.size());
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      variants.push_back(internal::read_variant(values[i], nodes[i]));
    }
    return variants;
  });
}

std::vector<Variant> load_variants(const std::filesystem::path& path) {
  return parse_variants(internal::read_file(path, internal::kMaxSpecBytes),
                        internal::source_name(path));
}

}  // namespace rowstow
