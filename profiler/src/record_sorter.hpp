#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

namespace rowstow::profiler {

/// A stable sort of records in bounded memory. Sorted runs go to a temporary file, which has no
/// name, and are merged from there.
class RecordSorter {
 public:
  using Record = std::span<const std::int64_t>;
  using Use = std::function<void(std::uint64_t key, Record)>;

  explicit RecordSorter(std::size_t memory_bytes) : memory_words_(memory_bytes / 8) {}
  RecordSorter(const RecordSorter&) = delete;
  RecordSorter& operator=(const RecordSorter&) = delete;
  ~RecordSorter();

  void add(std::uint64_t key, Record record);
  /// Once, after the last `add`.
  void drain(const Use& use);

 private:
  class Run;

  void spill();
  void merge(const Use& use) const;

  std::size_t memory_words_;
  /// Each record is its key, its length and its words.
  std::vector<std::int64_t> words_;
  /// Keys, and offsets into `words_`.
  std::vector<std::pair<std::uint64_t, std::size_t>> index_;
  int file_ = -1;
  /// In words.
  std::vector<std::size_t> run_ends_;
};

}  // namespace rowstow::profiler
