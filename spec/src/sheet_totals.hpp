#pragma once

#include "table_sheet.hpp"

namespace rowstow::internal {

/// Throws InputError for a row that sums up others, which would be planned as one more table.
void refuse_totals(const TableSheet& sheet);

}  // namespace rowstow::internal
