#include "record_sorter.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <queue>

#include "rowstow/spec/error.hpp"

namespace rowstow::profiler {
namespace {

EnvironmentError spill_failure(const std::string& cause = std::strerror(errno)) {
  return EnvironmentError("cannot use a temporary file to reorder the trace: " + cause,
                          "set TMPDIR to a folder with room for it");
}

int unnamed_file() {
  std::error_code error;
  std::string name = std::filesystem::temp_directory_path(error) / "rowstow-XXXXXX";
  if (error) throw spill_failure(error.message());
  const int file = mkostemp(name.data(), O_CLOEXEC);
  if (file < 0) throw spill_failure();
  unlink(name.c_str());
  return file;
}

void write_words(int file, RecordSorter::Record words) {
  for (auto rest = std::as_bytes(words); !rest.empty();) {
    const ssize_t count = write(file, rest.data(), rest.size());
    if (count < 0 && errno != EINTR) throw spill_failure();
    if (count > 0) rest = rest.subspan(count);
  }
}

}  // namespace

/// Reads one sorted run through a buffer.
class RecordSorter::Run {
 public:
  Run(int file, std::size_t begin, std::size_t end, std::size_t buffer_words)
      : file_(file), next_(begin), end_(end), buffer_words_(buffer_words) {}

  bool advance() {
    at_ += std::exchange(size_, 0);
    if (at_ == buffer_.size() && next_ == end_) return false;
    need(2);
    size_ = 2 + buffer_[at_ + 1];
    need(size_);
    return true;
  }
  std::uint64_t key() const { return buffer_[at_]; }
  Record record() const { return Record(buffer_).subspan(at_ + 2, size_ - 2); }

 private:
  void need(std::size_t words) {
    if (buffer_.size() - at_ >= words) return;
    buffer_.erase(buffer_.begin(), buffer_.begin() + std::exchange(at_, 0));
    const std::size_t kept = buffer_.size();
    const std::size_t more = std::min(std::max(words, buffer_words_) - kept, end_ - next_);
    buffer_.resize(kept + more);
    if (pread(file_, &buffer_[kept], 8 * more, 8 * next_) != static_cast<ssize_t>(8 * more)) {
      throw spill_failure();
    }
    next_ += more;
  }

  int file_;
  std::size_t next_, end_, buffer_words_;
  std::vector<std::int64_t> buffer_;
  std::size_t at_ = 0, size_ = 0;
};

RecordSorter::~RecordSorter() {
  if (file_ >= 0) close(file_);
}

void RecordSorter::add(std::uint64_t key, Record record) {
  index_.emplace_back(key, words_.size());
  words_.insert(words_.end(), {static_cast<std::int64_t>(key), std::ssize(record)});
  words_.insert(words_.end(), record.begin(), record.end());
  if (words_.size() + 2 * index_.size() >= memory_words_) spill();
}

void RecordSorter::spill() {
  constexpr std::size_t kWordsAtOnce = std::size_t{1} << 15;
  if (file_ < 0) file_ = unnamed_file();
  std::sort(index_.begin(), index_.end());
  std::vector<std::int64_t> block;
  for (const auto& entry : index_) {
    const std::int64_t* const record = &words_[entry.second];
    block.insert(block.end(), record, record + 2 + record[1]);
    if (block.size() < kWordsAtOnce) continue;
    write_words(file_, block);
    block.clear();
  }
  write_words(file_, block);
  run_ends_.push_back(words_.size() + (run_ends_.empty() ? 0 : run_ends_.back()));
  words_.clear();
  index_.clear();
}

void RecordSorter::merge(const Use& use) const {
  const std::size_t buffer_words = std::max<std::size_t>(256, memory_words_ / run_ends_.size() / 2);
  using Head = std::pair<std::uint64_t, std::size_t>;
  std::priority_queue<Head, std::vector<Head>, std::greater<>> heads;
  std::vector<Run> runs;
  for (std::size_t r = 0; r < run_ends_.size(); ++r) {
    runs.emplace_back(file_, r > 0 ? run_ends_[r - 1] : 0, run_ends_[r], buffer_words);
    if (runs[r].advance()) heads.emplace(runs[r].key(), r);
  }
  while (!heads.empty()) {
    const auto [key, r] = heads.top();
    heads.pop();
    use(key, runs[r].record());
    if (runs[r].advance()) heads.emplace(runs[r].key(), r);
  }
}

void RecordSorter::drain(const Use& use) {
  if (file_ >= 0) spill();
  std::sort(index_.begin(), index_.end());
  for (const auto& [key, at] : index_) use(key, Record(words_).subspan(at + 2, words_[at + 1]));
  words_ = decltype(words_)();
  index_ = decltype(index_)();
  if (file_ >= 0) merge(use);
}

}  // namespace rowstow::profiler
