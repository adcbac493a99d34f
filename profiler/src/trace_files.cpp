#include "trace_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "array_header.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace profiler {
namespace {

namespace fs = std::filesystem;

/// In lower case, and without that of a compression.
std::string ending_of(const fs::path& path) {
  const std::string last = internal::lower_case(path.extension().string());
  const bool packed = last == ".gz" || last == ".zst" || last == ".xz" || last == ".bz2";
  return packed ? internal::lower_case(path.stem().extension().string()) : last;
}

TraceFormat infer_format(Input& input, const fs::path& path) {
  using enum TraceFormat;
  static const std::map<std::string, TraceFormat> kByEnding{
      {".npy", kNpy},        {".i8", kInt8},          {".int8", kInt8},
      {".i16", kInt16},      {".int16", kInt16},      {".i32", kInt32},
      {".int32", kInt32},    {".i64", kInt64},        {".int64", kInt64},
      {".u8", kUint8},       {".uint8", kUint8},      {".u16", kUint16},
      {".uint16", kUint16},  {".u32", kUint32},       {".uint32", kUint32},
      {".u64", kUint64},     {".uint64", kUint64},    {".jsonl", kJsonLines},
      {".json", kJsonLines}, {".ndjson", kJsonLines}, {".parquet", kParquet},
      {".pq", kParquet},     {".xlsx", kXlsx}};
  const std::string_view start = input.peek(kNpyMagic.size());
  if (start.starts_with(kNpyMagic)) return kNpy;
  if (const auto named = kByEnding.find(ending_of(path)); named != kByEnding.end())
    return named->second;
  if (start.starts_with("PAR1\x15")) return kParquet;
  return start.starts_with("{\"") ? kJsonLines : kText;
}

void require_text(Input& input) {
  constexpr std::size_t kExamined = 4096;
  const std::string_view start = input.peek(kExamined).substr(0, kExamined);
  if (start.starts_with("PK\x03\x04")) {
    throw InputError(
        fmt::format("{}: is a zip archive (or .npz), which is not supported", input.name()),
        "unpack it; for a workbook, give --format xlsx");
  }
  // Hive parts cells and ids with the codes 1 to 3; no text has the other control characters.
  const bool binary = std::ranges::any_of(
      start, [](unsigned char c) { return c == 0 || (c > 3 && c < '\t') || (c > '\r' && c < 26); });
  if (binary) {
    throw InputError(
        fmt::format("{}: is not text, and does not say how wide its ids are", input.name()),
        "give the --format that wrote it: int8, int16, int32 or int64, or one of these as uint; "
        "save text as UTF-8");
  }
}

void refuse_idle_options(const TraceOptions& options, const std::string& file) {
  using enum TraceFormat;
  const TraceFormat format = options.format;
  const bool has_text =
      format == kText || format == kXlsx || format == kParquet || format == kJsonLines;
  const bool splits_cells =
      options.id_separator || std::ranges::any_of(options.columns, [](const ColumnOptions& column) {
        return column.id_separator.has_value();
      });
  const auto refuse = [&](bool idle, const char* option) {
    if (!idle) return;
    throw InputError(fmt::format("{}: in its format, {} would have no effect", file, option),
                     "leave it out, or give the right --format");
  };
  refuse(options.width != 1 && (has_text || format == kNpy), "--width");
  refuse(options.separator && format != kText, "--separator");
  refuse(options.blank_lines != BlankLines::kAuto && format != kText, "--blank-lines");
  refuse(options.header && format != kText && format != kXlsx, "--header");
  refuse(splits_cells && !has_text, "--id-separator");
  refuse(!options.worksheet.empty() && format != kXlsx, "--worksheet");
}

/// Spark and Hadoop keep their markers and checksums under such names.
bool is_hidden(const fs::path& path) {
  const std::string name = path.filename();
  return name.starts_with('.') || name.starts_with('_');
}

/// Such a table keeps the files that it has replaced, and only its log tells which they are.
void refuse_versioned_table(const fs::path& entry) {
  if (entry.filename() != "_delta_log" && entry.filename() != ".hoodie") return;
  throw InputError(fmt::format("{}: is a Delta Lake or Hudi table, whose files may hold old rows",
                               entry.parent_path().string()),
                   "export the table as plain Parquet");
}

std::vector<fs::path> files_under(const fs::path& folder) {
  std::vector<fs::path> files;
  try {
    for (fs::recursive_directory_iterator entry(folder,
                                                fs::directory_options::follow_directory_symlink);
         entry != end(entry); ++entry) {
      if (is_hidden(*entry)) {
        refuse_versioned_table(*entry);
        entry.disable_recursion_pending();
      } else if (!entry->is_directory()) {
        files.push_back(*entry);
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw InputError(fmt::format("{}: cannot list: {}", folder.string(), error.code().message()));
  }
  if (files.empty()) throw InputError(folder.string() + ": the folder holds no file");
  // By the value of their numbers, so that day_2 comes before day_10.
  std::ranges::sort(files, [](const fs::path& a, const fs::path& b) {
    return strverscmp(a.c_str(), b.c_str()) < 0;
  });
  const auto kind = [](const fs::path& path) {
    std::string ending = ending_of(path);
    return ending.find_first_not_of(".0123456789") == ending.npos ? "" : ending;
  };
  const auto odd = std::ranges::adjacent_find(files, std::not_equal_to(), kind);
  if (odd == files.end()) return files;
  throw InputError(
      fmt::format("{}: holds files of different kinds, such as {} and {}", folder.string(),
                  odd[0].filename().string(), odd[1].filename().string()),
      "name the trace's files, or move the others out");
}

}  // namespace

internal::Converter& FileOpener::converter_for(const fs::path& path, const TraceOptions& options) {
  const char* const format = options.format == TraceFormat::kXlsx ? "a workbook" : "Parquet";
  if (std::error_code ignored; path == "-" || !is_regular_file(path, ignored)) {
    throw InputError(fmt::format("{}: is {}, which cannot be read from a pipe",
                                 internal::source_name(path), format),
                     "name the file");
  }
  if (!converter_)
    converter_ = std::make_unique<internal::Converter>(path, format, options.cancelled);
  converter_->turn_to(path);
  return *converter_;
}

Source FileOpener::open(const fs::path& path, const std::vector<TraceColumn>& columns,
                        TraceOptions options) {
  using enum TraceFormat;
  const bool first = std::exchange(first_, false);
  Input input = open_input(path, options.cancelled);
  if (options.format == kAuto) options.format = infer_format(input, path);
  if (options.format == kText || options.format == kJsonLines) input = as_utf8(std::move(input));
  if (options.format == kText) require_text(input);
  if (!options.shared) refuse_idle_options(options, input.name());
  switch (options.format) {
    case kText: return open_text(std::move(input), columns, options);
    case kJsonLines: return open_json_lines(std::move(input), columns, options, first);
    case kParquet: return open_parquet(converter_for(path, options), path, columns, options);
    case kXlsx:
      options.separator = ',';
      return open_text(open_worksheet(converter_for(path, options), path, options.worksheet),
                       columns, options);
    default: return open_array(std::move(input), columns, options);
  }
}

}  // namespace profiler

std::vector<std::filesystem::path> trace_files(const std::vector<std::filesystem::path>& paths) {
  std::vector<std::filesystem::path> files;
  for (const std::filesystem::path& path : paths) {
    std::error_code ignored;
    const bool folder = path != "-" && is_directory(path, ignored);
    for (auto& file : folder ? profiler::files_under(path) : std::vector{path}) {
      files.push_back(std::move(file));
    }
  }
  return files;
}

}  // namespace rowstow
