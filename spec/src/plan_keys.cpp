#include "plan_keys.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <span>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/field_error.hpp"

namespace rowstow::internal {
namespace {

using KnownKeys = std::span<const std::string_view>;

constexpr auto kPlanKeys = std::to_array<std::string_view>(
    {"version", "requires", "cost_model", "estimate", "search", "tables"});
constexpr auto kEstimateKeys =
    std::to_array<std::string_view>({"cost_ms", "lower_bound_ms", "gap", "optimal"});
constexpr auto kTableKeys =
    std::to_array<std::string_view>({"name", "module", "sharding_type", "compute_kernel",
                                     "cache_load_factor", "row_order", "exchange", "shards"});
constexpr auto kShardKeys = std::to_array<std::string_view>({"rank", "offset", "size"});
/// A table may go without these, so nothing else would notice them in the wrong place.
constexpr auto kOptionalTableKeys =
    std::to_array<std::string_view>({"cache_load_factor", "row_order", "exchange"});

std::string bare_letters(std::string_view key) {
  std::string letters = lower_case(key.substr(0, 64));
  std::erase_if(letters, [](char letter) { return std::string_view("_-. ").find(letter) < 4; });
  return letters;
}

bool is_near_miss(std::string_view written, std::string_view known) {
  const std::string ours = bare_letters(known);
  const std::string theirs = bare_letters(written);
  // Two edits turn one short word into another, unless they only swap letters.
  const bool allows_two = ours.size() > 7 || std::ranges::is_permutation(ours, theirs);
  const bool is_long_part = theirs.size() >= 8 && ours.find(theirs) != std::string::npos;
  return is_long_part || edit_distance(theirs, ours) <= (allows_two ? 2 : 1);
}

/// Whether a key starts as an optional one that the table lacks, as `row_ordering` does.
bool stands_in_for(std::string_view written, std::string_view known, const Json& object) {
  constexpr std::size_t kStemLetters = 8;
  return std::ranges::count(kOptionalTableKeys, known) > 0 && !object.contains(known) &&
         bare_letters(written).starts_with(bare_letters(known).substr(0, kStemLetters));
}

/// `path` is called only for an error, as a plan may have millions of shards.
template <class Path>
void refuse_slips(const Json& object, KnownKeys known, Path path) {
  for (const auto& member : object.get_ref<const Json::object_t&>()) {
    const std::string& key = member.first;
    if (std::ranges::find(known, key) != known.end()) continue;
    const auto is_near = [&](std::string_view candidate) {
      return is_near_miss(key, candidate) || stands_in_for(key, candidate, object);
    };
    if (const auto meant = std::ranges::find_if(known, is_near); meant != known.end()) {
      throw FieldError(path() + key, "", "unknown key that looks like a misspelling",
                       fmt::format("did you mean \"{}\"?", *meant));
    }
    if (std::ranges::count(kOptionalTableKeys, key) > 0) {
      throw FieldError(path() + key, "", "has no effect here", "move it to its entry in tables");
    }
  }
}

}  // namespace

void refuse_slips_in_keys(const Json& plan) {
  refuse_slips(plan, kPlanKeys, [] { return std::string(); });
  if (plan.contains("estimate") && plan["estimate"].is_object()) {
    refuse_slips(plan["estimate"], kEstimateKeys, [] { return std::string("estimate."); });
  }
  const Json& tables = plan["tables"];
  for (std::size_t t = 0; t < tables.size(); ++t) {
    refuse_slips(tables[t], kTableKeys, [&] { return fmt::format("tables[{}].", t); });
    const Json& shards = tables[t]["shards"];
    for (std::size_t s = 0; s < shards.size(); ++s) {
      refuse_slips(shards[s], kShardKeys,
                   [&] { return fmt::format("tables[{}].shards[{}].", t, s); });
    }
  }
}

}  // namespace rowstow::internal
