#pragma once

#include "export/draft.hpp"
#include "rowstow/runtime/internal/export_format.hpp"

namespace rowstow::runtime {

/// Is called often with the share that is done, and may throw.
using Tick = std::function<void(double)>;
/// Throws Cancelled if `progress` asks for that.
Tick tick_of(const ExportProgress& progress);

/// One export's file, whose tensors are written one at a time, in any order.
class ExportWriter {
 public:
  /// `info` gives the step and the base; without an id, that is a hash of the whole file.
  ExportWriter(const Draft& draft, std::vector<TensorEntry> tensors, ExportInfo info, Tick tick);

  const TensorEntry& tensor(const std::string& name) const { return tensors_.at(name); }
  void tick() const { tick_(done_ / static_cast<double>(std::max<Bytes>(end_, 1))); }
  /// Commits the draft.
  ExportInfo finish();

 private:
  friend class TensorWriter;
  friend class Scatter;

  std::string header(const std::string& id) const;
  /// `share` is how much of these bytes' work it does.
  void write(const void* data, Bytes bytes, Bytes offset, double share);

  const Draft& draft_;
  std::map<std::string, TensorEntry> tensors_;
  std::map<std::string, std::uint64_t> checksums_;
  ExportInfo info_;
  Tick tick_;
  File file_;
  Bytes header_bytes_ = 0, end_ = 0, unsynced_ = 0;
  double done_ = 0;
};

/// Writes a tensor's rows in order.
class TensorWriter {
 public:
  TensorWriter(ExportWriter& file, const std::string& name, double share = 1);

  /// Room for the next row, until the next call.
  std::byte* next();
  void add(const void* row);
  /// To a vector of I32 or I64.
  void add_integer(std::int64_t value) { add(&value); }
  void finish();

 private:
  void flush();

  ExportWriter& file_;
  const TensorEntry& tensor_;
  double share_;
  TensorChecksum checksum_;
  std::vector<std::byte> buffer_;
  std::int64_t written_ = 0, waiting_ = 0;
};

/// Writes a tensor whose rows come in any order, each once, in bounded memory and with large
/// writes. The tensor is cut into *windows* that fit in memory. Rows are first appended to their
/// window's part of the file, with their indices behind the file's end; then each window is read,
/// put in order and written again.
class Scatter {
 public:
  Scatter(ExportWriter& file, const std::string& name, Bytes memory);

  /// Room for this row, until the next call.
  std::byte* place(std::int64_t row);
  void finish();

 private:
  struct Window {
    std::int64_t written = 0, waiting = 0;
  };
  void flush(std::int64_t window);
  void gather(std::int64_t first, std::int64_t rows);

  ExportWriter& file_;
  const TensorEntry& tensor_;
  std::int64_t window_rows_;
  /// None if the tensor is one window, which then never leaves `rows_`.
  std::vector<Window> windows_;
  /// Each window has room for this many in the two buffers.
  std::int64_t most_waiting_ = 0;
  std::vector<std::byte> rows_;
  std::vector<std::uint32_t> indices_;
};

}  // namespace rowstow::runtime
