#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace rowstow::internal {

using Json = nlohmann::ordered_json;

/// Parses JSON as people save it: any encoding of `decode_text`, comments, trailing commas.
/// Throws InputError with line and column, or with the path of a duplicate key.
Json parse_json(std::string_view bytes);

/// One line for each top-level key, and for each element of a top-level array of objects.
std::string dump_by_line(const Json& document);

/// On one line, with a space after each comma and colon. Broken UTF-8 is replaced.
std::string dump_inline(const Json& value);

}  // namespace rowstow::internal
