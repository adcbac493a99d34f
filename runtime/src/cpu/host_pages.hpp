#pragma once

#include "rowstow/spec/units.hpp"

namespace rowstow::cpu {

/// Zeros that take no memory until they are touched, in huge pages if they are many. Null if the
/// host has too little.
void* map_pages(Bytes bytes);
void unmap_pages(void* data, Bytes bytes) noexcept;

/// Readies mapped pages for pinning: keeps them out of forked children, asks for them on a NUMA
/// node unless that is negative, and faults them in on all cores.
void populate_pages(void* data, Bytes bytes, int node);

}  // namespace rowstow::cpu
