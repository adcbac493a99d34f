#include "sheet_totals.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>

#include "quantity.hpp"
#include "rowstow/base/internal/text.hpp"

namespace rowstow::internal {
namespace {

/// 0 if it is missing or bad; the table's own reader has the message.
double figure_in(const Json& table, const char* key) {
  try {
    if (!table.contains(key)) return 0;
    const Quantity quantity = split_quantity(table.value(key, ""));
    if (quantity.unit.empty()) return quantity.number;
    return quantity.number * static_cast<double>(parse_count("1" + quantity.unit));
  } catch (const InputError&) {
    return 0;
  }
}

enum class Naming { kTable, kPartly, kSummary };

/// "Total (3 tables)" is a summary's name, "Ads total" partly so, and "total_clicks" a table's.
Naming naming_of(const Json& table) {
  constexpr std::string_view kSummaries =
      " total totals subtotal subtotals sub-total sum overall all average averages avg mean median "
      "min minimum max maximum count std stdev summe gesamt mittelwert durchschnitt moyenne somme "
      "promedio totale totaal ";
  constexpr std::string_view kFillers = " grand sub of table tables row rows per weighted ";
  std::string name = lower_case(table.value("name", ""));
  name.erase(std::min(name.find('('), name.size()));
  std::erase_if(name, [](char c) { return c == ':' || c == '.' || c == '*'; });
  bool summary = false;
  bool other = false;
  for (std::size_t at = 0, end = 0; at < name.size(); at = end + 1) {
    end = std::min(name.find(' ', at), name.size());
    if (end == at) continue;
    const std::string word = ' ' + name.substr(at, end - at) + ' ';
    const bool sums = kSummaries.find(word) != kSummaries.npos;
    summary = summary || sums;
    other = other || (!sums && kFillers.find(word) == kFillers.npos);
  }
  return !summary ? Naming::kTable : other ? Naming::kPartly : Naming::kSummary;
}

/// A sheet shows a figure rounded.
bool is_about(double shown, double exact) {
  return shown > 0 && std::abs(shown - exact) <= std::max(0.005 * exact, exact > 10 ? 0.5 : 0.05);
}

/// Whether `rows` is the sum or the mean of the first few of the others, or is one of them.
template <class Iterator>
bool is_statistic(double rows, Iterator first, Iterator last) {
  double sum = 0;
  for (double count = 1; first != last; ++first, ++count) {
    sum += *first;
    if (rows == *first || is_about(rows, sum) || is_about(rows, sum / count)) return true;
  }
  return false;
}

/// One figure of the rows so far.
struct Running {
  double sum = 0, least = INFINITY, most = 0;

  void add(double value) {
    sum += value;
    least = std::min(least, value);
    most = std::max(most, value);
  }
};

}  // namespace

void refuse_totals(const TableSheet& sheet) {
  constexpr std::array kKeys{"num_embeddings", "embedding_dim", "pooling_factor"};
  std::vector<double> rows;
  std::vector<Naming> namings;
  for (const Json& table : sheet.tables) {
    rows.push_back(figure_in(table, kKeys[0]));
    namings.push_back(naming_of(table));
  }
  const double all_rows = std::reduce(rows.begin(), rows.end());
  std::size_t footer = rows.size();
  while (footer > 1 && namings[footer - 1] == Naming::kSummary) --footer;

  std::array<Running, kKeys.size()> above;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Json& table = sheet.tables[i];
    const double width = figure_in(table, kKeys[1]);
    // In any language, a sum has the rows of those above, and no width of its own.
    const bool adds_up = i >= 2 && rows[i] > 0 && rows[i] == above[0].sum && above[1].sum > 0 &&
                         (width == 0 || width == above[1].sum);
    // And a last row of means matches each figure. One match could be chance.
    int means = i >= 2 && i + 1 == rows.size() ? 0 : -1;
    for (std::size_t k = 0; k < kKeys.size(); ++k) {
      const double value = figure_in(table, kKeys[k]);
      if (means >= 0 && above[k].least < above[k].most) {
        means = is_about(value, above[k].sum / static_cast<double>(i)) ? means + 1 : -1;
      }
      above[k].add(value);
    }
    const auto others = static_cast<double>(rows.size() - 1);
    const bool heads =
        i == 0 && others > 1 &&
        (is_about(rows[0], all_rows - rows[0]) || is_about(rows[0], (all_rows - rows[0]) / others));
    const bool named =
        namings[i] != Naming::kTable &&
        (i >= footer || heads || is_statistic(rows[i], rows.rend() - i, rows.rend()));
    if (named || adds_up || means >= 2) {
      throw InputError(fmt::format("line {}: \"{}\" looks like a sum or an average, not a table",
                                   sheet.lines[i], table.value("name", "")),
                       "remove the row; if it is a table, rename it or move it up");
    }
  }
}

}  // namespace rowstow::internal
