#include "rowstow/profiler/trace_reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"
#include "trace_files.hpp"

namespace rowstow {

struct TraceReader::State {
  std::vector<std::filesystem::path> files;
  std::vector<TraceColumn> columns;
  TraceOptions options;
  std::string name;
  std::vector<std::string> notes;
  profiler::FileOpener opener;
  std::size_t file = 0;
  profiler::Source source;

  /// Later files must have the first one's columns, and their ids are read in its way.
  void pin_columns() {
    for (std::size_t c = 0; c < columns.size(); ++c) {
      if (source->ranges[c].size() == 0) continue;
      if (source->names.empty() && !columns[c].required) columns[c].name.clear();  // the only one
      columns[c].required = true;
      if (source->readers[c].encoding != IdEncoding::kHex || columns[c].name.empty()) continue;
      options.columns.push_back({columns[c].name, IdEncoding::kHex});
    }
  }

  void open_next() {
    const profiler::Source before =
        std::exchange(source, opener.open(files[file + 1], columns, options));
    ++file;
    for (std::size_t c = 0; c < columns.size(); ++c) {
      const auto refuse = [&](const char* what, const char* hint) {
        return InputError(
            fmt::format("{}: column {} {} {}", files[file].string(),
                        profiler::in_quotes(columns[c].name), what, files[file - 1].string()),
            hint);
      };
      if (before->ranges[c].size() == 0 && source->ranges[c].size() > 0) {
        throw refuse("is missing from", "give files that have the same columns");
      }
      const auto is_hex = [&](const profiler::Source& of) {
        return of->readers[c].encoding == IdEncoding::kHex;
      };
      if (columns[c].required && is_hex(before) != is_hex(source)) {
        throw refuse("is hexadecimal in only one of this file and", "say which with --ids");
      }
      const auto heading = [&](const profiler::Source& of) {
        const std::size_t at = of->ranges[c].begin;
        return at < of->names.size() ? internal::lower_case(of->names[at]) : "";
      };
      if (columns[c].required && !heading(before).empty() && !heading(source).empty() &&
          heading(before) != heading(source)) {
        throw refuse("has another heading in", "choose columns by their names");
      }
    }
  }
};

TraceReader::TraceReader(const std::filesystem::path& path, const std::vector<TraceColumn>& columns,
                         const TraceOptions& options)
    : TraceReader(std::vector{path}, columns, options) {}

TraceReader::TraceReader(const std::vector<std::filesystem::path>& paths,
                         const std::vector<TraceColumn>& columns, const TraceOptions& options)
    : state_(std::make_unique<State>(State{trace_files(paths), columns, options})) {
  if (paths.empty()) throw InputError("no trace was named");
  if (columns.empty()) throw InputError("no column of the trace was asked for");
  for (const TraceColumn& column : columns) {
    if (column.raw_keys || column.num_embeddings >= 1) continue;
    throw InputError(
        fmt::format("a table has {} rows; it needs at least 1", column.num_embeddings));
  }
  State& state = *state_;
  state.name = internal::source_name(paths.front());
  if (paths.size() > 1) state.name += fmt::format(" and {} more", paths.size() - 1);
  state.source = state.opener.open(state.files.front(), columns, options);
  state.notes = state.source->notes;
  if (state.files.size() == 1) return;
  state.notes.push_back(fmt::format("{} files are read in turn, from {} to {}", state.files.size(),
                                    state.files.front().string(), state.files.back().string()));
  state.pin_columns();
}

TraceReader::TraceReader(TraceReader&&) noexcept = default;
TraceReader& TraceReader::operator=(TraceReader&&) noexcept = default;
TraceReader::~TraceReader() = default;

std::size_t TraceReader::read(std::size_t max_samples, std::vector<ColumnIds>& out,
                              std::size_t max_ids) {
  State& state = *state_;
  out.resize(state.columns.size());
  for (ColumnIds& column : out) {
    column.ids.clear();
    column.lengths.clear();
  }
  std::size_t samples = 0;
  for (std::size_t ids = 0; samples < max_samples && (samples == 0 || ids < max_ids);) {
    const std::size_t count =
        state.source->read(max_samples - samples, std::max<std::size_t>(1, max_ids - ids), out);
    if (count == 0 && state.file + 1 == state.files.size()) break;
    if (count == 0) state.open_next();
    samples += count;
    ids = 0;
    for (const ColumnIds& column : out) ids += std::max(samples, column.ids.size());
  }
  return samples;
}

std::optional<TracePlace> TraceReader::place() const {
  return state_->files.size() == 1 ? state_->source->place() : std::nullopt;
}

void TraceReader::go_to(const TracePlace& place) {
  if (!this->place() || place.state.empty()) {
    throw InputError(fmt::format("{}: cannot jump to that place", name()));
  }
  state_->source->go_to(place);
}

const std::vector<std::string>& TraceReader::column_names() const { return state_->source->names; }

bool TraceReader::has_column(std::size_t index) const {
  return state_->source->ranges.at(index).size() > 0;
}
const std::string& TraceReader::name() const { return state_->name; }

std::optional<double> TraceReader::share_read() const {
  const std::optional<double> of_file = state_->source->share_read();
  if (state_->files.size() == 1) return of_file;
  return (static_cast<double>(state_->file) + of_file.value_or(0)) /
         static_cast<double>(state_->files.size());
}

const std::vector<std::string>& TraceReader::notes() const { return state_->notes; }

}  // namespace rowstow
