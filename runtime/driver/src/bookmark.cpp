#include "bookmark.hpp"

#include <fmt/format.h>

#include <bit>
#include <sstream>

#include "rowstow/base/internal/files.hpp"
#include "rowstow/runtime/internal/hash.hpp"
#include "rowstow/runtime/internal/manifest.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::driver {
namespace {

using std::uint64_t;

// Each entry is whole numbers between spaces.
/// Samples, checksum and head checksum.
constexpr const char* kPositionKey = "rowstow.trace_position";
/// The fingerprint, and for each trace its bytes, the length of its state and that state.
constexpr const char* kPlacesKey = "rowstow.trace_places";
/// The draw memory's checksum, and for each table the fields of a DrawPlace.
constexpr const char* kDrawsKey = "rowstow.drawn_ids";
constexpr const char* kMemoryFile = "drawn-ids.bin";

std::istringstream entry_of(const Metadata& metadata, const char* key) {
  const auto entry = metadata.find(key);
  return std::istringstream(entry == metadata.end() ? "" : entry->second);
}

void read_places(std::istringstream words, Bookmark& bookmark) {
  if (uint64_t fingerprint = 0; words >> fingerprint) bookmark.fingerprint = fingerprint;
  std::size_t count = 0;
  for (TracePlace place; words >> place.bytes >> count; place = {}) {
    for (std::int64_t value = 0; place.state.size() < count && words >> value;) {
      place.state.push_back(value);
    }
    bookmark.place.traces.push_back(place);
  }
}

void read_draws(std::istringstream words, const std::filesystem::path& folder, Bookmark& bookmark) {
  uint64_t checksum = 0;
  bookmark.has_draws = static_cast<bool>(words >> checksum);
  uint64_t owed = 0;
  for (DrawPlace place; words >> place.table_key >> place.random >> owed;) {
    place.owed = std::bit_cast<double>(owed);
    if (place.owed >= 0 && place.owed < 1) bookmark.place.draws.push_back(place);
  }
  if (!bookmark.has_draws) return;
  const auto file = folder / runtime::read_manifest(folder).generation / kMemoryFile;
  std::error_code ignored;
  std::string memory = exists(file, ignored) ? internal::read_file(file, kTiB) : "";
  if (runtime::hash_of(memory) == checksum) bookmark.draw_memory = std::move(memory);
}

}  // namespace

Bookmark make_bookmark(const BatchSource& source, const SourcePlace& place, bool is_present) {
  Bookmark bookmark{.place = place,
                    .has_position = !source.is_endless(),
                    .has_head_checksum = !source.is_endless(),
                    .has_draws = !place.draws.empty(),
                    .fingerprint = source.fingerprint(place)};
  std::string memory = source.draw_memory();
  if (is_present || memory.empty()) bookmark.draw_memory = std::move(memory);
  return bookmark;
}

Metadata with_bookmark(Metadata metadata, const Bookmark& bookmark) {
  for (const char* key : {kPositionKey, kPlacesKey, kDrawsKey}) metadata.erase(key);
  if (const TracePosition& position = bookmark.place.position; bookmark.has_position) {
    metadata[kPositionKey] =
        fmt::format("{} {} {}", position.samples, position.checksum, position.head_checksum);
  }
  if (bookmark.fingerprint) {
    std::string& words = metadata[kPlacesKey] = fmt::to_string(*bookmark.fingerprint);
    for (const TracePlace& place : bookmark.place.traces) {
      words +=
          fmt::format(" {} {} {}", place.bytes, place.state.size(), fmt::join(place.state, " "));
    }
  }
  if (bookmark.has_draws) {
    std::string& words = metadata[kDrawsKey] =
        fmt::to_string(bookmark.draw_memory ? runtime::hash_of(*bookmark.draw_memory) : 0);
    for (const DrawPlace& place : bookmark.place.draws) {
      words += fmt::format(" {} {} {}", place.table_key, place.random,
                           std::bit_cast<uint64_t>(place.owed));
    }
  }
  return metadata;
}

void save_draw_memory(const std::filesystem::path& folder, const Metadata& metadata,
                      const Bookmark& bookmark) {
  if (!bookmark.draw_memory || bookmark.draw_memory->empty()) return;
  try {
    const runtime::Manifest saved = runtime::read_manifest(folder);
    if (saved.metadata != metadata) return;  // another job has saved since
    internal::write_file(folder / saved.generation / kMemoryFile, *bookmark.draw_memory);
  } catch (const Error&) {
    return;  // the file only saves time: without it a resumed run draws all earlier steps again
  }
}

Bookmark read_bookmark(const std::filesystem::path& folder, const Metadata& metadata) {
  Bookmark bookmark;
  TracePosition& position = bookmark.place.position;
  std::istringstream words = entry_of(metadata, kPositionKey);
  bookmark.has_position = static_cast<bool>(words >> position.samples >> position.checksum);
  bookmark.has_head_checksum = static_cast<bool>(words >> position.head_checksum);
  read_places(entry_of(metadata, kPlacesKey), bookmark);
  read_draws(entry_of(metadata, kDrawsKey), folder, bookmark);
  return bookmark;
}

}  // namespace rowstow::driver
