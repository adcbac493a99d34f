#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rowstow::profiler {

class ByteStream {
 public:
  virtual ~ByteStream() = default;
  /// Fills the start of `out` and returns the count, which is 0 only at the end.
  virtual std::size_t read(std::span<char> out) = 0;
  /// Of the underlying file; absent for a pipe.
  virtual std::optional<double> share_read() const = 0;
  /// The bytes read so far, if `seek` can return there.
  virtual std::optional<std::int64_t> offset() const { return std::nullopt; }
  virtual void seek(std::int64_t /*offset*/) {}
};

/// A stream of bytes that can be looked at before it is consumed.
class Input {
 public:
  Input(std::string name, std::unique_ptr<ByteStream> stream);

  /// At least `count` bytes, unless the stream ends first. Valid until the next `peek`.
  std::string_view peek(std::size_t count) {
    if (end_ - begin_ < count && !exhausted_) refill(count);
    return {buffer_.data() + begin_, end_ - begin_};
  }
  void consume(std::size_t count) { begin_ += count; }

  /// The bytes consumed so far, if `seek` can return there.
  std::optional<std::int64_t> offset() const;
  void seek(std::int64_t offset);

  const std::string& name() const { return name_; }
  std::optional<double> share_read() const { return stream_->share_read(); }

 private:
  void refill(std::size_t count);

  std::string name_;
  std::unique_ptr<ByteStream> stream_;
  std::vector<char> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  bool exhausted_ = false;
};

/// Opens a file, or standard input for "-", and decompresses gzip, zstd, xz or bzip2.
Input open_input(const std::filesystem::path& path, std::function<bool()> cancelled);

/// The text as UTF-8, without its byte-order mark.
Input as_utf8(Input input);

}  // namespace rowstow::profiler
