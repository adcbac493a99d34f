#include "profile_report.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "console.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/json.hpp"
#include "rowstow/spec/io.hpp"

namespace rowstow::cli {
namespace {

using internal::Json;

Json access_block(const Access& access) {
  Json curve = Json::array();
  for (const MissPoint& point : access.miss_curve) {
    curve.push_back({point.load_factor, point.miss_share});
  }
  return {{"unique_lookups", access.unique_lookups}, {"miss_curve", std::move(curve)}};
}

Json document_of(const AccessProfile& profile) {
  Json document = access_block(profile.access);
  document["ids"] = profile.ids;
  document["batches"] = profile.batches;
  document["distinct_rows"] = profile.distinct_rows;
  document["exact"] = profile.exact;
  document["cold_miss_share"] = profile.cold_miss_share;
  document["shows_tail"] = profile.shows_tail;
  document["warnings"] = profile.warnings;
  return document;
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

void print_notes(const std::vector<std::string>& notes) {
  for (const std::string& note : notes) print_note("note", note);
}

std::string summary_of(const AccessProfile& profile) {
  TextTable table({">Load factor", ">Misses"});
  for (const double load_factor : {0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.5, 1.0}) {
    table.add_row({fmt::to_string(load_factor), miss_percent(profile.access, load_factor)});
  }
  const std::string headline =
      fmt::format("{:.1f} distinct rows in a batch", profile.access.unique_lookups);
  return fmt::format("{} (measured, {})\n{} in {} batch{} use {}.\n\n{}\n\"access\": {}\n",
                     styled(headline, Tone::kStrong), method_of(profile),
                     internal::counted(profile.ids, "id"), profile.batches,
                     profile.batches == 1 ? "" : "es",
                     internal::counted(profile.distinct_rows, "row"), table.render(),
                     internal::dump_inline(access_block(profile.access)));
}

double pooling_factor_of(const SpecProfile& result, const SpecProfile::Entry& entry) {
  return static_cast<double>(entry.profile.ids) / static_cast<double>(result.samples);
}

std::string summary_of(const SpecProfile& result, const std::string& output) {
  TextTable table({"Table", ">Ids per sample", ">Rows per batch", ">Rows seen", ">Misses at 1%",
                   ">at 10%", "Method"});
  for (const SpecProfile::Entry& entry : result.tables) {
    const AccessProfile& profile = entry.profile;
    table.add_row({qualified_name(result.spec.tables[entry.table]),
                   fmt::format("{:.2f}", pooling_factor_of(result, entry)),
                   fmt::format("{:.1f}", profile.access.unique_lookups),
                   fmt::to_string(profile.distinct_rows), miss_percent(profile.access, 0.01),
                   miss_percent(profile.access, 0.1),
                   fmt::format("{}{}", method_of(profile), profile.shows_tail ? "" : ", no tail")});
  }
  const std::string headline = fmt::format("Profiled {} of {}", result.tables.size(),
                                           internal::counted(result.spec.tables.size(), "table"));
  return fmt::format("{} over {} (measured); wrote {}\n\n{}", styled(headline, Tone::kStrong),
                     internal::counted(result.samples, "sample"), internal::printable(output),
                     table.render());
}

/// A short trace is short for most tables, so only a few say so in full.
void warn_about_tables(const SpecProfile& result) {
  constexpr std::size_t kInFull = 3;
  std::size_t shown = 0;
  std::vector<std::string> others;
  for (const SpecProfile::Entry& entry : result.tables) {
    const std::string name = qualified_name(result.spec.tables[entry.table]);
    for (const std::string& warning : entry.profile.warnings) {
      if (shown++ < kInFull) {
        warn(fmt::format("table \"{}\": {}", name, warning));
      } else {
        others.push_back(name);
      }
    }
  }
  if (!others.empty()) warn("the trace is also short for " + internal::listed(others));
}

}  // namespace

void report_profile(const TraceProfile& profile, const std::string& output, bool json) {
  print_notes(profile.notes);
  for (const std::string& warning : profile.table.warnings) warn(warning);
  if (!output.empty()) {
    internal::write_file(output, internal::dump_by_line(access_block(profile.table.access)));
  }
  if (output == "-") return;
  if (!json) return print(summary_of(profile.table));
  Json document = document_of(profile.table);
  document["notes"] = profile.notes;
  print_json(document);
}

void report_profile(const SpecProfile& profile, const std::string& output, bool json) {
  print_notes(profile.notes);
  for (const std::string& warning : profile.warnings) warn(warning);
  warn_about_tables(profile);
  save_spec(profile.spec, output);
  if (output == "-") return;
  if (!json) return print(summary_of(profile, output));
  Json tables = Json::array();
  for (const SpecProfile::Entry& entry : profile.tables) {
    Json table = {{"name", qualified_name(profile.spec.tables[entry.table])},
                  {"pooling_factor", pooling_factor_of(profile, entry)}};
    table.update(document_of(entry.profile));
    tables.push_back(std::move(table));
  }
  print_json({{"samples", profile.samples},
              {"tables", std::move(tables)},
              {"notes", profile.notes},
              {"warnings", profile.warnings}});
}

}  // namespace rowstow::cli
