#pragma once

// The tables that text, CSV and pages share.

#include <optional>
#include <string>
#include <vector>

#include "rowstow/planner/whatif.hpp"

namespace rowstow::internal {

struct Column {
  /// For people; empty for a column that only CSV has.
  std::string heading;
  /// For CSV.
  std::string key;
  bool numeric = false;
};

struct Cell {
  std::string text;
  /// What CSV holds and a page sorts by.
  std::optional<double> number;
};

Cell usd_cell(std::optional<double> usd);

struct Sheet {
  std::vector<Column> columns;
  std::vector<std::vector<Cell>> rows;

  /// Whether people see the column: it has a heading, and something under it.
  bool shows(std::size_t column) const;
};

/// The tables of a rated plan, those with the most work first.
Sheet table_sheet(const Spec& spec, const Plan& plan, const Evaluation& evaluation);
/// One row for each scenario, in order.
Sheet scenario_sheet(const Study& study);

}  // namespace rowstow::internal
