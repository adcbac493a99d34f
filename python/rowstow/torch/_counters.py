"""What one rank has done since its tables were made."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class TableCounters:
    """Of this rank's shards of one table."""

    lookups: int
    unique_lookups: int
    misses: int
    evictions: int
    overflows: int
    bytes_from_host: int
    bytes_to_host: int
    shared_lookups: int
    reassigned_rows: int
    rejected_values: int
    admitted_keys: int
    evicted_keys: int
    rowless_keys: int


@dataclass(frozen=True)
class Counters:
    batches: int
    oversize_batches: int
    prepended_batches: int
    side_bytes: int
    skipped_steps: int
    spilled_batches: int
    bytes_sent: int
    bytes_sent_across_hosts: int
    tables: dict[str, TableCounters]
