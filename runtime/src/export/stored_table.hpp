#pragma once

// Joins the pieces of tables, from a checkpoint or from the ranks of a runtime, into one export.

#include "export/export_writer.hpp"
#include "rowstow/spec/table.hpp"

namespace rowstow::runtime {

/// Gives a row's bytes, which are valid until the next call. Rows are asked for in rising order.
using PieceReader = std::function<const void*(std::int64_t row)>;

/// A rectangle of a table, or a stretch of a list.
struct Piece {
  Extent offset, size;
  std::function<PieceReader()> open;
};
/// In the order of their rows.
using Pieces = std::vector<Piece>;

/// An id of a pruned table, and its new row.
struct Remapped {
  std::int64_t id, row;
};

struct StoredTable {
  std::string name;
  /// Of the pieces together.
  Extent size;
  DataType data_type = DataType::kFp32;
  /// Of the stored rows, if they have no keys.
  RowOrder row_order = RowOrder::kIdentity;
  Pieces weights;

  /// A hashed table's rows have keys, and so have all rows of a delta: their ids, or the numbers of
  /// physical rows. A row that is to be left out reads as null.
  Pieces keys;
  bool hashed = false;
  /// Of a delta: keys.
  Pieces evicted;

  std::optional<Pruning> pruning;
  std::int64_t ids = 0;
  /// By position, the index of the id's row in its bucket; in a delta, a list of Remapped.
  Pieces map;
};

struct JoinOptions {
  /// What an error calls the tables' origin; may be empty.
  std::string source;
  std::optional<ExportType> data_type;
  Bytes buffer_bytes = CheckpointExportOptions().buffer_bytes;
  /// As for ExportWriter. With a base, the export is a delta.
  ExportInfo info;
  Tick tick;
};

/// Beside the buffer, it takes memory for the keys of one table.
ExportInfo join_tables(const std::vector<StoredTable>& tables, const Draft& draft,
                       const JoinOptions& options);

}  // namespace rowstow::runtime
