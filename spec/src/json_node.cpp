#include "rowstow/spec/internal/json_node.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "quantity.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/field_error.hpp"
#include "rowstow/spec/internal/json.hpp"

namespace rowstow::internal {
namespace {

std::string shortened(std::string text) {
  std::size_t end = 60;
  if (text.size() <= end) return text;
  while (end > 0 && (text[end] & 0xC0) == 0x80) --end;  // not inside a letter
  return text.substr(0, end) + "...";
}

/// Of a name as others write it: "EmbOptimType.EXACT_SGD", "Row wise", "torch.float16".
std::string own_spelling(std::string_view written) {
  std::string name = lower_case(trimmed(written.substr(written.rfind('.') + 1)));
  std::ranges::replace(name, ' ', '_');
  if (name.starts_with("exact_")) return name.substr(6);
  if (name == "rowwiseadagrad") return "rowwise_adagrad";  // TorchRec's class
  if (name.starts_with("float")) return "fp" + name.substr(5);
  return name == "bfloat16" ? "bf16" : name;
}

}  // namespace

void Node::fail(const std::string& rule, const std::string& hint) const {
  if (path_.text().empty()) throw InputError("the document " + rule, hint);
  throw FieldError(path_, shortened(dump_inline(*value_)), rule, hint);
}

bool Node::is_object() const { return value_->is_object(); }
bool Node::is_text() const { return value_->is_string(); }

std::optional<Node> Node::find(std::string_view key) const {
  if (!is_object()) fail("must be an object, in { }");
  for (const auto& [name, member] : value_->get_ref<const Json::object_t&>()) {
    if (name == key && !member.is_null()) return Node(member, path_.member(key));
  }
  return std::nullopt;
}

bool Node::is_null(std::string_view key) const {
  return std::ranges::any_of(value_->get_ref<const Json::object_t&>(), [&](const auto& member) {
    return member.second.is_null() && member.first == key;
  });
}

Node Node::require(std::string_view key, const std::string& hint) const {
  if (auto member = find(key)) return *std::move(member);
  throw FieldError(path_.member(key), "", "is required",
                   hint.empty() ? fmt::format("add \"{}\"", key) : hint);
}

void Node::allow_only(const std::vector<std::string_view>& keys) const {
  if (!is_object()) fail("must be an object, in { }");
  for (const auto& [name, member] : value_->get_ref<const Json::object_t&>()) {
    if (std::ranges::find(keys, name) != keys.end()) continue;
    Node(member, path_.member(shortened(name))).fail("unknown key", suggestion(name, keys));
  }
}

void Node::allow_either(std::string_view first, std::string_view second) const {
  if (const auto member = find(second); member && find(first)) {
    member->fail("cannot be given together with " + path_.member(first).text(),
                 "keep one of the two");
  }
}

void Node::allow_version(int newest) const {
  const auto version = find("version");
  if (!version) return;
  if (version->count() < 1) version->fail("versions start at 1");
  if (version->count() > newest) {
    version->fail(fmt::format("newer than this rowstow, which reads up to version {}", newest),
                  "upgrade rowstow");
  }
}

std::vector<std::string> Node::keys() const {
  if (!is_object()) fail("must be an object, in { }");
  std::vector<std::string> keys;
  for (const auto& member : value_->items()) keys.push_back(member.key());
  return keys;
}

std::vector<Node> Node::elements() const {
  if (!value_->is_array()) fail("must be a list, in [ ]");
  std::vector<Node> nodes;
  nodes.reserve(value_->size());
  for (const Json& element : *value_) {
    nodes.emplace_back(element, path_.element(nodes.size()));
  }
  return nodes;
}

bool Node::boolean() const {
  if (!value_->is_boolean()) fail("must be true or false");
  return value_->get<bool>();
}

std::string Node::text() const {
  if (!is_text()) fail("must be text, in quotes");
  return value_->get<std::string>();
}

/// Applies a parser of units to the value's text, or to its number as written.
template <class Parse>
auto Node::parsed(Parse parse) const {
  if (!is_text() && !value_->is_number()) fail("must be a number");
  try {
    return parse(is_text() ? text() : value_->dump());
  } catch (const InputError& error) {
    fail(error.what(), error.hint());
  }
}

double Node::number() const {
  if (value_->is_number()) return value_->get<double>();
  return parsed([](const std::string& written) {
    const Quantity quantity = split_quantity(written);
    if (!quantity.unit.empty()) throw InputError("must be a plain number");
    return quantity.number;
  });
}

std::int64_t Node::count() const {
  const bool exact = value_->is_number_integer() && std::abs(value_->get<double>()) < 0x1p62;
  return exact ? value_->get<std::int64_t>() : parsed(parse_count);
}

int Node::small_count() const {
  const std::int64_t value = count();
  if (std::abs(value) > std::numeric_limits<int>::max()) fail("too large");
  return static_cast<int>(value);
}

Bytes Node::bytes() const { return value_->is_number() ? count() : parsed(parse_bytes); }

BytesPerSecond Node::rate() const { return parsed(parse_rate); }

std::size_t Node::choice(std::span<const std::string_view> names) const {
  const std::string written = text();
  const auto found = std::ranges::find(names, own_spelling(written));
  if (found == names.end()) fail("unknown name", suggestion(written, names));
  return static_cast<std::size_t>(found - names.begin());
}

}  // namespace rowstow::internal
