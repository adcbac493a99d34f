#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "rowstow/spec/error.hpp"

namespace rowstow::internal {

/// A place in a JSON document. `tables[3].access.zipf` is table 3 and the field `access.zipf`.
struct FieldPath {
  std::string field;
  std::optional<std::size_t> table;

  FieldPath member(std::string_view key) const {
    return {(field.empty() ? "" : field + ".") + std::string(key), table};
  }
  FieldPath element(std::size_t index) const {
    if (!table && field == "tables") return {"", index};
    return {field + '[' + std::to_string(index) + ']', table};
  }
  std::string text() const {
    if (!table) return field;
    return "tables[" + std::to_string(*table) + (field.empty() ? "]" : "]." + field);
  }
};

/// Bad input at a JSON path: `path = value: rule`.
class FieldError : public InputError {
 public:
  /// `shown` is the value, or empty where there is none to show.
  FieldError(FieldPath at, std::string shown, std::string broken, std::string remedy = {})
      : InputError(at.text() + (shown.empty() ? "" : " = " + shown) +
                       (at.text().empty() ? "" : ": ") + broken,
                   std::move(remedy)),
        path(std::move(at)),
        value(std::move(shown)),
        rule(std::move(broken)) {}
  FieldError(std::string at, std::string shown, std::string broken, std::string remedy = {})
      : FieldError(FieldPath{std::move(at)}, std::move(shown), std::move(broken),
                   std::move(remedy)) {}

  FieldPath path;
  std::string value;
  std::string rule;
};

/// Runs `read`, and puts the source's name before any InputError that it throws.
template <class Read>
auto naming_source(const std::string& source, Read read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw InputError(source + ": " + error.what(), error.hint());
  }
}

}  // namespace rowstow::internal
