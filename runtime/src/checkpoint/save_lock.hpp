#pragma once

#include <filesystem>
#include <functional>

namespace rowstow::runtime {

/// Makes the saves into one folder take turns. It locks a file, since NFS does not share locks on
/// folders, and removes that file afterwards. On a file system without locks it does nothing.
class SaveLock {
 public:
  /// Calls `waiting` often while another save has its turn.
  SaveLock(const std::filesystem::path& folder, const std::function<void()>& waiting);
  SaveLock(const SaveLock&) = delete;
  SaveLock& operator=(const SaveLock&) = delete;
  ~SaveLock();

 private:
  bool try_lock();

  std::filesystem::path path_;
  int descriptor_ = -1;
};

}  // namespace rowstow::runtime
