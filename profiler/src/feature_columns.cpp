#include "rowstow/profiler/internal/feature_columns.hpp"

#include <fmt/format.h>

#include <map>
#include <set>

#include "columns.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::profiler {
namespace {

void assign_in_order(const std::string& range, std::vector<TraceColumn>& columns) {
  auto positions = parse_positions(range);
  if (positions && positions->is_open()) positions->end = positions->begin + columns.size();
  if (!positions || positions->size() != columns.size()) {
    throw InputError(fmt::format("column {} for \"*\": must be a range of {}, one for each feature",
                                 in_quotes(range), internal::counted(columns.size(), "position")),
                     fmt::format("such as '*=1-{}'", columns.size()));
  }
  for (std::size_t i = 0; i < columns.size(); ++i) {
    columns[i].name = std::to_string(positions->begin + i + 1);
    columns[i].required = true;
  }
}

}  // namespace

std::vector<TraceColumn> columns_for(const Spec& spec, const std::vector<FeatureColumn>& pairs) {
  std::vector<TraceColumn> columns;
  std::vector<std::string> names;
  std::multimap<std::string, std::size_t> by_name;
  for (const Table& table : spec.tables) {
    for (const Feature& feature : features_of(table)) {
      by_name.emplace(feature.name, columns.size());
      by_name.emplace(qualified_name(table) + (table.features.empty() ? "" : "." + feature.name),
                      columns.size());
      names.push_back(feature.name);
      columns.push_back({.name = feature.name,
                         .num_embeddings = table.num_embeddings,
                         .required = false,
                         .feature = feature.name,
                         .raw_keys = table.hashing.has_value()});
    }
  }

  std::set<std::string> paired;
  for (const FeatureColumn& pair : pairs) {
    if (!paired.insert(pair.feature).second) {
      throw InputError(fmt::format("feature {} is given two columns", in_quotes(pair.feature)),
                       "keep one; a range such as 3-7 joins neighbouring columns");
    }
    if (pair.feature == "*") assign_in_order(pair.column, columns);
  }
  for (const FeatureColumn& pair : pairs) {
    if (pair.feature == "*") continue;
    const auto [first, last] = by_name.equal_range(pair.feature);
    if (first == last) {
      throw InputError(fmt::format("the spec has no feature {}", in_quotes(pair.feature)),
                       internal::suggestion(pair.feature, names));
    }
    for (auto entry = first; entry != last; ++entry) {
      columns[entry->second].name = pair.column;
      columns[entry->second].required = true;
    }
  }
  return columns;
}

}  // namespace rowstow::profiler
