#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "rowstow/spec/plan.hpp"
#include "rowstow/spec/spec.hpp"
#include "rowstow/spec/spec_files.hpp"

namespace rowstow {

/// A key that the spec left out, and the value that it got.
struct UsedDefault {
  std::string key;
  std::string value;
};

struct SpecOptions {
  /// Edits applied before the spec is read, each `PATH=VALUE`, as on the command line.
  std::vector<std::string> settings;
  /// If set, receives the defaults that were used.
  std::vector<UsedDefault>* defaults_used = nullptr;
  /// If set, the files that the spec names are read through it.
  SpecFiles* files = nullptr;
  /// Whether a setting of a hashed table's capacity first writes down its `expected_keys`.
  bool pins_keys = true;
};

// Readers validate, and throw InputError with the file, JSON path, value and rule. The path "-"
// is standard input or output. `source` names the text in errors, and files that the text names
// are found beside it.
Spec load_spec(const std::filesystem::path& path, const SpecOptions& options = {});
Spec parse_spec(std::string_view text, const SpecOptions& options = {},
                const std::filesystem::path& source = "spec");
Plan load_plan(const std::filesystem::path& path);
Plan parse_plan(std::string_view text, const std::filesystem::path& source = "plan");

/// The spec with `PATH=VALUE` edits applied.
Spec with_settings(const Spec& spec, const std::vector<std::string>& settings);

/// The fully spelled-out form, one table a line.
std::string to_json(const Spec& spec);
std::string to_json(const Plan& plan);
/// What `save_spec` writes: the spec as its author stated it, with the fields that have changed
/// since. What came from a preset or a default is left to it. It names no other file.
std::string to_stated_json(const Spec& spec);

// Files are written whole or not at all; failure throws EnvironmentError.
void save_spec(const Spec& spec, const std::filesystem::path& path);
void save_plan(const Plan& plan, const std::filesystem::path& path);

}  // namespace rowstow
