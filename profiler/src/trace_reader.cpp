#include "rowstow/profiler/trace_reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "array_header.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"
#include "sample_source.hpp"

namespace rowstow {
namespace {

using profiler::Input;

TraceFormat infer_format(Input& input, const std::filesystem::path& path) {
  using enum TraceFormat;
  if (input.peek(profiler::kNpyMagic.size()).starts_with(profiler::kNpyMagic)) return kNpy;
  const std::filesystem::path last = internal::lower_case(path.extension().string());
  const bool packed = last == ".gz" || last == ".zst" || last == ".xz" || last == ".bz2";
  const std::string extension =
      internal::lower_case((packed ? path.stem() : path).extension().string());
  if (extension == ".npy") return kNpy;
  if (extension == ".i32" || extension == ".int32") return kInt32;
  if (extension == ".i64" || extension == ".int64") return kInt64;
  if (extension == ".u32" || extension == ".uint32") return kUint32;
  if (extension == ".u64" || extension == ".uint64") return kUint64;
  return kText;
}

void require_text(Input& input) {
  constexpr std::size_t kExamined = 4096;
  const std::string_view start = input.peek(kExamined).substr(0, kExamined);
  // Hive parts cells and ids with the codes 1 to 3; no text has the other control characters.
  const bool binary = std::ranges::any_of(
      start, [](unsigned char c) { return c == 0 || (c > 3 && c < '\t') || (c > '\r' && c < 26); });

  struct Foreign {
    std::string_view magic, name, hint;
  };
  constexpr Foreign kForeign[] = {
      {"PK\x03\x04", "a zip archive (or .npz, or .xlsx)", "unpack it, or export it as CSV or .npy"},
      {"PAR1\x15", "Parquet", "export its id columns as CSV or .npy"},
  };
  for (const Foreign& format : kForeign) {
    if (!start.starts_with(format.magic)) continue;
    throw InputError(fmt::format("{}: is {}, which is not supported", input.name(), format.name),
                     std::string(format.hint));
  }
  if (binary) {
    throw InputError(
        fmt::format("{}: is not text, and does not say how wide its ids are", input.name()),
        "give --format int32, int64, uint32 or uint64; save text as UTF-8");
  }
}

void refuse_idle_options(const TraceOptions& options, const std::string& file) {
  using enum TraceFormat;
  if (options.width != 1 && (options.format == kText || options.format == kNpy)) {
    throw InputError(fmt::format("{}: says its own width, so --width would have no effect", file),
                     "leave it out; for raw integers, give --format too");
  }
  if (options.format != kText && (options.separator || options.id_separator || options.header)) {
    throw InputError(
        fmt::format("{}: is not text, so separators and --header would have no effect", file),
        "leave them out, or give --format text");
  }
}

}  // namespace

struct TraceReader::State {
  Input input;
  std::unique_ptr<profiler::SampleSource> source;
};

TraceReader::TraceReader(const std::filesystem::path& path, const std::vector<TraceColumn>& columns,
                         const TraceOptions& options) {
  if (columns.empty()) throw InputError("no column of the trace was asked for");
  for (const TraceColumn& column : columns) {
    if (column.num_embeddings >= 1) continue;
    throw InputError(
        fmt::format("a table has {} rows; it needs at least 1", column.num_embeddings));
  }
  Input input = profiler::open_input(path, options.cancelled);
  TraceOptions settled = options;
  if (settled.format == TraceFormat::kAuto) settled.format = infer_format(input, path);
  const bool text = settled.format == TraceFormat::kText;
  if (text) {
    input = profiler::as_utf8(std::move(input));
    require_text(input);
  }
  if (!settled.shared) refuse_idle_options(settled, input.name());
  auto source = (text ? profiler::open_text : profiler::open_array)(input, columns, settled);
  state_ = std::make_unique<State>(State{std::move(input), std::move(source)});
}

TraceReader::TraceReader(TraceReader&&) noexcept = default;
TraceReader& TraceReader::operator=(TraceReader&&) noexcept = default;
TraceReader::~TraceReader() = default;

std::size_t TraceReader::read(std::size_t max_samples, std::vector<ColumnIds>& out,
                              std::size_t max_ids) {
  out.resize(state_->source->ranges.size());
  for (ColumnIds& column : out) {
    column.ids.clear();
    column.lengths.clear();
  }
  return state_->source->read(state_->input, max_samples, std::max<std::size_t>(1, max_ids), out);
}

std::optional<TracePlace> TraceReader::place() const {
  const std::optional<std::int64_t> offset = state_->input.offset();
  if (!offset) return std::nullopt;
  return TracePlace{*offset, state_->source->state()};
}

void TraceReader::go_to(const TracePlace& place) {
  if (!state_->input.offset() || place.state.empty()) {
    throw InputError(fmt::format("{}: cannot jump to that place", name()));
  }
  state_->input.seek(place.bytes);
  state_->source->restore(place.state);
}

const std::vector<std::string>& TraceReader::column_names() const { return state_->source->names; }

bool TraceReader::has_column(std::size_t index) const {
  return state_->source->ranges.at(index).size() > 0;
}
const std::string& TraceReader::name() const { return state_->input.name(); }
std::optional<double> TraceReader::share_read() const { return state_->input.share_read(); }
const std::vector<std::string>& TraceReader::notes() const { return state_->source->notes; }

}  // namespace rowstow
