#pragma once

#include "native_terms.hpp"

namespace rowstow::internal {

/// What the `rows` and `host_rows` exchanges cost one table on one rank.
struct RowExchange {
  const Timing& timing;
  const MsPerByte& per_byte;
  const TableFacts& table;
  const TableLayout& layout;
  double domain_size;
  double domain_count;
  /// They share the relays' messages, and so their latency.
  double table_count;

  /// De-duplicating the rank's batch, pooling what arrives, and adding up the gradients.
  void add_source(const Split& split, Cost& cost) const;
  /// The wire between a shard and the ranks that ask it for rows.
  void add_owner(const Work& work, Cost& cost) const;

 private:
  /// Returns the requests that the rank is left to make.
  double add_relay(Cost& cost) const;
  double sort_ms(double ids, double distinct, double bags) const;
};

}  // namespace rowstow::internal
