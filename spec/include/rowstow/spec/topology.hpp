#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "rowstow/spec/enums.hpp"
#include "rowstow/spec/timing.hpp"
#include "rowstow/spec/units.hpp"

namespace rowstow {

/// Memory that tables may not use: `bytes`, or a `share` of the whole.
struct Reserve {
  Bytes bytes = 0;
  double share = 0;

  Bytes of(Bytes whole) const;
  bool operator==(const Reserve&) const = default;
};

inline constexpr Reserve kDefaultReservedDdr{.share = 0.05};

/// Achievable rates per device, in one direction.
struct Bandwidths {
  BytesPerSecond hbm = 0;
  BytesPerSecond host_link = 0;
  BytesPerSecond intra_host = 0;
  BytesPerSecond inter_host = 0;
  /// Host memory as a CPU rank sees it; the default is TorchRec's.
  BytesPerSecond ddr = 51.0 * kGiB;

  bool operator==(const Bandwidths&) const = default;
};

/// Figures in which some ranks differ from the rest.
struct DeviceOverride {
  std::vector<int> ranks;
  std::optional<Bytes> hbm;
  std::optional<Reserve> reserved_hbm;
  std::optional<Bytes> ddr_per_rank;
  /// A rate of 0 keeps the topology's.
  Bandwidths bandwidth{.ddr = 0};

  bool operator==(const DeviceOverride&) const = default;
};

/// Ranks are numbered host by host. A *host*'s ranks share its memory. A link *domain*'s ranks
/// reach each other at the `intra_host` rate, so it bounds the table_row_wise and table_column_wise
/// types and each column block of a grid. A domain is one host, or several that NVLink joins.
struct Topology {
  int world_size = 1;
  int local_world_size = 1;
  /// The preset that the figures came from, if any.
  std::string hardware;
  ComputeDevice compute_device = ComputeDevice::kCuda;
  Bytes hbm = 0;
  /// For the dense model, the CUDA context and NCCL.
  Reserve reserved_hbm{.share = 0.15};
  /// Host memory is one pool per host or a fixed share per rank: set exactly one.
  std::optional<Bytes> ddr_per_host;
  std::optional<Bytes> ddr_per_rank;
  Bandwidths bandwidth;
  std::vector<DeviceOverride> devices;
  std::optional<double> price_per_device_hour;
  Timing timing;
  /// If the cluster is only part of a host, the devices in a whole one; else 0.
  int full_host_size = 0;
  /// The most devices that the `intra_host` link joins, if more than a host's; else 0.
  int nvlink_domain_size = 0;
  /// Of each host, for the system and the data loaders. If absent, `kDefaultReservedDdr` of
  /// `ddr_per_host`, and nothing of `ddr_per_rank`.
  std::optional<Reserve> reserved_ddr;
  /// One device's nominal rate for dense 16-bit matrix products; 0 if it is not known.
  double peak_flops = 0;

  int host_count() const { return world_size / local_world_size; }
  int host_of(int rank) const { return rank / local_world_size; }
  /// The devices that one host can take.
  int host_capacity() const { return std::max(full_host_size, local_world_size); }

  /// Domains are equal and hold whole hosts, so 128 devices in racks of 72 are two domains of 64.
  int domain_size() const {
    int size = std::min(nvlink_domain_size, world_size) / local_world_size * local_world_size;
    while (size > local_world_size && world_size % size != 0) size -= local_world_size;
    return std::max(size, local_world_size);
  }
  int domain_count() const { return world_size / domain_size(); }
  int domain_of(int rank) const { return rank / domain_size(); }

  bool operator==(const Topology&) const = default;
};

/// One rank's figures, with overrides applied.
struct DeviceFigures {
  Bytes hbm = 0;
  Reserve reserved_hbm;
  /// Absent where host memory is a pool.
  std::optional<Bytes> ddr;
  Bandwidths bandwidth;
};

DeviceFigures device_figures(const Topology& topology, int rank);

/// Host memory that tables may use, after the reserve: this rank's own, or its host's pool.
Bytes usable_ddr(const Topology& topology, int rank);

/// A cluster of a hardware preset, given by name or file. Throws InputError.
Topology make_topology(const std::string& hardware, int world_size);

/// The devices in a host of this built-in preset, or else in a spec that gives no number.
int default_host_size(const std::string& hardware);

/// The names of the built-in presets.
std::vector<std::string> preset_names();

}  // namespace rowstow
