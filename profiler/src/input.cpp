#include "input.hpp"

#include <fmt/format.h>
#include <iconv.h>
#include <poll.h>
#include <unistd.h>
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <system_error>
#include <utility>

#include "rowstow/base/internal/files.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::profiler {
namespace {

constexpr std::size_t kBlock = std::size_t{1} << 17;

class FileStream final : public ByteStream {
 public:
  FileStream(const std::filesystem::path& path, std::string name, std::function<bool()> cancelled)
      : name_(std::move(name)),
        cancelled_(std::move(cancelled)),
        file_(path == "-" ? stdin : std::fopen(path.c_str(), "rb")) {
    if (!file_) {
      throw InputError(fmt::format("{}: cannot open: {}", name_, std::strerror(errno)),
                       "check the trace's path; - is standard input");
    }
    std::error_code error;
    if (path == "-") return;
    if (std::filesystem::is_directory(path, error)) {
      throw InputError(fmt::format("{}: is a folder, not a trace", name_),
                       "join several files with cat, and give - for standard input");
    }
    if (const auto size = std::filesystem::file_size(path, error); !error) size_ = size;
  }

  std::size_t read(std::span<char> out) override {
    if (cancelled_) await_bytes();
    const ssize_t count = ::read(fileno(file_.get()), out.data(), out.size());
    if (count < 0) throw unreadable();
    position_ += count;
    return count;
  }

  std::optional<std::int64_t> offset() const override {
    return size_ == 0 ? std::nullopt : std::optional<std::int64_t>(position_);
  }

  void seek(std::int64_t offset) override {
    if (::lseek(fileno(file_.get()), offset, SEEK_SET) < 0) throw unreadable();
    position_ = offset;
  }

  std::optional<double> share_read() const override {
    if (size_ == 0) return std::nullopt;
    return std::min(1.0, static_cast<double>(position_) / static_cast<double>(size_));
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const {
      if (file != stdin) std::fclose(file);
    }
  };

  EnvironmentError unreadable() const {
    return EnvironmentError(fmt::format("{}: cannot read: {}", name_, std::strerror(errno)));
  }

  /// It asks last, so that a line cut off by the Ctrl-C that also ended its writer is never read.
  void await_bytes() const {
    constexpr int kPatienceMs = 100;
    pollfd file{.fd = fileno(file_.get()), .events = POLLIN};
    for (bool ready = false; !ready;) {
      ready = ::poll(&file, 1, kPatienceMs) > 0;
      if (cancelled_()) throw Cancelled();
    }
  }

  std::string name_;
  std::function<bool()> cancelled_;
  std::unique_ptr<std::FILE, Close> file_;
  std::uintmax_t size_ = 0;
  std::uintmax_t position_ = 0;
};

class Inflater {
 public:
  Inflater() {
    constexpr int kGzipOnly = 16;
    if (inflateInit2(&stream_, MAX_WBITS + kGzipOnly) != Z_OK) throw std::bad_alloc();
  }
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  /// Advances both ranges past what it used. False if the data is damaged.
  bool step(std::string_view& in, std::span<char>& out) {
    stream_.next_in = reinterpret_cast<const Bytef*>(in.data());
    stream_.avail_in = static_cast<uInt>(in.size());
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = static_cast<uInt>(out.size());
    const int status = inflate(&stream_, Z_NO_FLUSH);
    in.remove_prefix(in.size() - stream_.avail_in);
    out = out.last(stream_.avail_out);
    between_members_ = status == Z_STREAM_END;
    if (between_members_) inflateReset(&stream_);  // joined files are one valid file
    return status == Z_OK || status == Z_STREAM_END;
  }
  bool between_members() const { return between_members_; }

 private:
  z_stream stream_{};
  bool between_members_ = false;
};

class GzipStream final : public ByteStream {
 public:
  explicit GzipStream(Input packed) : packed_(std::move(packed)) {}

