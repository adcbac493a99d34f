#pragma once

#include <string>

namespace rowstow {

/// The coefficients of the `native` cost model, whose times are linear in them. The defaults are
/// those of the H100 preset.
struct Timing {
  // Latencies, in microseconds.
  double step_us = 59;
  double shard_us = 1;
  double collective_us = 6.45;
  /// For each peer in a collective.
  double message_us = 0.39;
  /// For a collective that crosses link domains.
  double network_us = 40;

  // The work on one item, as the bytes of device memory that could be read in the same time.
  double routed_id_bytes = 32;
  double bag_bytes = 16;
  double sorted_id_bytes = 382;
  double sorted_row_bytes = 0;
  double lookup_id_bytes = 16;
  double gradient_id_bytes = 16;
  double updated_row_bytes = 52;
  /// For each row whose squares row-wise Adagrad adds up.
  double rowwise_bytes = 32;
  /// For each 16-bit weight that is updated.
  double rounding_bytes = 1;
  double cached_id_bytes = 317;
  double probe_bytes = 17800;
  double miss_bytes = 256;

  // How many times longer a byte takes than the bandwidth says: of device memory,
  double first_read = 1.04;
  /// A row that the same pass has read before.
  double repeat_read = 0.407;
  double output = 1.08;
  double gradient = 0.943;
  double repeat_gradient = 0.4;
  double update = 1.4;
  double merge = 1.2;
  // of the host link,
  double host_read = 0.689;
  double host_repeat = 0.357;
  double host_write = 0.0953;
  // of the links inside a domain,
  double wire = 1.19;
  // and of the network between domains.
  double network_wire = 1;

  // How the time of every byte changes with the spec as a whole.
  /// A step that touches this much memory finds half of it in the processor's own caches,
  double on_chip_bytes = 0;
  /// where a byte saves this share of its time.
  double on_chip_saving = 0;
  /// The share that each further rank of a host adds.
  double crowding = 0;

  // For `training.dense`, whatever the cost model.
  /// The share of `peak_flops` that the dense model reaches.
  double dense_efficiency = 0.45;
  /// What it takes at any batch size: launches, small kernels and its optimizer.
  double dense_us = 800;
  /// The share of the links' work, or of the device's if that is less, that runs beside the other.
  double dense_overlap = 0.75;

  /// Whether the device fills caches while it does other work.
  bool overlaps = true;
  /// The device on which `rowstow calibrate` measured these; empty if it did not.
  std::string calibrated_on;
  /// That fit's median relative error in step time.
  double fit_error = 0;

  bool operator==(const Timing&) const = default;
};

}  // namespace rowstow
