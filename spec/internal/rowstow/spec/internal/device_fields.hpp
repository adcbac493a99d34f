#pragma once

#include <array>

#include "rowstow/spec/topology.hpp"

namespace rowstow::internal {

inline constexpr int kDefaultLocalWorldSize = 8;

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

struct TimingField {
  const char* key;
  double Timing::*coefficient;
};

/// Those in which times are linear.
inline constexpr std::array<TimingField, 29> kTimingFields{{
    {"step_us", &Timing::step_us},
    {"shard_us", &Timing::shard_us},
    {"collective_us", &Timing::collective_us},
    {"message_us", &Timing::message_us},
    {"network_us", &Timing::network_us},
    {"routed_id_bytes", &Timing::routed_id_bytes},
    {"bag_bytes", &Timing::bag_bytes},
    {"sorted_id_bytes", &Timing::sorted_id_bytes},
    {"sorted_row_bytes", &Timing::sorted_row_bytes},
    {"lookup_id_bytes", &Timing::lookup_id_bytes},
    {"gradient_id_bytes", &Timing::gradient_id_bytes},
    {"updated_row_bytes", &Timing::updated_row_bytes},
    {"rowwise_bytes", &Timing::rowwise_bytes},
    {"rounding_bytes", &Timing::rounding_bytes},
    {"cached_id_bytes", &Timing::cached_id_bytes},
    {"probe_bytes", &Timing::probe_bytes},
    {"miss_bytes", &Timing::miss_bytes},
    {"first_read", &Timing::first_read},
    {"repeat_read", &Timing::repeat_read},
    {"output", &Timing::output},
    {"gradient", &Timing::gradient},
    {"repeat_gradient", &Timing::repeat_gradient},
    {"update", &Timing::update},
    {"merge", &Timing::merge},
    {"host_read", &Timing::host_read},
    {"host_repeat", &Timing::host_repeat},
    {"host_write", &Timing::host_write},
    {"wire", &Timing::wire},
    {"network_wire", &Timing::network_wire},
}};

inline constexpr std::array<TimingField, 3> kSlowdownFields{{
    {"on_chip_bytes", &Timing::on_chip_bytes},
    {"on_chip_saving", &Timing::on_chip_saving},
    {"crowding", &Timing::crowding},
}};

inline constexpr std::array<TimingField, 3> kDenseFields{{
    {"dense_efficiency", &Timing::dense_efficiency},
    {"dense_us", &Timing::dense_us},
    {"dense_overlap", &Timing::dense_overlap},
}};

}  // namespace rowstow::internal
