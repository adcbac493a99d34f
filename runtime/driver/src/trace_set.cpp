#include "trace_set.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/profiler/internal/feature_columns.hpp"
#include "rowstow/runtime/internal/hash.hpp"

namespace rowstow::driver {
namespace {

using std::int64_t;
using std::uint64_t;

/// The reader's hints speak of a bare `--column`, which chooses the one column of a profile.
TraceReader open_reader(const Trace& trace, const std::vector<TraceColumn>& columns) {
  try {
    return {trace.path, columns, trace.options};
  } catch (const InputError& error) {
    const std::string& hint = error.hint();
    if (!hint.starts_with("choose")) throw;
    throw InputError(error.what(),
                     "give --trace FILE --column FEATURE=COLUMN, with a name or a position from 1" +
                         hint.substr(std::min(hint.find(": "), hint.size())));
  }
}

InputError unequal_lengths(const std::string& lengths) {
  return InputError("the traces differ in length: " + lengths,
                    "give each trace one line for each sample, with [] for a sample without ids");
}

/// Of evenly spaced pieces of a file's first bytes, which are all of them if they are few.
std::optional<uint64_t> hash_of_start(const std::filesystem::path& path, int64_t bytes,
                                      uint64_t hash) {
  constexpr int64_t kPieces = 256, kPieceBytes = 16 * kKiB;
  if (bytes <= 0) return std::nullopt;
  std::ifstream file(path, std::ios::binary);
  std::string piece(std::min(bytes, kPieceBytes), '\0');
  const int64_t last = bytes - std::ssize(piece);
  const int64_t stride = std::max(last / (kPieces - 1), kPieceBytes);
  for (int64_t start = 0;; start = std::min(start + stride, last)) {
    if (!file.seekg(start).read(piece.data(), std::ssize(piece))) return std::nullopt;
    hash = runtime::hash_of(piece.data(), piece.size(), hash);
    if (start == last) break;
  }
  // A last line without its break is another line once the file has grown.
  const int next = piece.back() == '\n' ? '\n' : file.get();
  return runtime::hash_of(&next, sizeof next, hash);
}

/// Of all that decides which ids a file's bytes give to which feature.
std::string way_of_reading(const TraceOptions& options, const std::vector<TraceColumn>& columns) {
  const std::string separator = options.separator.value_or('\0').text;
  std::string words =
      fmt::format("{} {} {} {} {} {}", static_cast<int>(options.format),
                  static_cast<int>(options.ids), separator, options.id_separator.value_or('\0'),
                  options.header ? static_cast<int>(*options.header) : -1, options.width);
  for (const TraceColumn& column : columns) {
    words += fmt::format("\n{} {}", column.name, column.raw_keys ? 0 : column.num_embeddings);
  }
  if (options.blank_lines == BlankLines::kSample) words += "\nblank samples";
  for (const std::string& value : options.no_id) words += "\nno id " + value;
  for (const ColumnOptions& column : options.columns) {
    words +=
        fmt::format("\n{} {} {} {}", column.column, column.ids ? static_cast<int>(*column.ids) : -1,
                    column.id_separator.value_or('\0'), fmt::join(column.no_id, " "));
  }
  return words;
}

}  // namespace

bool can_be_read_again(const Trace& trace) {
  std::error_code ignored;
  return trace.path != "-" &&
         (is_regular_file(trace.path, ignored) || is_directory(trace.path, ignored));
}

TraceSet::TraceSet(const Spec& spec, const std::vector<Trace>& traces) {
  const int64_t batch = batch_per_rank(spec);
  for (const Table& table : spec.tables) {
    for (const Feature& feature : features_of(table)) {
      features_.push_back({feature.name, feature.batch_size.value_or(batch) != batch});
    }
  }
  for (const Trace& trace : traces) open(spec, trace);
}

void TraceSet::open(const Spec& spec, const Trace& trace) {
  std::vector<TraceColumn> columns = profiler::columns_for(spec, trace.columns);
  TraceReader reader = open_reader(trace, columns);
  if (columns.size() == 1 && !reader.has_column(0) && trace.path != "-") {
    columns[0].name.clear();
    columns[0].required = true;
    reader = open_reader(trace, columns);
  }
  const int index = static_cast<int>(files_.size());
  for (std::size_t f = 0; f < features_.size(); ++f) {
    if (!reader.has_column(f)) continue;
    const auto refuse = [&](const char* problem, const char* hint) {
      return InputError(fmt::format("{}: feature {} {}", reader.name(), features_[f].name, problem),
                        hint);
    };
    if (has(f)) throw refuse("is in an earlier trace too", "give it once");
    if (features_[f].has_own_batch_size) {
      throw refuse("has its own batch size, so it cannot take one line of the trace per sample",
                   "leave its column out, and its ids are drawn");
    }
    features_[f].file = index;
  }
  if (std::ranges::count(features_, index, &TracedFeature::file) == 0) {
    throw InputError(fmt::format("{}: no column is named after a feature", reader.name()),
                     "pair them with --column FEATURE=COLUMN");
  }
  files_.push_back({trace, std::move(columns), std::move(reader)});
}

InputError TraceSet::lacking(const std::vector<std::string>& features) const {
  const std::string wanted = internal::lower_case(features.front());
  std::string nearest = "COLUMN";
  std::size_t least = std::max<std::size_t>(2, wanted.size() / 3) + 1;
  for (const File& file : files_) {
    for (const std::string& name : file.reader.column_names()) {
      const std::string lower = internal::lower_case(name);
      const bool taken = std::ranges::any_of(file.columns, [&](const TraceColumn& column) {
        return internal::lower_case(column.name) == lower;
      });
      const std::size_t distance =
          lower.find(wanted) != std::string::npos ? 1 : internal::edit_distance(lower, wanted);
      if (taken || distance >= least) continue;
      least = distance;
      nearest = name;
    }
  }
  return InputError(
      fmt::format("no trace has the ids of {}, and a run that saves does not make them up",
                  internal::listed(features)),
      fmt::format("name the column, as in --column {}={}; or train on random ids with "
                  "--draw-missing",
                  features.front(), nearest));
}

bool TraceSet::read(int64_t samples) {
  std::vector<std::size_t> counts;
  counts.reserve(files_.size());
  for (File& file : files_) counts.push_back(file.reader.read(samples, file.read));
  const auto [least, most] = std::ranges::minmax_element(counts);
  if (*least != *most) {
    throw unequal_lengths(fmt::format("{} has {}, and {} has more",
                                      files_[least - counts.begin()].reader.name(),
                                      internal::counted(position_.samples + *least, "sample"),
                                      files_[most - counts.begin()].reader.name()));
  }
  add_to_position(static_cast<int64_t>(*least));
  return *least > 0;
}

void TraceSet::add_to_position(int64_t samples) {
  for (std::size_t f = 0; f < features_.size(); ++f) {
    if (!has(f)) continue;
    const uint64_t seed = runtime::hash_of(features_[f].name);
    const int64_t* ids = column(f).ids.data();
    int64_t sample = position_.samples;
    for (const std::int32_t length : column(f).lengths) {
      const uint64_t hash =
          length > 0 ? runtime::hash_of(ids, Bytes{8} * length, seed + sample) : 0;
      position_.checksum += hash;
      if (sample++ < TracePosition::kHeadSamples) position_.head_checksum += hash;
      ids += length;
    }
  }
  position_.samples += samples;
}

void TraceSet::check_lengths() const {
  if (files_.size() < 2) return;
  std::vector<int64_t> lengths;
  std::vector<std::string> words;
  for (const File& file : files_) {
    if (!can_be_read_again(file.trace)) continue;
    TraceReader reader = open_reader(file.trace, file.columns);
    const std::optional<TracePlace> place = file.reader.place();
    if (place) reader.go_to(*place);
    int64_t length = place ? position_.samples : 0;
    try {
      std::vector<ColumnIds> ignored;
      while (const std::size_t count = reader.read(1 << 16, ignored, 1 << 16)) {
        length += static_cast<int64_t>(count);
      }
    } catch (const InputError&) {
      continue;  // the run will meet that line, and keep what it has trained by then
    }
    lengths.push_back(length);
    words.push_back(fmt::format("{} has {}", reader.name(), internal::counted(length, "sample")));
  }
  if (std::ranges::adjacent_find(lengths, std::not_equal_to()) == lengths.end()) return;
  throw unequal_lengths(internal::listed(words, words.size()));
}

std::vector<TracePlace> TraceSet::places() const {
  std::vector<TracePlace> places;
  for (const File& file : files_) {
    std::optional<TracePlace> place = file.reader.place();
    if (!place) return {};
    places.push_back(*std::move(place));
  }
  return places;
}

std::optional<uint64_t> TraceSet::fingerprint(const std::vector<TracePlace>& places) const {
  if (places.empty() || places.size() != this->places().size()) return std::nullopt;
  std::optional<uint64_t> hash = 0;
  for (std::size_t i = 0; hash && i < files_.size(); ++i) {
    std::string way = way_of_reading(files_[i].trace.options, files_[i].columns);
    for (const TracedFeature& feature : features_) way += '\n' + feature.name;
    hash = hash_of_start(files_[i].trace.path, places[i].bytes,
                         runtime::hash_of(way.data(), way.size(), *hash));
  }
  return hash;
}

void TraceSet::go_to(TracePosition position, const std::vector<TracePlace>& places) {
  for (std::size_t i = 0; i < files_.size(); ++i) files_[i].reader.go_to(places[i]);
  position_ = position;
}

std::optional<double> TraceSet::share_read() const {
  std::optional<double> most;
  for (const File& file : files_) most = std::max(most, file.reader.share_read());
  return most;
}

std::vector<std::string> TraceSet::notes() const {
  std::vector<std::string> notes;
  for (const File& file : files_) {
    notes.insert(notes.end(), file.reader.notes().begin(), file.reader.notes().end());
  }
  return notes;
}

}  // namespace rowstow::driver
