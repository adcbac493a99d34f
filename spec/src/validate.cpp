#include <cmath>

#include "rowstow/spec/internal/device_fields.hpp"
#include "validation.hpp"

namespace rowstow {
namespace internal {
namespace {

constexpr const char* kPresetHint = R"(give it, or name a preset in "hardware")";

void validate_reserve(const char* key, const Reserve& reserve, const Fields& fields) {
  fields.within(key, reserve.bytes, 0, kMaxMemory);
  if (!(reserve.share >= 0 && reserve.share < 1)) {
    fields.fail(key, fmt::format("\"{:g}%\"", reserve.share * 100),
                "must be at least 0% and below 100%");
  }
  if (reserve.bytes > 0 && reserve.share > 0) {
    fields.fail(key, "", "must be either bytes or a share");
  }
}

void validate_rate(const char* key, BytesPerSecond rate, const Fields& fields) {
  if (rate >= 1e3 && rate <= 1e18) return;
  fields.fail(key, fmt::format("\"{} B/s\"", rate), "must be from 1 kB/s to 1,000 PB/s");
}

void validate_bandwidths(const Topology& topology, const Fields& fields) {
  const bool gpu = topology.compute_device == ComputeDevice::kCuda;
  for (const auto& [key, rate] : kBandwidthFields) {
    const bool needed = rate == &Bandwidths::intra_host   ? topology.world_size > 1
                        : rate == &Bandwidths::inter_host ? topology.domain_count() > 1
                        : rate == &Bandwidths::ddr        ? !gpu
                                                          : gpu;
    const BytesPerSecond value = topology.bandwidth.*rate;
    if (value == 0 && needed) fields.fail(key, "", "is required", kPresetHint);
    if (value != 0) validate_rate(key, value, fields);
  }
}

void validate_devices(const Topology& topology, const Fields& fields) {
  std::vector<bool> overridden(topology.world_size);
  for (std::size_t i = 0; i < topology.devices.size(); ++i) {
    const DeviceOverride& device = topology.devices[i];
    const Fields inner = fields.inside(fmt::format("devices[{}]", i));
    if (device.ranks.empty()) inner.fail("ranks", "[]", "must name at least one rank");
    for (int rank : device.ranks) {
      inner.within("ranks", rank, 0, topology.world_size - 1);
      if (overridden[rank]) {
        inner.fail("ranks", fmt::to_string(rank), "this rank is listed twice",
                   "put all of a rank's figures in one entry");
      }
      overridden[rank] = true;
    }
    inner.within("hbm", device.hbm, 1, kMaxMemory);
    inner.within("ddr_per_rank", device.ddr_per_rank, 0, kMaxMemory);
    if (device.reserved_hbm) validate_reserve("reserved_hbm", *device.reserved_hbm, inner);
    if (device.ddr_per_rank && topology.ddr_per_host) {
      inner.fail(
          "ddr_per_rank", fmt::to_string(*device.ddr_per_rank),
          "cannot be set for one rank, since topology.ddr_per_host makes ranks share host memory",
          "give topology.ddr_per_rank instead");
    }
    for (const auto& [key, rate] : kBandwidthFields) {
      if (device.bandwidth.*rate != 0) validate_rate(key, device.bandwidth.*rate, inner);
    }
  }
}

void validate_topology(const Topology& topology) {
  const Fields fields(FieldPath{"topology"});
  fields.within("world_size", topology.world_size, 1, kMaxRanks);
  fields.within("local_world_size", topology.local_world_size, 1, topology.world_size);
  if (topology.world_size % topology.local_world_size != 0) {
    fields.fail(
        "world_size", fmt::to_string(topology.world_size),
        fmt::format("must be a multiple of local_world_size ({})", topology.local_world_size),
        "use whole hosts, or set local_world_size to the devices in each host");
  }
  if (topology.nvlink_domain_size != 0) {
    fields.within("nvlink_domain_size", topology.nvlink_domain_size, topology.local_world_size,
                  kMaxRanks);
    if (topology.host_count() > 1 && topology.nvlink_domain_size % topology.local_world_size != 0) {
      fields.fail(
          "nvlink_domain_size", fmt::to_string(topology.nvlink_domain_size),
          fmt::format("must be a multiple of local_world_size ({})", topology.local_world_size),
          "count the devices that NVLink joins, not the hosts");
    }
  }
  const bool gpu = topology.compute_device == ComputeDevice::kCuda;
  fields.within("hbm", topology.hbm, gpu ? 1 : 0, kMaxMemory);
  validate_reserve("reserved_hbm", topology.reserved_hbm, fields);
  if (topology.reserved_ddr) validate_reserve("reserved_ddr", *topology.reserved_ddr, fields);
  fields.within("peak_flops", topology.peak_flops, 0, 1e21);
  if (topology.peak_flops > 0 && topology.peak_flops < 1e6) {
    fields.fail("peak_flops", fmt::to_string(topology.peak_flops), "is in FLOP/s, not TFLOP/s",
                fmt::format("write {}e12", topology.peak_flops));
  }
  if (topology.ddr_per_host.has_value() == topology.ddr_per_rank.has_value()) {
    fields.fail("ddr_per_host", "", "exactly one of ddr_per_host and ddr_per_rank is required",
                kPresetHint);
  }
  fields.within("ddr_per_host", topology.ddr_per_host, 0, kMaxMemory);
  fields.within("ddr_per_rank", topology.ddr_per_rank, 0, kMaxMemory / topology.local_world_size);
  fields.within("price_per_device_hour", topology.price_per_device_hour, 0, 1e9);
  validate_bandwidths(topology, fields);
  validate_devices(topology, fields);
  const Fields timing = fields.inside("timing");
  for (const auto& [key, coefficient] : kTimingFields) {
    timing.within(key, topology.timing.*coefficient, 0, 1e9);
  }
  timing.within("on_chip_bytes", topology.timing.on_chip_bytes, 0, 1e12);
  timing.within("on_chip_saving", topology.timing.on_chip_saving, 0, 0.99);
  timing.within("crowding", topology.timing.crowding, 0, 100);
  timing.within("dense_efficiency", topology.timing.dense_efficiency, 1e-3, 1);
  timing.within("dense_us", topology.timing.dense_us, 0, 1e9);
  timing.within("dense_overlap", topology.timing.dense_overlap, 0, 1);
  timing.within("fit_error", topology.timing.fit_error, 0, 1e9);
}

void validate_training(const Spec& spec) {
  const Training& training = spec.training;
  const Fields fields(FieldPath{"training"});
  if (training.batch_size.has_value() == training.global_batch_size.has_value()) {
    fields.fail("batch_size", training.batch_size ? fmt::to_string(*training.batch_size) : "",
                "exactly one of batch_size and global_batch_size is required",
                "give samples per rank as batch_size, or over all ranks as global_batch_size");
  }
  fields.within("batch_size", training.batch_size, 1, kMaxBatch);
  fields.within("global_batch_size", training.global_batch_size, 1,
                kMaxBatch * spec.topology.world_size);
  validate_optimizer(training.optimizer, fields.inside("optimizer"));
  fields.within("prefetch_depth", training.prefetch_depth, 1, 64);
  fields.within("lookahead", training.lookahead, training.prefetch_depth, 256);
  fields.within("id_headroom", training.id_headroom, 1, 1000);
  fields.within("dense_ms", training.dense_ms, 0, 1e7);
  if (const auto& dense = training.dense) {
    if (training.dense_ms > 0) {
      fields.fail("dense_ms", fmt::to_string(training.dense_ms), "excludes training.dense",
                  "keep the measured time, or the model's size");
    }
    fields.inside("dense").within("flops_per_sample", dense->flops_per_sample, 0, 1e18);
    fields.inside("dense").within("parameters", dense->parameters, 0, kMaxMemory);
    if (spec.topology.peak_flops == 0) {
      Fields(FieldPath{"topology"})
          .fail("peak_flops", "", "is required by training.dense", kPresetHint);
    }
  }
  fields.within("reserved_hbm_per_sample", training.reserved_hbm_per_sample, 0, 64 * kGiB);
}

void validate_reserve_leaves_room(const Spec& spec) {
  if (spec.topology.compute_device == ComputeDevice::kCpu) return;
  for (int rank = 0; rank < spec.topology.world_size; ++rank) {
    const Bytes usable = usable_hbm(spec, rank);
    if (usable > 0) continue;
    const Bytes hbm = device_figures(spec.topology, rank).hbm;
    Fields(FieldPath{"topology"})
        .fail("reserved_hbm", '"' + format_bytes(hbm - usable) + '"',
              fmt::format("leaves nothing of rank {}'s hbm ({})", rank, format_bytes(hbm)),
              "lower reserved_hbm or reserved_hbm_per_sample; a size without a unit is in bytes");
  }
}

}  // namespace

void validate_cluster(const Spec& spec) {
  validate_topology(spec.topology);
  validate_training(spec);
  validate_reserve_leaves_room(spec);
}

void validate_optimizer(const Optimizer& optimizer, const Fields& fields) {
  const double below_one = std::nextafter(1.0, 0.0);
  fields.within("learning_rate", optimizer.learning_rate, 0, 1e6);
  fields.within("epsilon", optimizer.epsilon, 0, 1e6);
  fields.within("beta1", optimizer.beta1, 0, below_one);
  fields.within("beta2", optimizer.beta2, 0, below_one);
  fields.within("weight_decay", optimizer.weight_decay, 0, 1e6);
  fields.within("initial_accumulator_value", optimizer.initial_accumulator_value, 0, 1e30);
}

}  // namespace internal

void validate(const Spec& spec) {
  internal::validate_cluster(spec);
  internal::validate_tables(spec);
}

}  // namespace rowstow
