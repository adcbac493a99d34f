#pragma once

#include <optional>
#include <string>
#include <string_view>

// Numbers as spreadsheets write them, in any locale. A `whole` number is a count.
namespace rowstow::internal {

struct DecimalMark {
  std::optional<char> letter;
  /// By the spec, and not inferred from other cells.
  bool stated = false;
};

/// The decimal mark, '.' or ',', that this cell can only have been written with.
std::optional<char> decimal_mark_shown(std::string_view cell, bool whole);

/// The cell with a decimal point and no thousands separators; a unit is kept, and a percentage
/// becomes a share. `mark` decides for a cell that reads both ways. Throws InputError.
std::string plain_number(std::string_view cell, bool whole, DecimalMark mark);

}  // namespace rowstow::internal
