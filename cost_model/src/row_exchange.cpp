#include "row_exchange.hpp"

#include "models.hpp"

namespace rowstow::internal {

double RowExchange::sort_ms(double ids, double distinct, double bags) const {
  // Keys are too wide to sort as they are, so a hash set numbers them: a cell is cleared and taken.
  const double numbering = table.hashed ? 2 * kSectorBytes : 0;
  return timing.shard_us * kMsPerMicrosecond +
         per_byte.memory * ((timing.routed_id_bytes + timing.sorted_id_bytes + numbering) * ids +
                            timing.sorted_row_bytes * distinct + timing.bag_bytes * bags);
}

void RowExchange::add_source(const Split& split, Cost& cost) const {
  const RowFormat& format = layout.row_format();
  const auto width = static_cast<std::int64_t>(table.width);
  const double ids = table.traffic.ids_per_rank();
  const double distinct = layout.distinct().of_rank;
  const double outputs = ids * table.sequence_share + table.pooled_bags;
  const double row_bytes = in_sectors(format.row_bytes(width));
  const double output_bytes = in_sectors(table.width * table.output_bytes);
  const bool relayed = layout.exchange_of(split) == Exchange::kHostRows;
  const double requests = relayed ? add_relay(cost) : distinct;

  cost[TimeTerm::kInput] +=
      sort_ms(ids, distinct, static_cast<double>(layout.bags())) +
      per_byte.memory * split.column_parts *
          (timing.routed_id_bytes * requests + timing.bag_bytes * split.row_parts);
  cost[TimeTerm::kForwardComms] += per_byte.memory * timing.merge * 2 * distinct * row_bytes;
  cost[TimeTerm::kLookup] =
      per_byte.memory * lookup_bytes(timing, ids, distinct, row_bytes, outputs * output_bytes);
  if (!table.trained()) return;
  const double pass = gradient_pass_bytes(timing, ids, std::min(outputs, ids), output_bytes);
  cost[TimeTerm::kUpdate] =
      per_byte.memory *
      (pass + timing.output * distinct * in_sectors(format.gradient_bytes(width)) +
       (table.weighted ? pass + timing.repeat_read * ids * row_bytes : 0));
}

double RowExchange::add_relay(Cost& cost) const {
  const RowFormat& format = layout.row_format();
  const auto width = static_cast<std::int64_t>(table.width);
  const DistinctIds& distinct = layout.distinct();
  // Averaged over the domains, this share of a rank's ids have their rows in another.
  const double far = 1 - 1 / domain_count;
  const double gathered = far * distinct.of_rank;
  const double merged = far * distinct.of_domain / domain_size;
  const double requests = distinct.of_rank - gathered + merged;
  const double peers = domain_size - 1;
  const double latency =
      (timing.collective_us + timing.message_us * peers) * kMsPerMicrosecond / table_count;
  const double list_bytes =
      kIdBytes + static_cast<double>(layout.relay_capacity()) * (kIdBytes + format.count_bytes());
  cost[TimeTerm::kInput] += latency + per_byte.in_domain * peers * list_bytes +
                            sort_ms(distinct.of_rank, requests, domain_size);
  const auto pass_ms = [&](double bytes) {
    return latency + per_byte.in_domain * gathered * peers / domain_size * bytes +
           per_byte.memory * timing.merge * (distinct.of_rank + requests) * in_sectors(bytes);
  };
  cost[TimeTerm::kForwardComms] += pass_ms(format.row_bytes(width));
  if (table.trained()) cost[TimeTerm::kBackwardComms] += pass_ms(format.gradient_bytes(width));
  return requests;
}

void RowExchange::add_owner(const Work& work, Cost& cost) const {
  const RowFormat& format = layout.row_format();
  const auto [per_near_rank, per_far_domain] = work.requests;
  // For one byte of every request.
  const double ms = (domain_size - 1) * per_near_rank * per_byte.in_domain +
                    (domain_count - 1) * per_far_domain * per_byte.across_domains;
  cost[TimeTerm::kInput] +=
      ms * (layout.id_bytes() + format.count_bytes()) + per_byte.all_peers * kOffsetBytes;
  cost[TimeTerm::kForwardComms] = ms * work.wire_row_bytes;
  cost[TimeTerm::kBackwardComms] = ms * work.wire_gradient_bytes;
}

}  // namespace rowstow::internal
