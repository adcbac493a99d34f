#include "checkpoint/save_checks.hpp"

#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <utility>

#include "checkpoint/remap_file.hpp"
#include "rowstow/base/internal/files.hpp"

namespace rowstow::runtime {
namespace {

namespace fs = std::filesystem;

/// A save makes the missing folders, so this is where it will start.
fs::path nearest_existing(const fs::path& folder) {
  fs::path nearest = fs::absolute(folder);
  while (!fs::exists(nearest)) nearest = nearest.parent_path();
  return nearest;
}

void refuse_foreign_manifest(const fs::path& folder) {
  const fs::path manifest = folder / kManifestName;
  if (fs::exists(manifest) && generations_in(folder).empty() &&
      internal::read_file(manifest, kGiB).find(kManifestFormat) == std::string::npos) {
    throw InputError(
        fmt::format("{}: not a checkpoint's, so it is not replaced", manifest.string()),
        "save into a folder of its own");
  }
}

/// Upper bounds, since a file's header and blocks are not known until it is written.
std::vector<Bytes> file_sizes(const Manifest& manifest) {
  constexpr Bytes kHeader = kKiB, kManifestEntry = 256;
  std::vector<Bytes> sizes;
  for_files(manifest, [&](const Tensors& tensors, const SavedShard& shard) {
    Bytes rows = 0;
    for (const Tensor& tensor : tensors) rows += shard.size.rows * tensor.row_bytes;
    sizes.push_back(kHeader + rows + rows / 8192);  // with the blocks' checksums
  });
  sizes.push_back(kHeader + kManifestEntry * std::ssize(sizes));
  return sizes;
}

/// Another job's save may remove the files meanwhile; they then count as free space anyway.
Bytes bytes_in(const fs::path& generation) {
  Bytes bytes = 0;
  std::error_code gone;
  for (fs::directory_iterator file(generation, gone), end; file != end; file.increment(gone)) {
    const std::uintmax_t size = file->file_size(gone);
    if (!gone) bytes += static_cast<Bytes>(size);
  }
  return bytes;
}

/// Of the subfolders that a save removes before it writes, and after.
struct HeldBytes {
  Bytes litter = 0, replaced = 0;
};

HeldBytes held_in(const fs::path& folder) {
  HeldBytes held;
  if (!fs::exists(folder)) return held;
  std::optional<std::string> named = "";
  try {
    if (fs::exists(folder / kManifestName)) named = read_manifest(folder).generation;
  } catch (const InputError&) {
    named.reset();  // nothing is removed on the word of a manifest that cannot be read
  }
  for (const fs::path& generation : generations_in(folder)) {
    (named && generation.filename() != *named ? held.litter : held.replaced) +=
        bytes_in(generation);
  }
  return held;
}

}  // namespace

void check_save_folder(const fs::path& folder) {
  try {
    const fs::path trial = nearest_existing(folder) / new_generation(0);
    fs::create_directory(trial);
    fs::remove(trial);
    refuse_foreign_manifest(folder);
  } catch (const fs::filesystem_error& error) {
    throw EnvironmentError(
        fmt::format("{}: cannot save there: {}", folder.string(), error.code().message()),
        "name a folder that all ranks can write");
  }
}

void check_replaceable(const fs::path& folder, const SaveHistory& history,
                       const SaveOptions& options) {
  refuse_foreign_manifest(folder);
  if (options.overwrite || !fs::exists(folder / kManifestName)) return;
  const std::string hint =
      "save into another folder, or replace that checkpoint with --overwrite or "
      "SaveOptions::overwrite";
  Manifest present;
  try {
    present = read_manifest(folder);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}; so the checkpoint is not replaced", error.what()), hint);
  }
  if (history.contains(present.generation)) return;
  throw InputError(
      fmt::format("{}: holds a checkpoint of step {} that this run neither wrote nor loaded whole",
                  folder.string(), present.step),
      hint);
}

void check_room(const fs::path& folder, const Manifest& manifest, const SaveOptions& options) {
  constexpr Bytes kDiskBlock = 4 * kKiB;
  const std::vector<Bytes> sizes = file_sizes(manifest);
  const Bytes largest = std::ranges::max(sizes);
  if (rlimit limit{};
      ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < static_cast<rlim_t>(largest)) {
    throw EnvironmentError(
        fmt::format("{}: the checkpoint has a file of {}, and this process may write only {}",
                    folder.string(), format_bytes(largest),
                    format_bytes(static_cast<Bytes>(limit.rlim_cur))),
        "raise the limit on a file's size, with ulimit -f");
  }

  Bytes one = 0;
  for (const Bytes size : sizes) one += size + kDiskBlock;
  const HeldBytes held = held_in(folder);
  const Bytes needed = one + (options.repeated ? std::max<Bytes>(one - held.replaced, 0) : 0);
  const fs::space_info disk = fs::space(nearest_existing(folder));
  // Some network file systems give no size at all.
  if (disk.capacity == 0 || std::cmp_less_equal(needed - held.litter, disk.available)) {
    return;
  }
  throw EnvironmentError(
      fmt::format("{}: too little disk space: {} {}, and {} are free", folder.string(),
                  needed > one ? "a checkpoint and the next one need" : "the checkpoint needs",
                  format_bytes(needed),
                  format_bytes(static_cast<Bytes>(disk.available) + held.litter)),
      "make room, or save to another disk");
}

}  // namespace rowstow::runtime
