#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "rowstow/spec/internal/json.hpp"
#include "rowstow/spec/internal/json_node.hpp"
#include "rowstow/spec/io.hpp"

namespace rowstow::internal {

struct ReadContext {
  SpecFiles& files;
  /// Where files that the spec names are looked for.
  std::filesystem::path folder;
  std::vector<UsedDefault> defaults_used;
  /// Whether a setting names an optimizer's type, which may leave the old type's keys idle.
  bool retypes_optimizer = false;
  /// The keys of optimizers that settings name.
  std::vector<std::string> optimizer_keys_set;
  /// The preset that was read from a file, with its name; else null.
  Json preset_file;
  bool has_sheet = false;
  /// As in SpecOptions.
  bool pins_keys = true;
};

/// Reads, lets `amend` change the result, and validates. Errors have a path but no file name.
Spec read_spec(const nlohmann::ordered_json& document, ReadContext& context,
               const std::function<void(Spec&)>& amend = {});
Topology read_topology(const Node& node, ReadContext& context);
std::vector<Table> read_tables(const Node& root, const Optimizer& training_optimizer);
/// A name, or an object; what it leaves out stays as in `base`.
Optimizer read_optimizer(const Node& node, Optimizer base);
/// Refuses a value that none of the optimizers that it reaches would use.
void refuse_idle_optimizer_keys(const Node& root, const Spec& spec, const ReadContext& context);

/// Reads the document as the `PATH=VALUE` settings leave it.
Spec read_spec_with(const nlohmann::ordered_json& document,
                    const std::vector<std::string>& settings, ReadContext& context);

/// Where a file that a setting names lies: in the working folder, or else beside the spec.
std::filesystem::path folder_for(const Json& value, const ReadContext& context);

}  // namespace rowstow::internal
