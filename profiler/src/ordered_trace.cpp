#include "ordered_trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "columns.hpp"
#include "record_sorter.hpp"
#include "row_table.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::profiler {
namespace {

using Words = std::vector<std::int64_t>;

/// Few enough to stay in the processor's cache, but runs that are worth prefetching in each column.
std::size_t chunk_ids(std::size_t columns) {
  constexpr std::size_t kLeast = std::size_t{1} << 15;
  return std::clamp(64 * columns, kLeast, 64 * kLeast);
}

std::vector<TraceColumn> with_key(std::vector<TraceColumn> columns, const SampleOrder& order) {
  if (order.group_by.empty() && !(order.keep_first.empty() && order.keep_all.empty())) {
    throw InputError("--keep needs --group-by", "name the column whose value makes a sample");
  }
  if (order.group_by.empty()) return columns;
  columns.push_back({.name = order.group_by,
                     .num_embeddings = std::numeric_limits<std::int64_t>::max(),
                     .is_key = true});
  return columns;
}

std::string title_of(const TraceColumn& column) {
  return !column.feature.empty() ? column.feature : !column.name.empty() ? column.name : "*";
}

/// Joins the lines that share a key. A line is its number, and then each column's count and ids.
class Grouper {
 public:
  /// Gets the first line's number, and for each column: the count, that of the first line, the ids.
  using Use = std::function<void(std::int64_t, const Words&)>;

  Grouper(std::size_t columns, Use use) : columns_(columns), use_(std::move(use)) {}

  void add(std::uint64_t key, RecordSorter::Record line) {
    constexpr std::size_t kMaxIds = std::size_t{1} << 24;
    if (key != key_) end_group();
    key_ = key;
    if (lines_++ == 0) first_line_ = line[0];
    auto at = line.begin() + 1;
    for (Column& column : columns_) {
      const auto first = at + 1;
      at = first + *at;
      if (lines_ == 1) column.first_count = at - first;
      column.ids.insert(column.ids.end(), first, at);
      column.differs |=
          !std::equal(first, at, column.ids.begin(), column.ids.begin() + column.first_count);
      if (column.ids.size() <= kMaxIds) continue;
      throw InputError(fmt::format("--group-by makes a sample of over {} ids", kMaxIds),
                       "group by a column that names one sample, such as a session or an order");
    }
  }

  void end_group() {
    if (lines_ == 0) return;
    record_.clear();
    for (Column& column : columns_) {
      record_.insert(record_.end(), {std::ssize(column.ids), column.first_count});
      record_.insert(record_.end(), column.ids.begin(), column.ids.end());
      if (lines_ > 1 && !column.ids.empty()) ++(column.differs ? column.varying : column.constant);
      column.ids.clear();
      column.differs = false;
    }
    lines_ = 0;
    use_(first_line_, record_);
  }

  /// Whether a column describes the whole sample, as an order's customer does, and so counts once.
  bool counts_once(std::size_t index, const std::string& title) const {
    const Column& column = columns_[index];
    if (column.constant == 0 || column.constant < column.varying) return false;
    if (column.varying == 0) return true;
    throw InputError(
        fmt::format("{} is the same on all lines of {} groups, and differs in {}", in_quotes(title),
                    column.constant, column.varying),
        fmt::format("give --keep '{0}=first' if a sample has it once, or --keep '{0}=all'", title));
  }

 private:
  struct Column {
    Words ids;
    std::int64_t first_count = 0;
    bool differs = false;
    /// Groups of several lines.
    std::int64_t constant = 0, varying = 0;
  };

  std::vector<Column> columns_;
  Use use_;
  Words record_;
  std::uint64_t key_ = 0;
  std::int64_t first_line_ = 0, lines_ = 0;
};

bool is_named(const TraceColumn& column, const std::string& name) {
  const std::string lower = internal::lower_case(name);
  return name == "*" || lower == internal::lower_case(column.name) ||
         lower == internal::lower_case(column.feature);
}

std::vector<bool> kept_once(const Grouper& grouper, const std::vector<TraceColumn>& columns,
                            const SampleOrder& order, std::vector<std::string>& notes) {
  std::vector<bool> once;
  std::vector<std::string> inferred;
  for (const TraceColumn& column : columns) {
    const auto names_it = [&](const std::string& name) { return is_named(column, name); };
    const bool first = std::ranges::any_of(order.keep_first, names_it);
    const bool stated = first || std::ranges::any_of(order.keep_all, names_it);
    once.push_back(stated ? first : grouper.counts_once(once.size(), title_of(column)));
    if (!stated && once.back()) inferred.push_back(title_of(column));
  }
  if (!inferred.empty()) {
    notes.push_back("the same on all lines of each group, and so counted once in a sample: " +
                    internal::listed(inferred));
  }
  return once;
}

/// Gathers records into chunks for a sink.
class Unpacker {
 public:
  /// `once` is empty unless the records are groups.
  Unpacker(std::size_t columns, std::vector<bool> once, OrderedTrace::Sink sink)
      : chunk_(columns), once_(std::move(once)), sink_(std::move(sink)) {}

