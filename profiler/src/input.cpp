#include "input.hpp"

#include <archive.h>
#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <exception>
#include <system_error>
#include <utility>

#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::profiler {
namespace {

constexpr std::size_t kBlock = std::size_t{1} << 17;
constexpr int kGzipOnly = MAX_WBITS + 16;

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

/// A stream that is made from another's bytes.
class Filter : public ByteStream {
 public:
  explicit Filter(Input source) : source_(std::move(source)) {}
  std::optional<double> share_read() const override { return source_.share_read(); }

 protected:
  InputError broken(std::string_view what) const {
    return InputError(fmt::format("{}: the {}", source_.name(), what),
                      "copy or save the file again");
  }
  Input source_;
};

/// By zlib, because libarchive's gzip filter skips the checksum and would let damage through.
class GzipStream final : public Filter {
 public:
  explicit GzipStream(Input source) : Filter(std::move(source)) {
    if (inflateInit2(&stream_, kGzipOnly) != Z_OK) throw std::bad_alloc();
  }
  ~GzipStream() override { inflateEnd(&stream_); }

  std::size_t read(std::span<char> out) override {
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = static_cast<uInt>(out.size());
    while (stream_.avail_out == out.size()) {
      // Joined files are one valid file, and zeros may pad it.
      while (status_ == Z_STREAM_END && source_.peek(1).starts_with('\0')) source_.consume(1);
      const std::string_view in = source_.peek(1);
      if (status_ == Z_STREAM_END && in.empty()) break;
      if (status_ == Z_STREAM_END) inflateReset(&stream_);
      stream_.next_in = reinterpret_cast<const Bytef*>(in.data());
      stream_.avail_in = static_cast<uInt>(in.size());
      status_ = inflate(&stream_, Z_NO_FLUSH);
      if (status_ != Z_OK && status_ != Z_STREAM_END) {
        throw broken(in.empty() ? "gzip data is cut short" : "gzip data is damaged");
      }
      source_.consume(in.size() - stream_.avail_in);
    }
    return out.size() - stream_.avail_out;
  }

 private:
  z_stream stream_{};
  int status_ = Z_OK;
};

using Archive = std::unique_ptr<archive, decltype(&archive_read_free)>;

Archive make_unpacker() {
  Archive unpacker(archive_read_new(), archive_read_free);
  if (!unpacker) throw std::bad_alloc();
  for (const auto support : {archive_read_support_filter_bzip2, archive_read_support_filter_xz,
                             archive_read_support_filter_zstd, archive_read_support_format_empty,
                             archive_read_support_format_raw}) {
    support(unpacker.get());
  }
  return unpacker;
}

/// zstd, xz or bzip2.
class ArchiveStream final : public Filter {
 public:
  explicit ArchiveStream(Input source) : Filter(std::move(source)) {
    archive_entry* entry = nullptr;
    checked(archive_read_open(unpacker_.get(), this, nullptr, next_block, nullptr));
    empty_ = checked(archive_read_next_header(unpacker_.get(), &entry)) == ARCHIVE_EOF;
  }

  std::size_t read(std::span<char> out) override {
    const auto count =
        empty_ ? 0 : checked(archive_read_data(unpacker_.get(), out.data(), out.size()));
    // The bzip2 filter takes a damaged header between joined files for the end.
    if (count == 0 &&
        (archive_filter_bytes(unpacker_.get(), -1) < given_ || !source_.peek(1).empty()))
      checked(ARCHIVE_FATAL);
    return count;
  }

 private:
  static la_ssize_t next_block(archive* /*unpacker*/, void* stream, const void** block) {
    auto& self = *static_cast<ArchiveStream*>(stream);
    try {
      const std::string_view in = self.source_.peek(1);
      self.source_.consume(in.size());
      self.given_ += std::ssize(in);
      *block = in.data();
      return std::ssize(in);
    } catch (...) {  // it may not pass through C
      self.failure_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  }

  la_ssize_t checked(la_ssize_t result) const {
    if (failure_) std::rethrow_exception(failure_);
    if (result < 0) throw broken("compressed data is damaged or cut short");
    return result;
  }

  Archive unpacker_ = make_unpacker();
  std::exception_ptr failure_;
  std::int64_t given_ = 0;
  bool empty_ = false;
};

class Utf16Stream final : public Filter {
 public:
  Utf16Stream(Input source, std::string encoding)
      : Filter(std::move(source)), encoding_(std::move(encoding)) {}

  std::size_t read(std::span<char> out) override {
    const std::string_view in = source_.peek(kBlock).substr(0, out.size() / 3 * 2);
    std::string_view rest = in;
    const std::string text = internal::to_utf8(rest, encoding_);
    if (text.empty() && !in.empty()) throw broken("UTF-16 text is damaged or cut short");
    source_.consume(in.size() - rest.size());
    return text.copy(out.data(), out.size());
  }

 private:
  std::string encoding_;
};

// A raw trace may begin with an id that spells a magic number, so its start must unpack too.

bool is_gzip(std::string_view start, const std::filesystem::path& path) {
  if (!start.starts_with("\x1f\x8b\x08")) return false;
  std::vector<Bytef> room(kBlock);
  z_stream trial{.next_in = reinterpret_cast<const Bytef*>(start.data()),
                 .avail_in = static_cast<uInt>(start.size()),
                 .next_out = room.data(),
                 .avail_out = kBlock};
  if (inflateInit2(&trial, kGzipOnly) != Z_OK) throw std::bad_alloc();
  const int status = inflate(&trial, Z_NO_FLUSH);
  inflateEnd(&trial);
  return status >= Z_OK || path.extension() == ".gz";
}

bool is_archive(std::string_view start, const std::filesystem::path& path) {
  // zstd's skippable frames start like ids near 408 million, so they need a real frame behind them.
  if (start.find("\x2a\x4d\x18") == 1 && start.find("\x28\xb5\x2f\xfd") == start.npos) return false;
  const Archive trial = make_unpacker();
  if (archive_read_open_memory(trial.get(), start.data(), start.size()) == ARCHIVE_OK) {
    return archive_filter_code(trial.get(), 0) != ARCHIVE_FILTER_NONE;
  }
  // Damaged, or a first block longer than `start`; but an ending such as .i32 says that it is raw.
  const std::string ending = path.extension();
  return !ending.ends_with("32") && !ending.ends_with("64") && !ending.ends_with("16") &&
         !ending.ends_with('8');
}

template <typename Stream, typename... Arguments>
Input through(Input input, Arguments... arguments) {
  std::string name = input.name();
  return {std::move(name), std::make_unique<Stream>(std::move(input), std::move(arguments)...)};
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
  if (is_gzip(input.peek(kBlock), path)) return through<GzipStream>(std::move(input));
  if (is_archive(input.peek(kBlock), path)) return through<ArchiveStream>(std::move(input));
  return input;
}

Input as_utf8(Input input) {
  std::string_view text = input.peek(3);
  const std::string encoding = internal::take_encoding(text);
  input.consume(input.peek(3).size() - text.size());
  if (encoding == "UTF-8") return input;
  return through<Utf16Stream>(std::move(input), encoding);
}

}  // namespace rowstow::profiler
