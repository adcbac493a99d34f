#pragma once

#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace rowstow::internal {

/// Removes the byte-order mark, and returns the encoding that it declares; UTF-8 if there is none.
std::string take_encoding(std::string_view& bytes);
/// Converts up to the first invalid or incomplete character, and leaves the rest in `bytes`.
std::string to_utf8(std::string_view& bytes, const std::string& encoding);
/// A whole file as UTF-8 without a byte-order mark. Throws InputError.
std::string decode_text(std::string_view bytes);

std::string_view trimmed(std::string_view text);
/// ASCII letters only.
std::string lower_case(std::string_view text);

/// The text with control characters escaped, safe on one line of a terminal.
std::string printable(std::string_view text);

/// `*` matches any run of characters, and `?` one.
bool matches_glob(const std::string& pattern, const std::string& text);

/// The fewest letters to insert, remove or replace.
std::size_t edit_distance(std::string_view from, std::string_view to);

/// `did you mean "x"?` if a candidate is close to `word`, else a list of the candidates.
std::string suggestion(std::string_view word, std::span<const std::string_view> candidates);
std::string suggestion(std::string_view word, const std::vector<std::string>& candidates);

/// "a, b, c and 7 more".
std::string listed(const std::vector<std::string>& items, std::size_t most = 5);

template <class Enum, class = std::enable_if_t<std::is_enum_v<Enum>>>
std::string listed(const std::vector<Enum>& values) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (Enum value : values) names.emplace_back(name_of(value));
  return listed(names, names.size());
}

/// "1 table", "2 tables".
std::string counted(std::size_t count, std::string_view noun);

}  // namespace rowstow::internal