  void add(RecordSorter::Record record) {
    auto at = record.begin();
    for (std::size_t c = 0; c < chunk_.size(); ++c) {
      const std::int64_t count = *at++;
      const std::int64_t first_count = once_.empty() ? count : *at++;
      const std::int64_t kept = !once_.empty() && once_[c] ? first_count : count;
      chunk_[c].ids.insert(chunk_[c].ids.end(), at, at + kept);
      chunk_[c].lengths.push_back(static_cast<std::int32_t>(kept));
      at += count;
    }
    words_ += record.size();
    if (words_ >= chunk_ids(chunk_.size())) flush();
  }

  void flush() {
    if (std::exchange(words_, 0) > 0) sink_(chunk_);
    for (ColumnIds& column : chunk_) {
      column.ids.clear();
      column.lengths.clear();
    }
  }

 private:
  std::vector<ColumnIds> chunk_;
  std::vector<bool> once_;
  OrderedTrace::Sink sink_;
  std::size_t words_ = 0;
};

/// Calls `use(sample, record)` for each sample, with each column's count and ids after `lead`
/// words.
template <class Use>
void for_each_record(std::span<const ColumnIds> chunk, std::size_t lead, Use use) {
  std::vector<std::size_t> next(chunk.size());
  Words record;
  for (std::size_t sample = 0; sample < chunk[0].lengths.size(); ++sample) {
    record.resize(lead);
    for (std::size_t c = 0; c < chunk.size(); ++c) {
      const std::int32_t length = chunk[c].lengths[sample];
      const std::int64_t* const ids = chunk[c].ids.data() + next[c];
      record.push_back(length);
      record.insert(record.end(), ids, ids + length);
      next[c] += length;
    }
    use(sample, record);
  }
}

}  // namespace

OrderedTrace::OrderedTrace(const std::vector<std::filesystem::path>& paths,
                           std::vector<TraceColumn> columns, const TraceProfileOptions& options)
    : columns_(std::move(columns)),
      options_(options),
      reader_(paths, with_key(columns_, options.order), options.trace) {
  for (const auto* names : {&options.order.keep_first, &options.order.keep_all}) {
    for (const std::string& name : *names) {
      const auto has_it = [&](const TraceColumn& column) { return is_named(column, name); };
      if (std::ranges::any_of(columns_, has_it)) continue;
      throw InputError(fmt::format("--keep: no feature or column is named {}", in_quotes(name)));
    }
  }
}

std::vector<std::string> OrderedTrace::feed(const Sink& sink) {
  const SampleOrder& order = options_.order;
  const bool grouped = !order.group_by.empty();
  std::int64_t lines = 0;
  const auto report = [&] {
    if (options_.progress && !options_.progress(lines, reader_.share_read())) throw Cancelled();
  };
  const auto place_of = [&](std::int64_t line) -> std::uint64_t {
    const auto salt = hash_of(static_cast<std::int64_t>(order.seed));
    return order.shuffle ? hash_of(static_cast<std::int64_t>(salt + line)) : line;
  };

  RecordSorter by_key(order.memory_bytes);
  RecordSorter by_place(order.memory_bytes);
  std::int64_t keyless = 0;
  const std::size_t ids = chunk_ids(columns_.size());
  std::vector<ColumnIds> chunk;
  while (const std::size_t count = reader_.read(ids, chunk, ids)) {
    const std::span<const ColumnIds> wanted(chunk.data(), columns_.size());
    if (grouped) {
      const std::int64_t* key = chunk.back().ids.data();
      for_each_record(wanted, 1, [&](std::size_t sample, Words& record) {
        record[0] = lines + static_cast<std::int64_t>(sample);
        const std::int32_t keys = chunk.back().lengths[sample];
        // Hashed keys are positive, so a line without one stays alone.
        auto joined = static_cast<std::uint64_t>(keys > 0 ? 0 : ~record[0]);
        for (int i = 0; i < keys; ++i)
          joined = hash_of(static_cast<std::int64_t>(joined) ^ *key++) >> 1U;
        keyless += keys == 0;
        by_key.add(joined, record);
      });
    } else if (order.shuffle) {
      for_each_record(wanted, 0, [&](std::size_t sample, const Words& record) {
        by_place.add(place_of(lines + static_cast<std::int64_t>(sample)), record);
      });
    } else {
      sink(wanted);
    }
    lines += static_cast<std::int64_t>(count);
    report();
  }

  std::vector<std::string> notes = reader_.notes();
  std::vector<bool> once;
  if (grouped) {
    std::int64_t groups = 0;
    Grouper grouper(columns_.size(), [&](std::int64_t line, const Words& record) {
      by_place.add(place_of(line), record);
      if (++groups % 1024 == 0) report();
    });
    by_key.drain([&](std::uint64_t key, RecordSorter::Record line) { grouper.add(key, line); });
    grouper.end_group();
    once = kept_once(grouper, columns_, order, notes);
    if (keyless > 0) {
      notes.push_back(fmt::format("without a value of {}, and so a sample each: {}",
                                  in_quotes(order.group_by), internal::counted(keyless, "line")));
    }
  }
  Unpacker unpacker(columns_.size(), std::move(once), [&](std::span<const ColumnIds> samples) {
    sink(samples);
    report();
  });
  by_place.drain([&](std::uint64_t, RecordSorter::Record record) { unpacker.add(record); });
  unpacker.flush();
  return notes;
}

}  // namespace rowstow::profiler
