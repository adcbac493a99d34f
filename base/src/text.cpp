#include "rowstow/base/internal/text.hpp"

#include <fmt/format.h>
#include <fnmatch.h>
#include <iconv.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>

#include "rowstow/spec/error.hpp"

namespace rowstow::internal {

std::string take_encoding(std::string_view& bytes) {
  constexpr std::pair<std::string_view, const char*> kMarks[] = {
      {"\xEF\xBB\xBF", "UTF-8"}, {"\xFF\xFE", "UTF-16LE"}, {"\xFE\xFF", "UTF-16BE"}};
  for (const auto& [mark, encoding] : kMarks) {
    if (!bytes.starts_with(mark)) continue;
    bytes.remove_prefix(mark.size());
    return encoding;
  }
  return "UTF-8";
}

std::string to_utf8(std::string_view& bytes, const std::string& encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw EnvironmentError("this system cannot read " + encoding, "save the file as UTF-8");
  }
  std::string text(bytes.size() * 3 / 2, '\0');
  char* in = const_cast<char*>(bytes.data());
  char* out = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv(converter, &in, &unread, &out, &room);
  iconv_close(converter);
  bytes = {in, unread};
  text.resize(text.size() - room);
  return text;
}

std::string decode_text(std::string_view bytes) {
  std::string_view rest = bytes;
  const std::string encoding = take_encoding(rest);
  std::string text =
      encoding == "UTF-8" ? std::string(std::exchange(rest, {})) : to_utf8(rest, encoding);
  if (!rest.empty()) {
    throw InputError(fmt::format("broken UTF-16 at byte {}", bytes.size() - rest.size()),
                     "save the file as UTF-8");
  }
  if (text.find('\0') == std::string::npos) return text;
  throw InputError("not UTF-8 text: it holds a zero byte", "save the file as UTF-8");
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

std::string printable(std::string_view text) {
  std::string safe;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const auto next = i + 1 < text.size() ? static_cast<unsigned char>(text[i + 1]) : 0;
    if (byte < 0x20 || byte == 0x7F) {
      safe += fmt::format("\\x{:02x}", byte);
    } else if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {  // the C1 controls, in UTF-8
      safe += fmt::format("\\x{:02x}", next);
      ++i;
    } else {
      safe += text[i];
    }
  }
  return safe;
}

bool matches_glob(const std::string& pattern, const std::string& text) {
  std::string escaped;
  for (const char letter : pattern) {
    if (letter == '[' || letter == '\\') escaped += '\\';
    escaped += letter;
  }
  return pattern == text || fnmatch(escaped.c_str(), text.c_str(), 0) == 0;
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

std::string suggestion(std::string_view word, std::span<const std::string_view> candidates) {
  const std::string wanted = lower_case(word.substr(0, 64));
  std::string_view nearest;
  std::size_t least = std::max<std::size_t>(2, wanted.size() / 3) + 1;
  for (std::string_view candidate : candidates) {
    const std::string lower = lower_case(candidate.substr(0, 64));
    std::size_t distance = edit_distance(wanted, lower);
    if (wanted.size() >= 3 && lower.find(wanted) != std::string::npos) {
      distance = std::min<std::size_t>(distance, 2);
    }
    if (distance < least) {
      least = distance;
      nearest = candidate;
    }
  }
  if (!nearest.empty()) return fmt::format("did you mean \"{}\"?", nearest);
  return "use one of " + listed({candidates.begin(), candidates.end()}, 20);
}

std::string suggestion(std::string_view word, const std::vector<std::string>& candidates) {
  return suggestion(word, std::vector<std::string_view>(candidates.begin(), candidates.end()));
}

std::string listed(const std::vector<std::string>& items, std::size_t most) {
  const std::size_t shown = std::min(items.size(), most);
  std::string text = fmt::format("{}", fmt::join(items.data(), items.data() + shown, ", "));
  if (shown < items.size()) text += fmt::format(" and {} more", items.size() - shown);
  return text;
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace rowstow::internal
