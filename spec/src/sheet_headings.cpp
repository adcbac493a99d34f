#include "sheet_headings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "quantity.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/json.hpp"
#include "rowstow/spec/internal/json_node.hpp"
#include "spreadsheet_numbers.hpp"
#include "validation.hpp"

namespace rowstow::internal {
namespace {

constexpr std::array<SheetField, 28> kSheetFields{{
    {"name", CellKind::kText, "", " table table_name ",
     " feature feature_name embedding_table embedding_name emb_table tablename "},
    {"module", CellKind::kText},
    {"num_embeddings", CellKind::kCount, "", " rows num_rows hash_size ",
     " cardinality vocab vocab_size vocabulary vocabulary_size row_count nrows embeddings buckets "
     "hash_buckets hash_bucket_size bucket_size entries input_dim "},
    {"embedding_dim", CellKind::kCount, "", " dim width ",
     " dims dimension dimensions dimensionality emb_dim embed_dim embedding_dimension "
     "embedding_size embedding_width emb_size vector_size output_dim "},
    {"data_type", CellKind::kText, "", " dtype ", " precision datatype weights_precision "},
    {"output_data_type", CellKind::kText, "", "", " output_dtype "},
    {"pooling", CellKind::kText, "", "", " pooling_mode pooling_type combiner "},
    {"weighted", CellKind::kFlag, "", "", " is_weighted "},
    {"padding_idx", CellKind::kCount, "", "", " padding_index "},
    {"pooling_factor", CellKind::kNumber, "", "",
     " pooling_factors pf hotness multi_hot multi_hot_size bag_size bag_length ids_per_sample "
     "ids_per_example lookups_per_sample lookups_per_example indices_per_sample nnz_per_sample "},
    {"max_pooling_factor", CellKind::kNumber, "", "",
     " max_hotness max_bag_size max_ids_per_sample max_lookups_per_sample "},
    {"optimizer", CellKind::kText, "", "", " optimiser "},
    {"zipf", CellKind::kNumber, "access", "", " zipf_exponent zipf_alpha zipf_s "},
    {"physical_rows", CellKind::kCount, "pruning"},
    {"hashing", CellKind::kFlag, "hashing"},
    {"expected_keys", CellKind::kCount, "hashing"},
    {"sharding_types", CellKind::kList, "constraints", " sharding_type "},
    {"compute_kernels", CellKind::kList, "constraints", " compute_kernel "},
    {"exchanges", CellKind::kList, "constraints", " exchange "},
    {"min_partition", CellKind::kCount, "constraints"},
    {"max_partition", CellKind::kCount, "constraints"},
    {"min_cache_load_factor", CellKind::kNumber, "constraints"},
    {"cache_load_factor", CellKind::kNumber, "constraints"},
    {"ranks", CellKind::kList, "constraints"},
    {"colocate", CellKind::kText, "constraints"},
    {"notes", CellKind::kIgnored, "", " note comment comments description "},
    {"skip", CellKind::kIgnored, "", " # no nr index "},
    {"", CellKind::kIgnored},
}};

using HeadingWords = std::vector<std::string>;

bool is_among(const std::string& word, std::string_view spaced) {
  return spaced.find(' ' + word + ' ') != std::string_view::npos;
}

/// "#IDs/sample (avg.)" as #, ids, per, sample and avg.
HeadingWords words_of(std::string_view text) {
  constexpr std::string_view kGaps = " -._,;:|\"'*()[]\t\r\n\u00a0";
  HeadingWords words(1);
  for (const char letter : lower_case(text)) {
    if (letter == '#' || letter == '/') {
      words.insert(words.end(), {letter == '#' ? "#" : "per", ""});
    } else if (kGaps.find(letter) != std::string_view::npos) {
      words.emplace_back();
    } else {
      words.back() += letter;
    }
  }
  std::erase(words, "");
  return words;
}

std::string_view unit_named(const std::string& word) {
  if (is_among(word, " k thousand thousands 000 000s x1000 1000s 1e3 ")) return "K";
  if (is_among(word, " m mm mn mio mil million millions 1e6 x1e6 10^6 ")) return "M";
  if (is_among(word, " b bn billion billions 1e9 x1e9 10^9 ")) return "B";
  return "";
}

/// Whether the words from `at` on are a factor, as in "x 1,000", "x1M", "in 1000" and "10^3".
bool is_factor(const HeadingWords& words, std::size_t at) {
  std::string word = words[at];
  bool multiplies = at > 0 && is_among(words[at - 1], " x \u00d7 in per of unit units ");
  for (const std::string_view sign : {"x", "\u00d7"}) {
    if (!word.starts_with(sign)) continue;
    word.erase(0, sign.size());
    multiplies = true;
  }
  if (at + 1 < words.size() && words[at + 1].starts_with("000")) word += "000";
  return word.starts_with("10^") ||
         (multiplies && is_among(word, " 1000 1000000 1000000000 1k 1m 1b 1e3 1e6 1e9 "));
}

Heading exact_heading(const HeadingWords& words) {
  const std::string key = fmt::to_string(fmt::join(words, "_"));
  for (const SheetField& field : kSheetFields) {
    if (key == field.key || is_among(key, field.spellings) ||
        (!field.group.empty() && key == fmt::format("{}_{}", field.group, field.key))) {
      return {&field};
    }
    if (is_among(key, field.synonyms)) return {.field = &field, .is_synonym = true};
  }
  return {};
}

/// Under either decimal mark.
std::vector<double> numbers_in(const std::string& cell) {
  std::vector<double> numbers;
  for (const char mark : {'.', ','}) {
    try {
      const std::string plain = plain_number(cell, /*whole=*/false, {mark, true});
      const Quantity quantity = split_quantity(plain);
      numbers.push_back(quantity.unit.empty() ? quantity.number
                                              : static_cast<double>(parse_count(plain)));
    } catch (const InputError&) {
      continue;
    }
  }
  return numbers;
}

template <class Enum>
bool names_one(const std::string& cell) {
  try {
    const Json text = cell;
    Node(text).as<Enum>();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

/// Cells that are no numbers, such as "n/a", say nothing either way.
bool numbers_lie_within(const std::vector<std::string>& cells, double least, double most) {
  bool any = false;
  for (const std::string& cell : cells) {
    const std::vector<double> numbers = numbers_in(cell);
    const auto fits = [&](double number) { return number >= least && number <= most; };
    if (!numbers.empty() && std::ranges::none_of(numbers, fits)) return false;
    any = any || !numbers.empty();
  }
  return any;
}

}  // namespace

Heading read_heading(std::string_view text) {
  HeadingWords words = words_of(text);
  if (words.empty() && !trimmed(text).empty()) return {};
  if (const Heading exact = exact_heading(words); exact.field != nullptr) return exact;

  std::string_view unit;
  if (words.size() > 1 && !(unit = unit_named(words.back())).empty()) {
    words.pop_back();
    if (words.size() > 1 && is_among(words.back(), " in x ")) words.pop_back();
  }
  // Such words qualify a figure, and leave its meaning alone.
  std::erase_if(words, [](const std::string& word) {
    return is_among(word, " # num n no number of avg average mean approx est estimated ");
  });
  const SheetField* field = words.empty() ? nullptr : exact_heading(words).field;
  if (field == nullptr) return {};
  // '#' may mean "number of", or set a column aside.
  const bool set_aside = trimmed(text).starts_with('#') && words.size() > 1 &&
                         fmt::to_string(fmt::join(words, "_")) == field->key;
  if (!field->is_numeric() || set_aside || (!unit.empty() && !field->counts_rows()) ||
      (trimmed(text).starts_with('#') && field->key == "zipf")) {
    return {};
  }
  return {field, unit, true};
}

bool mentions_unit(std::string_view text) {
  constexpr std::string_view kOtherUnits =
      " lakh lakhs crore crores tsd tausend millionen mrd milliarden milliers milliards millones "
      "migliaia milioni ";
  const HeadingWords words = words_of(text);
  const std::string lower = lower_case(text);
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (is_factor(words, i)) return true;
    if (unit_named(word).empty() && !is_among(word, kOtherUnits)) continue;
    const std::string before = i > 0 ? words[i - 1] : "";
    // "5 million users" is a count, and "Plan B" no unit.
    const bool counted = !before.empty() && before.find_first_not_of("0123456789") == before.npos;
    const bool bracketed =
        lower.find('(' + word + ')') != lower.npos || lower.find('[' + word + ']') != lower.npos;
    if (word.size() > 2
            ? !counted || word.ends_with('s')
            : bracketed || words.size() == 1 || is_among(before, " in rows unit units ")) {
      return true;
    }
  }
  return false;
}

std::string_view could_hold(std::string_view heading, const std::vector<std::string>& cells,
                            const std::vector<Heading>& headings) {
  const auto lacks = [&](std::string_view key) {
    return std::ranges::none_of(
        headings, [&](const Heading& other) { return other.is_read() && other.field->key == key; });
  };
  const HeadingWords words = words_of(heading);
  const std::string key = fmt::to_string(fmt::join(words, "_"));
  for (const SheetField& field : kSheetFields) {
    const bool misspelt = edit_distance(key, field.key) <= field.key.size() / 4;
    // As in "Pooling factor (p50)".
    const bool qualified = field.is_numeric() && key.find(field.key) != std::string::npos;
    if (field.kind != CellKind::kIgnored && (misspelt || qualified) && lacks(field.key)) {
      return field.key;
    }
  }
  if (cells.empty()) return "";
  if (lacks("data_type") && std::ranges::all_of(cells, names_one<DataType>)) return "data_type";
  if (lacks("pooling") && std::ranges::all_of(cells, names_one<Pooling>)) return "pooling";
  if (lacks("optimizer") && std::ranges::all_of(cells, names_one<OptimizerType>))
    return "optimizer";

  const auto is_other_unit = [](const std::string& word) {
    return is_among(word, " bytes kb mb gb tb kib mib gib tib $ usd eur ");
  };
  if (std::ranges::any_of(words, is_other_unit)) return "";
  struct Figure {
    std::string_view key;
    double least, most;
  };
  // Rows may be given in millions. No log is more skewed than Zipf 4.
  for (const Figure& figure :
       {Figure{"num_embeddings", 0, static_cast<double>(kMaxRows)},
        Figure{"embedding_dim", 1, static_cast<double>(kMaxWidth)},
        Figure{"pooling_factor", 0, kMaxPoolingFactor}, Figure{"zipf", 0, 4}}) {
    if (lacks(figure.key) && numbers_lie_within(cells, figure.least, figure.most))
      return figure.key;
  }
  return "";
}

}  // namespace rowstow::internal
