#include "rowstow/spec/spec_files.hpp"

#include "rowstow/base/internal/files.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {

bool SpecFiles::exists(const std::filesystem::path& path) {
  const std::scoped_lock lock(*mutex_);
  std::error_code ignored;
  const bool on_disk = std::filesystem::exists(path, ignored) && !is_directory(path, ignored);
  return found_.try_emplace(path, on_disk).first->second;
}

const std::string& SpecFiles::read(const std::filesystem::path& path, Bytes limit) {
  const std::scoped_lock lock(*mutex_);
  for (const std::filesystem::path& output : outputs) {
    if (std::error_code ignored; !equivalent(path, output, ignored)) continue;
    throw InputError(output.string() + ": the result would replace an input",
                     "write to another file");
  }
  auto& content = contents_[path];
  if (!content) content = std::make_shared<std::string>(internal::read_file(path, limit));
  found_[path] = true;
  return *content;
}

const std::string& SpecFiles::derived(const std::string& key,
                                      const std::function<std::string()>& make) {
  const std::scoped_lock lock(*mutex_);
  auto& content = derived_[key];
  if (!content) content = std::make_shared<std::string>(make());
  return *content;
}

}  // namespace rowstow