  std::size_t read(std::span<char> out) override {
    std::span<char> room = out;
    while (room.size() == out.size()) {
      std::string_view in = packed_.peek(1);
      if (in.empty() && inflater_.between_members()) break;
      const std::size_t available = in.size();
      if (!inflater_.step(in, room)) {
        throw InputError(fmt::format("{}: the gzip data is {}", packed_.name(),
                                     available == 0 ? "cut short" : "damaged"),
                         "copy or download the file again");
      }
      packed_.consume(available - in.size());
    }
    return out.size() - room.size();
  }
  std::optional<double> share_read() const override { return packed_.share_read(); }

 private:
  Input packed_;
  Inflater inflater_;
};

class Utf16Stream final : public ByteStream {
 public:
  explicit Utf16Stream(Input wide)
      : wide_(std::move(wide)), converter_(iconv_open("UTF-8", "UTF-16")) {
    if (reinterpret_cast<std::intptr_t>(converter_) == -1) {
      throw EnvironmentError(fmt::format("{}: this system cannot convert UTF-16", wide_.name()),
                             "save the trace as UTF-8");
    }
  }
  Utf16Stream(const Utf16Stream&) = delete;
  Utf16Stream& operator=(const Utf16Stream&) = delete;
  ~Utf16Stream() override { iconv_close(converter_); }

  std::size_t read(std::span<char> out) override {
    const std::string_view in = wide_.peek(kBlock);
    if (in.empty()) return 0;
    char* from = const_cast<char*>(in.data());
    char* to = out.data();
    std::size_t unread = in.size();
    std::size_t room = out.size();
    iconv(converter_, &from, &unread, &to, &room);
    if (unread == in.size()) {
      throw InputError(fmt::format("{}: the UTF-16 text is damaged or cut short", wide_.name()),
                       "save the trace again, as UTF-8");
    }
    wide_.consume(in.size() - unread);
    return out.size() - room;
  }
  std::optional<double> share_read() const override { return wide_.share_read(); }

 private:
  Input wide_;
  iconv_t converter_;
};

/// A raw trace may begin with the id that spells gzip's magic number, so the data must inflate too.
bool is_gzip(Input& input, const std::filesystem::path& path) {
  std::string_view start = input.peek(kBlock);
  if (!start.starts_with("\x1f\x8b\x08")) return false;
  if (path.extension() == ".gz") return true;
  std::vector<char> scratch(kBlock);
  std::span<char> room(scratch);
  return Inflater().step(start, room);
}

template <typename Stream>
Input through(Input input) {
  std::string name = input.name();
  return {std::move(name), std::make_unique<Stream>(std::move(input))};
}

}  // namespace

Input::Input(std::string name, std::unique_ptr<ByteStream> stream)
    : name_(std::move(name)), stream_(std::move(stream)) {}

void Input::refill(std::size_t count) {
  if (begin_ > 0) std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
  end_ -= std::exchange(begin_, 0);
  // Twice what is asked for, so that each byte is moved about once.
  const std::size_t wanted = std::max(2 * count, kBlock);
  buffer_.resize(std::max(buffer_.size(), wanted + kBlock));
  while (end_ < wanted && !exhausted_) {
    const std::size_t added = stream_->read(std::span(buffer_).subspan(end_));
    exhausted_ = added == 0;
    end_ += added;
  }
}

std::optional<std::int64_t> Input::offset() const {
  const std::optional<std::int64_t> read = stream_->offset();
  if (!read) return std::nullopt;
  return *read - static_cast<std::int64_t>(end_ - begin_);
}

void Input::seek(std::int64_t offset) {
  stream_->seek(offset);
  begin_ = end_ = 0;
  exhausted_ = false;
}

Input open_input(const std::filesystem::path& path, std::function<bool()> cancelled) {
  const std::string name = internal::source_name(path);
  Input input(name, std::make_unique<FileStream>(path, name, std::move(cancelled)));
  if (is_gzip(input, path)) return through<GzipStream>(std::move(input));
  return input;
}

Input as_utf8(Input input) {
  const std::string_view start = input.peek(3);
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) {
    return through<Utf16Stream>(std::move(input));
  }
  if (start.starts_with("\xef\xbb\xbf")) input.consume(3);
  return input;
}

}  // namespace rowstow::profiler
