#pragma once

#include <array>

#include "rowstow/spec/topology.hpp"

namespace rowstow::internal {

struct BandwidthField {
  const char* key;
  BytesPerSecond Bandwidths::*rate;
};

inline constexpr std::array<BandwidthField, 5> kBandwidthFields{{
    {"hbm_bandwidth", &Bandwidths::hbm},
    {"host_link_bandwidth", &Bandwidths::host_link},
    {"intra_host_bandwidth", &Bandwidths::intra_host},
    {"inter_host_bandwidth", &Bandwidths::inter_host},
    {"ddr_bandwidth", &Bandwidths::ddr},
}};

}  // namespace rowstow::internal
