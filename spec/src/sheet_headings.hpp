#pragma once

#include <string>
#include <string_view>
#include <vector>

// What the headings of a sheet of tables mean.
namespace rowstow::internal {

enum class CellKind { kText, kCount, kNumber, kFlag, kList, kIgnored };

/// A key that a column can hold.
struct SheetField {
  std::string_view key;
  CellKind kind;
  /// The table's member that holds the key, if any.
  std::string_view group;
  /// Other headings, between spaces. The first kind needs no note.
  std::string_view spellings;
  std::string_view synonyms;

  bool is_numeric() const { return kind == CellKind::kCount || kind == CellKind::kNumber; }
  /// Such a figure may be in thousands or millions.
  bool counts_rows() const {
    return key == "num_embeddings" || key == "physical_rows" || key == "expected_keys";
  }
};

struct Heading {
  /// Null if the heading is unknown.
  const SheetField* field = nullptr;
  /// "K", "M" or "B", as in "Rows (millions)".
  std::string_view unit;
  bool is_synonym = false;

  bool is_read() const { return field != nullptr && field->kind != CellKind::kIgnored; }
};

Heading read_heading(std::string_view text);

/// Whether free text, such as a title, says that figures are in thousands, millions or billions.
bool mentions_unit(std::string_view text);

/// The key that a column with an unknown heading could hold, among those that no `headings` has.
/// Empty if there is none.
std::string_view could_hold(std::string_view heading, const std::vector<std::string>& cells,
                            const std::vector<Heading>& headings);

}  // namespace rowstow::internal
