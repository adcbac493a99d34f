#include "export/draft.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "rowstow/spec/error.hpp"

namespace rowstow::runtime {
namespace {

namespace fs = std::filesystem;

/// A checkpoint's manifest, or anything in a subfolder that a save may remove.
bool belongs_to_checkpoint(const fs::path& file) {
  const fs::path folder = file.parent_path();
  if (is_generation(folder.filename())) return true;
  return file.filename() == kManifestName && !generations_in(folder).empty();
}

}  // namespace

Draft::Draft(const fs::path& file, const std::vector<fs::path>& inputs) : given_(file) {
  const auto refuse = [&](const char* problem) {
    return InputError(fmt::format("{}: {}", file.string(), problem), "write to another file");
  };
  if (file.empty()) throw InputError("the export's file has no name");
  try {
    // Follows a symbolic link, which is then kept.
    target_ = fs::weakly_canonical(fs::absolute(file));
    const bool exists = fs::exists(target_);
    if (!target_.has_filename() || (exists && !fs::is_regular_file(target_))) {
      throw refuse("an export must be a regular file");
    }
    if (belongs_to_checkpoint(target_)) throw refuse("the file would be part of a checkpoint");
    const auto is_target = [&](const fs::path& input) {
      std::error_code ignored;
      return fs::equivalent(input, target_, ignored);
    };
    if (exists && std::ranges::any_of(inputs, is_target)) {
      throw refuse("the result would replace an input");
    }
    if (exists && ::access(target_.c_str(), W_OK) != 0) fail("the file is read-only");
    std::random_device random;
    do {
      folder_ = target_.parent_path() / fmt::format(".rowstow-{:08x}.tmp", random());
    } while (!fs::create_directory(folder_));
  } catch (const fs::filesystem_error& error) {
    fail(error.code().message());
  }
}

Draft::~Draft() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

void Draft::check_room(Bytes bytes) const {
  std::error_code unknown;
  const fs::space_info room = fs::space(folder_, unknown);
  // Some file systems report no size at all.
  if (unknown || room.capacity == 0 || room.available >= static_cast<std::uintmax_t>(bytes)) return;
  fail(fmt::format("it needs {}, and {} are free", format_bytes(bytes),
                   format_bytes(static_cast<Bytes>(room.available))));
}

void Draft::commit() const {
  std::error_code error;
  if (const fs::file_status old = fs::status(target_, error); fs::exists(old)) {
    fs::permissions(file(), old.permissions(), error);
  }
  fs::rename(file(), target_, error);
  if (error) fail(error.message());
  File(target_.parent_path(), O_RDONLY | O_DIRECTORY, kDraftHints).sync();
}

void Draft::fail(const std::string& cause) const {
  throw EnvironmentError(fmt::format("{}: cannot write: {}", given_.string(), cause),
                         kDraftHints.writing);
}

}  // namespace rowstow::runtime
