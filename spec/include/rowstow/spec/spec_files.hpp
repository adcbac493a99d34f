#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "rowstow/spec/units.hpp"

namespace rowstow {

/// The sheets and presets that a spec names. Each is read from disk once, so every variant of the
/// spec sees the same bytes. Threads may share one; a copy keeps what has been read so far.
class SpecFiles {
 public:
  bool exists(const std::filesystem::path& path);
  /// Throws InputError, also past `limit` bytes.
  const std::string& read(const std::filesystem::path& path, Bytes limit);
  /// What `make` returned the first time that this key was asked for.
  const std::string& derived(const std::string& key, const std::function<std::string()>& make);

  /// Files that the caller is going to replace, which `read` therefore refuses.
  std::vector<std::filesystem::path> outputs;

 private:
  std::shared_ptr<std::mutex> mutex_ = std::make_shared<std::mutex>();
  std::map<std::filesystem::path, bool> found_;
  std::map<std::filesystem::path, std::shared_ptr<const std::string>> contents_;
  std::map<std::string, std::shared_ptr<const std::string>> derived_;
};

}  // namespace rowstow
