#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace rowstow {

/// Base of every exception the library throws. `what()` is one line.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::string hint = {})
      : std::runtime_error(message), hint_(std::move(hint)) {}

  /// A remedy; may be empty.
  const std::string& hint() const noexcept { return hint_; }

 private:
  std::string hint_;
};

/// The caller's input or usage is wrong (exit status 2).
class InputError : public Error {
 public:
  using Error::Error;
};

/// The machine failed: a full disk, too little memory, a device fault (exit status 3).
class EnvironmentError : public Error {
 public:
  using Error::Error;
};

/// A progress callback asked to stop.
class Cancelled : public Error {
 public:
  Cancelled() : Error("cancelled") {}
};

}  // namespace rowstow
