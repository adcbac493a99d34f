#include <fmt/format.h>

#include <algorithm>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/report/internal/format.hpp"
#include "rowstow/report/internal/text_table.hpp"
#include "rowstow/report/measured.hpp"
#include "rowstow/spec/internal/json.hpp"

namespace rowstow {
namespace {

using namespace internal;

Json access_block(const Access& access) {
  Json curve = Json::array();
  for (const MissPoint& point : access.miss_curve) {
    curve.push_back({point.load_factor, point.miss_share});
  }
  Json points = Json::array();
  for (const DistinctPoint& point : access.distinct_ids) {
    points.push_back({point.lookups, point.distinct});
  }
  Json block = {{"unique_lookups", access.unique_lookups}, {"miss_curve", std::move(curve)}};
  if (access.measured_up_to) block["measured_up_to"] = *access.measured_up_to;
  block["distinct_ids"] = std::move(points);
  if (access.num_embeddings) block["num_embeddings"] = *access.num_embeddings;
  return block;
}

Json order_fields(const SampleOrder& order) {
  return {{"order", order.shuffle ? "shuffled" : "stored"},
          {"group_by", order.group_by.empty() ? Json() : Json(order.group_by)}};
}

std::string order_line(const SampleOrder& order) {
  return fmt::format(
      "Order assumed: {}{}.\n",
      order.group_by.empty() ? "" : fmt::format("grouped by {}, and ", printable(order.group_by)),
      order.shuffle ? "shuffled" : "as stored; if training shuffles, give --shuffle");
}

bool is_measured(const Access& access, double load_factor) {
  return load_factor <= access.measured_up_to.value_or(1);
}

Json document_of(const AccessProfile& profile) {
  Json document = access_block(profile.access);
  document["measured_up_to"] = profile.access.measured_up_to.value_or(1);
  document["ids"] = profile.ids;
  document["batches"] = profile.batches;
  document["distinct_rows"] = profile.distinct_rows;
  document["exact"] = profile.exact;
  document["cold_miss_share"] = profile.cold_miss_share;
  document["shows_tail"] = profile.shows_tail;
  document["warnings"] = profile.warnings;
  for (const char* key : {"expected_keys", "suggested_capacity", "horizon", "key_growth"})
    document[key] = nullptr;
  if (const auto& keys = profile.keys) {
    document.erase("num_embeddings");
    document["expected_keys"] = keys->expected_keys;
    document["suggested_capacity"] = keys->suggested_capacity;
    document["horizon"] = keys->horizon ? Json(*keys->horizon) : Json();
    for (const auto& [lookups, distinct] : keys->growth)
      document["key_growth"].push_back({lookups, distinct});
  }
  return document;
}

/// With a row for each of the tables, by name.
std::string key_table(const std::vector<std::pair<std::string, KeyProfile>>& tables) {
  if (tables.empty()) return {};
  TextTable table({"Hashed table", ">Keys seen", ">at 2x", ">at 10x", ">at 100x", ">Expected keys",
                   "Basis", ">Suggested capacity"});
  for (const auto& [name, keys] : tables) {
    std::vector<std::string> cells{name};
    for (const DistinctPoint& point : keys.growth)
      cells.push_back(fmt::format("{:.0f}", point.distinct));
    cells.insert(cells.end(), {fmt::to_string(keys.expected_keys),
                               keys.horizon ? fmt::format("at {:g}x", *keys.horizon) : "stated",
                               fmt::to_string(keys.suggested_capacity)});
    table.add_row(cells);
  }
  return "\n" + table.render() +
         "Keys at 2x the trace's length and beyond are extrapolated; --horizon says how long "
         "training is.\n";
}

/// What a table's entry in a spec needs beside its `access`.
std::string key_lines(const AccessProfile& profile) {
  if (!profile.keys) return {};
  return fmt::format("\"num_embeddings\": {},\n\"hashing\": {{\"expected_keys\": {}}},\n",
                     profile.keys->suggested_capacity, profile.keys->expected_keys);
}

std::string miss_percent(const Access& access, double load_factor) {
  const auto& curve = access.miss_curve;  // runs from load factor 0 to 1
  const auto after = std::ranges::lower_bound(curve, load_factor, {}, &MissPoint::load_factor);
  const MissPoint& before = *(after - 1);
  const double along =
      (load_factor - before.load_factor) / (after->load_factor - before.load_factor);
  return fmt::format("{:.1f}%",
                     100 * (before.miss_share + along * (after->miss_share - before.miss_share)));
}

const char* method_of(const AccessProfile& profile) { return profile.exact ? "exact" : "sampled"; }

double pooling_factor_of(const SpecProfile& result, const SpecProfile::Entry& entry) {
  return static_cast<double>(entry.profile.ids) / static_cast<double>(result.samples);
}

}  // namespace

std::string to_json(const Access& access) { return dump_by_line(access_block(access)); }

std::string to_text(const TraceProfile& profile, const TextOptions& options) {
  const AccessProfile& found = profile.table;
  TextTable table({">Load factor", ">Misses", "Basis"});
  for (const double load_factor : {0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.5, 1.0}) {
    table.add_row({fmt::to_string(load_factor), miss_percent(found.access, load_factor),
                   is_measured(found.access, load_factor) ? "measured" : "extrapolated"});
  }
  const char* noun = found.keys ? "key" : "row";
  const std::string headline =
      fmt::format("{:.1f} distinct {}s in a batch", found.access.unique_lookups, noun);
  return fmt::format("{} (measured, {})\n{} in {} batch{} use {}.\n{}\n{}{}\n{}\"access\": {}\n",
                     toned(headline, Tone::kStrong, options.color), method_of(found),
                     counted(found.ids, "id"), found.batches, found.batches == 1 ? "" : "es",
                     counted(found.distinct_rows, noun), order_line(profile.order), table.render(),
                     found.keys ? key_table({{"-", *found.keys}}) : "", key_lines(found),
                     dump_inline(access_block(found.access)));
}

std::string to_text(const SpecProfile& profile, const std::string& saved_as,
                    const TextOptions& options) {
  TextTable table({"Table", ">Ids per sample", ">Rows per batch", ">Rows seen", ">Misses at 1%",
                   ">at 10%", ">Measured up to", "Method"});
  std::vector<std::pair<std::string, KeyProfile>> hashed;
  for (const SpecProfile::Entry& entry : profile.tables) {
    const AccessProfile& found = entry.profile;
    if (found.keys)
      hashed.emplace_back(qualified_name(profile.spec.tables[entry.table]), *found.keys);
    table.add_row(
        {qualified_name(profile.spec.tables[entry.table]),
         fmt::format("{:.2f}", pooling_factor_of(profile, entry)),
         fmt::format("{:.1f}", found.access.unique_lookups), fmt::to_string(found.distinct_rows),
         miss_percent(found.access, 0.01), miss_percent(found.access, 0.1),
         fmt::format("{:.3g}%", 100 * found.access.measured_up_to.value_or(1)), method_of(found)});
  }
  const std::string headline = fmt::format("Profiled {} of {}", profile.tables.size(),
                                           counted(profile.spec.tables.size(), "table"));
  return fmt::format("{} over {} (measured); wrote {}\n{}\n{}",
                     toned(headline, Tone::kStrong, options.color),
                     counted(profile.samples, "sample"), printable(saved_as),
                     order_line(profile.order), table.render() + key_table(hashed));
}

/// A short trace is short for most tables, so only a few say so in full.
std::vector<std::string> warnings_of(const SpecProfile& profile) {
  std::vector<std::string> warnings = profile.warnings;
  constexpr std::size_t kInFull = 3;
  std::size_t shown = 0;
  std::vector<std::string> others;
  for (const SpecProfile::Entry& entry : profile.tables) {
    const std::string name = qualified_name(profile.spec.tables[entry.table]);
    for (const std::string& warning : entry.profile.warnings) {
      if (shown++ < kInFull) {
        warnings.push_back(fmt::format("table \"{}\": {}", name, warning));
      } else {
        others.push_back(name);
      }
    }
  }
  if (!others.empty()) warnings.push_back("the trace is also too short for " + listed(others));
  return warnings;
}

std::string to_json(const TraceProfile& profile) {
  Json document = document_of(profile.table);
  document.update(order_fields(profile.order));
  document["notes"] = profile.notes;
  return dump_by_line(document);
}

std::string to_json(const SpecProfile& profile) {
  Json tables = Json::array();
  for (const SpecProfile::Entry& entry : profile.tables) {
    Json table = {{"name", qualified_name(profile.spec.tables[entry.table])},
                  {"pooling_factor", pooling_factor_of(profile, entry)}};
    table.update(document_of(entry.profile));
    tables.push_back(std::move(table));
  }
  Json document = order_fields(profile.order);
  document.update({{"samples", profile.samples},
                   {"tables", std::move(tables)},
                   {"notes", profile.notes},
                   {"warnings", profile.warnings}});
  return dump_by_line(document);
}

}  // namespace rowstow
