#pragma once

#include <fmt/format.h>

#include <optional>
#include <string>
#include <string_view>

#include "rowstow/spec/internal/field_error.hpp"
#include "rowstow/spec/spec.hpp"

namespace rowstow::internal {

// Limits far above real use. They keep every sum of bytes within 64 bits.
inline constexpr std::size_t kMaxTables = 200'000;
inline constexpr int kMaxRanks = 16'384;
inline constexpr std::int64_t kMaxRows = std::int64_t{1} << 40;
inline constexpr std::int64_t kMaxWidth = 65'536;
inline constexpr std::int64_t kMaxBatch = std::int64_t{1} << 24;
inline constexpr double kMaxPoolingFactor = 1e6;
inline constexpr Bytes kMaxMemory = 1024 * kTiB;
inline constexpr Bytes kMaxModelBytes = 4096 * kTiB;

/// Checks the fields of one JSON object.
class Fields {
 public:
  /// `subject` ends each message, to name the table behind an index.
  explicit Fields(FieldPath path, std::string subject = {})
      : path_(std::move(path)), subject_(std::move(subject)) {}

  Fields inside(std::string_view key) const { return Fields(path_.member(key), subject_); }

  [[noreturn]] void fail(std::string_view key, const std::string& value, const std::string& rule,
                         const std::string& hint = {}) const {
    throw FieldError(path_.member(key), value, rule + subject_, hint);
  }

  /// Both ends are allowed.
  template <class Value>
  void within(std::string_view key, Value value, std::type_identity_t<Value> low,
              std::type_identity_t<Value> high) const {
    if (value >= low && value <= high) return;
    fail(key, fmt::to_string(value),
         value > high ? fmt::format("must be at most {}", high)
                      : fmt::format("must be at least {}", low),
         fmt::format("give a value from {} to {}", low, high));
  }
  template <class Value>
  void within(std::string_view key, const std::optional<Value>& value,
              std::type_identity_t<Value> low, std::type_identity_t<Value> high) const {
    if (value) within<Value>(key, *value, low, high);
  }

 private:
  FieldPath path_;
  std::string subject_;
};

void validate_optimizer(const Optimizer& optimizer, const Fields& fields);
/// The topology and the training block.
void validate_cluster(const Spec& spec);
/// Expects a valid topology and training block.
void validate_tables(const Spec& spec);

}  // namespace rowstow::internal
