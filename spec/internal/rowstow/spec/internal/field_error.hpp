#pragma once

#include <string>
#include <utility>

#include "rowstow/spec/error.hpp"

namespace rowstow::internal {

/// Bad input at a JSON path: `path = value: rule`.
class FieldError : public InputError {
 public:
  /// `value` is empty where there is none to show.
  FieldError(std::string at, std::string shown, std::string broken, std::string remedy = {})
      : InputError(at + (shown.empty() ? "" : " = " + shown) + (at.empty() ? "" : ": ") + broken,
                   std::move(remedy)),
        path(std::move(at)),
        value(std::move(shown)),
        rule(std::move(broken)) {}

  std::string path;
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
