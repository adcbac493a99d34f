#pragma once

#include <optional>
#include <string_view>

#include "rowstow/spec/internal/records.hpp"

// The records of a text trace, and the ids in their cells.
namespace rowstow::profiler {

using internal::kNoSeparator;
using internal::Record;
using internal::split_record;
using internal::without_blanks;

/// Takes the ids of a cell one by one: "7", "7 8", "7|8", "7,8" or "[7, 8]".
class IdTokens {
 public:
  /// Without a separator, any of those parts ids. Under kNoSeparator, the cell is one id.
  IdTokens(std::string_view cell, std::optional<char> separator);

  /// Empty at the end.
  std::string_view next();

 private:
  std::string_view rest_;
  std::optional<char> separator_;
  /// Then an id in quotes may hold any character.
  bool bracketed_ = false;
};

/// Whether a cell that splits into ids could also be one number: "1,234", "12 345", "12,34,567",
/// "12,0" or "1,2E+07".
bool may_be_one_number(std::string_view cell);

}  // namespace rowstow::profiler
