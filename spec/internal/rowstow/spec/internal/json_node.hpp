#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "rowstow/spec/enums.hpp"
#include "rowstow/spec/internal/field_error.hpp"
#include "rowstow/spec/units.hpp"

namespace rowstow::internal {

/// A JSON value that knows its path, so that every conversion can throw a full FieldError.
class Node {
 public:
  explicit Node(const nlohmann::ordered_json& value, FieldPath path = {})
      : value_(&value), path_(std::move(path)) {}

  [[noreturn]] void fail(const std::string& rule, const std::string& hint = {}) const;

  bool is_object() const;
  bool is_text() const;

  /// A null member counts as absent.
  std::optional<Node> find(std::string_view key) const;
  bool is_null(std::string_view key) const;
  Node require(std::string_view key, const std::string& hint = {}) const;
  /// Refuses any other key, and suggests the nearest.
  void allow_only(const std::vector<std::string_view>& keys) const;
  /// Refuses an object that has both keys.
  void allow_either(std::string_view first, std::string_view second) const;
  /// Refuses a `version` newer than this build's.
  void allow_version(int newest) const;
  std::vector<Node> elements() const;
  std::vector<std::string> keys() const;

  bool boolean() const;
  std::string text() const;
  double number() const;
  /// A whole number, also as 4e7 or "40M".
  std::int64_t count() const;
  int small_count() const;
  Bytes bytes() const;
  BytesPerSecond rate() const;
  /// The position in `names`, in any letter case.
  std::size_t choice(std::span<const std::string_view> names) const;

  template <class Value>
  Value as() const {
    if constexpr (std::is_same_v<Value, bool>) {
      return boolean();
    } else if constexpr (std::is_same_v<Value, int>) {
      return small_count();
    } else if constexpr (std::is_same_v<Value, std::int64_t>) {
      return count();
    } else if constexpr (std::is_same_v<Value, double>) {
      return number();
    } else if constexpr (std::is_same_v<Value, std::string>) {
      return text();
    } else if constexpr (NamedEnum<Value>) {
      return static_cast<Value>(choice(names_of(Value{})));
    } else {
      Value list;
      for (const Node& element : elements()) {
        list.push_back(element.as<typename Value::value_type>());
      }
      return list;
    }
  }

  /// Leaves `target` as it is if the key is absent.
  template <class Value>
  void read(std::string_view key, Value& target) const {
    if (const auto member = find(key)) target = member->as<Value>();
  }
  /// A null member clears `target`.
  template <class Value>
  void read(std::string_view key, std::optional<Value>& target) const {
    if (const auto member = find(key)) target = member->as<Value>();
    if (is_null(key)) target.reset();
  }

 private:
  template <class Parse>
  auto parsed(Parse parse) const;

  const nlohmann::ordered_json* value_;
  FieldPath path_;
};

}  // namespace rowstow::internal
