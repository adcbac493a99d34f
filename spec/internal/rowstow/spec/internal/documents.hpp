#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

#include "rowstow/spec/io.hpp"

// Specs and plans as JSON values, for layers that embed them in their own documents.

namespace rowstow::internal {

inline constexpr int kFormatVersion = 1;
inline constexpr Bytes kMaxSpecBytes = 64 * kMiB;
inline constexpr Bytes kMaxPlanBytes = kGiB;

nlohmann::ordered_json spec_document(const Spec& spec);
/// As `to_stated_json`.
nlohmann::ordered_json stated_document(const Spec& spec);
nlohmann::ordered_json plan_document(const Plan& plan);
nlohmann::ordered_json preset_document(const Topology& topology, const std::string& description,
                                       const std::vector<std::string>& sources);

}  // namespace rowstow::internal
