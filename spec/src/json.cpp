#include "rowstow/spec/internal/json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/field_error.hpp"
#include "validation.hpp"

namespace rowstow::internal {
namespace {

constexpr std::size_t kMaxNesting = 32;
constexpr std::size_t kMaxKeys = 1000;

/// Refuses deep nesting and long lists from the punctuation alone, before they take memory.
class ShapeLimits {
 public:
  void see(char letter, char previous, std::string_view before) {
    const auto refuse = [&](const std::string& rule) {
      throw InputError(fmt::format("line {}: {}", std::ranges::count(before, '\n') + 1, rule));
    };
    if (letter == ']' || letter == '}') {
      if (!separators_.empty()) separators_.pop_back();
      return;
    }
    if (previous == ',' && !separators_.empty() && ++separators_.back() == kMaxTables) {
      refuse(fmt::format("more than the limit of {} tables, or items in one list", kMaxTables));
    }
    if (letter != '[' && letter != '{') return;
    if (separators_.size() == kMaxNesting) {
      refuse(fmt::format("nested deeper than the limit of {}", kMaxNesting));
    }
    separators_.push_back(0);
  }

 private:
  /// For each open list or object.
  std::vector<std::size_t> separators_;
};

/// Checks the limits, and replaces each comma that ends a list by a space, which keeps lines and
/// columns as they were.
void scan_punctuation(std::string& text) {
  constexpr auto kNone = std::string::npos;
  ShapeLimits limits;
  std::size_t comma = kNone;
  char previous = '[';
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == ' ' || letter == '\t' || letter == '\r' || letter == '\n') continue;
    if (letter == '/' && (text[i + 1] == '/' || text[i + 1] == '*')) {
      const bool block = text[i + 1] == '*';
      const std::size_t end = block ? text.find("*/", i + 2) : text.find_first_of("\r\n", i);
      if (end == kNone) return;
      i = block ? end + 1 : end;
      continue;
    }
    limits.see(letter, previous, {text.data(), i});
    if (letter == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    }
    if ((letter == ']' || letter == '}') && comma != kNone) text[comma] = ' ';
    comma = letter == ',' && previous != '[' && previous != '{' ? i : kNone;
    previous = letter;
  }
}

/// Builds the document, and refuses what the library's own builder lets through.
class StrictBuilder final : public Json::json_sax_t {
 public:
  StrictBuilder(std::string_view text, Json& root) : text_(text), root_(root) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t&) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t&) override { return false; }
  bool start_object(std::size_t) override { return open(Json::object()); }
  bool start_array(std::size_t) override { return open(Json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& name) override {
    Json& object = *open_.back();
    if (object.contains(name)) {
      const std::string parent = path();
      throw FieldError(parent + (parent.empty() ? "" : ".") + name, "", "the key appears twice",
                       "keep the one that you mean");
    }
    if (object.size() == kMaxKeys) {
      throw FieldError(path(), "", fmt::format("more than the limit of {} keys", kMaxKeys));
    }
    slot_ = &object[name];
    return true;
  }

  bool parse_error(std::size_t position, const std::string&,
                   const Json::exception& error) override {
    const std::string_view before = text_.substr(0, position > 0 ? position - 1 : 0);
    const std::size_t line_start = before.rfind('\n') + 1;
    const auto is_letter_start = [](char byte) { return (byte & 0xC0) != 0x80; };
    std::string cause = error.what();
    const std::size_t dash = cause.find(" - ");
    cause.erase(0, dash != std::string::npos ? dash + 3 : cause.find("] ") + 2);
    cause = cause.substr(0, std::min<std::size_t>(cause.find("; last read"), 120));
    throw InputError(
        fmt::format("line {}, column {}: malformed JSON: {}", std::ranges::count(before, '\n') + 1,
                    std::ranges::count_if(before.substr(line_start), is_letter_start) + 1, cause),
        cause.find("UTF-8") != std::string::npos ? "save the file as UTF-8"
                                                 : remedy(text_.substr(before.size())));
  }

 private:
  const char* remedy(std::string_view rest) const {
    if (!root_.is_structured()) {
      return R"(the file must be JSON, not YAML or CSV; a spec names a sheet under "tables")";
    }
    if (rest.starts_with('\'') || rest.starts_with("\u201c") || rest.starts_with("\u201e")) {
      return R"(JSON takes only plain double quotes: ")";
    }
    return "look at or just before that place for a missing comma, quote or bracket";
  }
  Json* place(Json value) {
    if (open_.empty()) return &(root_ = std::move(value));
    if (open_.back()->is_object()) return &(*slot_ = std::move(value));
    return &open_.back()->emplace_back(std::move(value));
  }
  bool add(Json value) { return place(std::move(value)) != nullptr; }
  bool open(Json container) {
    // An ordered object copies its members when it grows.
    if (container.is_object()) container.get_ref<Json::object_t&>().reserve(open_.empty() ? 16 : 4);
    open_.push_back(place(std::move(container)));
    return true;
  }
  bool close() {
    open_.pop_back();
    return true;
  }
  /// Of the innermost open container; each is the last member of its parent.
  std::string path() const {
    std::string text;
    for (std::size_t i = 0; i + 1 < open_.size(); ++i) {
      const Json& parent = *open_[i];
      text += parent.is_array() ? fmt::format("[{}]", parent.size() - 1)
                                : (i > 0 ? "." : "") + std::prev(parent.end()).key();
    }
    return text;
  }

  std::string_view text_;
  Json& root_;
  std::vector<Json*> open_;
  Json* slot_ = nullptr;
};

void append_inline(const Json& value, std::string& text) {
  if (value.is_number_integer() && !value.is_number_unsigned()) {
    text += std::to_string(value.get<std::int64_t>());
  } else if (!value.is_structured()) {
    text += value.dump(-1, ' ', false, Json::error_handler_t::replace);
  } else {
    text += value.is_object() ? '{' : '[';
    for (auto member = value.begin(); member != value.end(); ++member) {
      if (member != value.begin()) text += ", ";
      if (value.is_object()) text += dump_inline(member.key()) + ": ";
      append_inline(*member, text);
    }
    text += value.is_object() ? '}' : ']';
  }
}

}  // namespace

Json parse_json(std::string_view bytes) {
  std::string text = decode_text(bytes);
  if (trimmed(text).empty()) throw InputError("empty, where a JSON document was expected");
  scan_punctuation(text);
  Json root;
  StrictBuilder builder(text, root);
  Json::sax_parse(text, &builder, Json::input_format_t::json, /*strict=*/true,
                  /*ignore_comments=*/true);
  return root;
}

std::string dump_inline(const Json& value) {
  std::string text;
  append_inline(value, text);
  return text;
}

std::string dump_by_line(const Json& document) {
  std::string text = "{";
  for (auto member = document.begin(); member != document.end(); ++member) {
    text += (member == document.begin() ? "\n " : ",\n ") + dump_inline(member.key()) + ": ";
    if (!member->is_array() || member->empty() || !member->front().is_object()) {
      append_inline(*member, text);
      continue;
    }
    for (const Json& element : *member) {
      text += &element == &member->front() ? "[\n  " : ",\n  ";
      append_inline(element, text);
    }
    text += "\n ]";
  }
  return text + "\n}\n";
}

}  // namespace rowstow::internal
