#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace rowstow {

/// Raw integers are little-endian. All but the last two may be compressed, and those two need the
/// Python package.
enum class TraceFormat {
  kAuto,
  kText,
  kNpy,
  kInt32,
  kInt64,
  kUint32,
  kUint64,
  kInt8,
  kInt16,
  kUint8,
  kUint16,
  kJsonLines,
  kParquet,
  kXlsx
};

/// How an id becomes a row. A hashed table gets the 64 bits themselves, with no range or modulo.
enum class IdEncoding {
  /// `kHex` for a text column of hexadecimal hashes, as in Criteo's logs; otherwise `kIndex`.
  kAuto,
  /// The id is the row; one outside the table is an error.
  kIndex,
  /// A whole number, modulo the table's rows.
  kModulo,
  /// A hexadecimal number, modulo the table's rows.
  kHex,
  /// Any text: its XXH3 hash, modulo the table's rows.
  kHash,
};

/// What a blank line of text is. `kAuto` refuses one where it could be an empty cell.
enum class BlankLines { kAuto, kSkip, kSample };

/// One character, or several.
struct Separator {
  Separator(char letter) : text(1, letter) {}                   // NOLINT(*-explicit-*)
  Separator(std::string letters) : text(std::move(letters)) {}  // NOLINT(*-explicit-*)

  std::string text;
};

/// Overrides TraceOptions for one column.
struct ColumnOptions {
  /// As in TraceColumn, or the name of its feature.
  std::string column;
  std::optional<IdEncoding> ids;
  std::optional<char> id_separator;
  /// Beside those of all columns.
  std::vector<std::string> no_id;
};

/// Whatever is left unset is told from the file's name and first lines.
struct TraceOptions {
  TraceFormat format = TraceFormat::kAuto;
  IdEncoding ids = IdEncoding::kAuto;
  /// Between columns; '\n' says that each line is one cell.
  std::optional<Separator> separator;
  /// Between the ids of one cell; '\n' says that each cell is one id.
  std::optional<char> id_separator;
  std::optional<bool> header;
  /// Values per sample in a raw file.
  std::int64_t width = 1;
  /// An option that the trace's format has no use for is refused, unless other traces share it.
  bool shared = false;
  /// If set, is asked with each block and while a pipe is silent. Reading then throws Cancelled.
  std::function<bool()> cancelled;
  /// Values that stand for no id, such as "-1".
  std::vector<std::string> no_id;
  std::vector<ColumnOptions> columns;
  BlankLines blank_lines = BlankLines::kAuto;
  /// False if only the stream of ids matters, so that no blank line is ambiguous.
  bool counts_samples = true;
  /// Of a workbook that has several.
  std::string worksheet;
};

/// Where a reader stands in a file, between two samples.
struct TracePlace {
  std::int64_t bytes = 0;
  /// What the reader has learnt on the way, such as the line's number.
  std::vector<std::int64_t> state;
};

struct TraceColumn {
  /// A name in the header, a position counted from 1, or a range of positions that together hold
  /// a sample's ids ("3-7", or "3-" to the line's end). Empty for the trace's only column.
  std::string name;
  /// Rows of the table that the ids address.
  std::int64_t num_embeddings = 0;
  /// If false, the name is sought only in the header, and a missing column holds no ids.
  bool required = true;
  /// Another name for it in ColumnOptions.
  std::string feature;
  /// Each cell is hashed whole, whatever the options say.
  bool is_key = false;
  /// The table is hashed, so ids are any 64-bit keys, and `num_embeddings` is not read.
  bool raw_keys = false;
};

/// One column of some samples: `lengths[s]` consecutive `ids` belong to sample s.
struct ColumnIds {
  std::vector<std::int64_t> ids;
  std::vector<std::int32_t> lengths;
};

/// The paths, with each folder replaced by the files under it, by name and with numbers in order.
/// Names that start with "." or "_" are left out. Throws InputError.
std::vector<std::filesystem::path> trace_files(const std::vector<std::filesystem::path>& paths);

/// Streams a trace in bounded memory. A sample is a line of text or a row of an array. Bad input
/// throws InputError with the file, the line or sample, the value and the rule.
class TraceReader {
 public:
  static constexpr std::size_t kMaxLineBytes = std::size_t{1} << 20;
  static constexpr std::size_t kMaxColumns = 100'000;

  /// The path "-" is standard input.
  TraceReader(const std::filesystem::path& path, const std::vector<TraceColumn>& columns,
              const TraceOptions& options = {});
  /// One trace in several files or folders, which all have the same columns.
  TraceReader(const std::vector<std::filesystem::path>& paths,
              const std::vector<TraceColumn>& columns, const TraceOptions& options = {});
  TraceReader(TraceReader&&) noexcept;
  TraceReader& operator=(TraceReader&&) noexcept;
  ~TraceReader();

  /// Replaces `out` with the next samples, one entry for each column, and returns their number:
  /// `max_samples`, unless the trace ends or about `max_ids` ids are read first. 0 at the end.
  std::size_t read(std::size_t max_samples, std::vector<ColumnIds>& out,
                   std::size_t max_ids = std::numeric_limits<std::size_t>::max());

  /// Absent unless the trace is one file that needs neither inflating nor converting.
  std::optional<TracePlace> place() const;
  /// Jumps to the place of a reader with the same columns and options, in a file that is the same
  /// up to there. This reader must have places too.
  void go_to(const TracePlace& place);

  /// The names in the header, if there is one.
  const std::vector<std::string>& column_names() const;
  /// Whether the trace has the column at this index of the constructor's list.
  bool has_column(std::size_t index) const;
  /// The path, or "stdin".
  const std::string& name() const;
  /// The share of the file read so far; absent for a pipe.
  std::optional<double> share_read() const;
  /// What was inferred about the file that its owner should know, one line each.
  const std::vector<std::string>& notes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace rowstow
