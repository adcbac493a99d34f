#include <fmt/format.h>

#include <algorithm>

#include "quantity.hpp"
#include "rowstow/spec/internal/device_fields.hpp"
#include "rowstow/spec/internal/documents.hpp"
#include "rowstow/spec/internal/json.hpp"

namespace rowstow {
namespace internal {
namespace {

/// With a unit where that loses nothing.
Json bytes_value(Bytes bytes) {
  if (bytes % kGiB == 0) return fmt::format("{} GiB", bytes / kGiB);
  if (bytes % kMiB == 0) return fmt::format("{} MiB", bytes / kMiB);
  if (bytes <= kMaxBytesNeedingUnit) return fmt::format("{} B", bytes);
  return bytes;
}

Json rate_value(BytesPerSecond rate) {
  return rate / 1e9 * 1e9 == rate ? fmt::format("{} GB/s", rate / 1e9)
                                  : fmt::format("{} B/s", rate);
}

Json reserve_value(const Reserve& reserve) {
  if (reserve.share == 0) return bytes_value(reserve.bytes);
  const std::string percent = fmt::format("{:.10g}", reserve.share * 100);
  return std::stod(percent) / 100 == reserve.share ? Json(percent + "%") : Json(reserve.share);
}

template <class Value>
void put(Json& object, const char* key, const std::optional<Value>& value) {
  if (value) object[key] = *value;
}

template <NamedEnum Enum>
void put(Json& object, const char* key, const std::vector<Enum>& values) {
  for (Enum value : values) object[key].push_back(name_of(value));
}

void put_bandwidths(Json& object, const Bandwidths& bandwidth, const Bandwidths& unset) {
  for (const auto& [key, rate] : kBandwidthFields) {
    if (bandwidth.*rate != unset.*rate) object[key] = rate_value(bandwidth.*rate);
  }
}

Json timing_value(const Timing& timing) {
  Json value{{"calibrated_on", timing.calibrated_on},
             {"fit_error", timing.fit_error},
             {"overlaps", timing.overlaps}};
  for (const auto& [key, coefficient] : kTimingFields) value[key] = timing.*coefficient;
  for (const auto& [key, coefficient] : kSlowdownFields) value[key] = timing.*coefficient;
  for (const auto& [key, coefficient] : kDenseFields) value[key] = timing.*coefficient;
  return value;
}

Json topology_value(const Topology& topology) {
  Json value{{"world_size", topology.world_size}, {"local_world_size", topology.local_world_size}};
  // A preset's file may be out of reach of the saved spec, and its figures are all written here.
  const bool built_in = std::ranges::count(preset_names(), topology.hardware) > 0;
  if (built_in) value["hardware"] = topology.hardware;
  // A saved spec must still fill its host first when it is given more devices.
  if (topology.host_count() == 1 && topology.full_host_size > topology.world_size) {
    value["local_world_size"] = topology.full_host_size;
    if (default_host_size(topology.hardware) == topology.full_host_size)
      value.erase("local_world_size");
  }
  value["compute_device"] = name_of(topology.compute_device);
  value["hbm"] = bytes_value(topology.hbm);
  value["reserved_hbm"] = reserve_value(topology.reserved_hbm);
  if (topology.ddr_per_host) value["ddr_per_host"] = bytes_value(*topology.ddr_per_host);
  if (topology.ddr_per_rank) value["ddr_per_rank"] = bytes_value(*topology.ddr_per_rank);
  if (topology.reserved_ddr) value["reserved_ddr"] = reserve_value(*topology.reserved_ddr);
  const Topology preset = built_in ? make_topology(topology.hardware, 1) : Topology{};
  if (topology.nvlink_domain_size != 0 || preset.nvlink_domain_size != 0) {
    value["nvlink_domain_size"] = topology.nvlink_domain_size;
  }
  if (topology.peak_flops != 0 || preset.peak_flops != 0) value["peak_flops"] = topology.peak_flops;
  put_bandwidths(value, topology.bandwidth, {});
  put(value, "price_per_device_hour", topology.price_per_device_hour);
  if (topology.timing != preset.timing) {
    value["timing"] = timing_value(topology.timing);
  }
  for (const DeviceOverride& device : topology.devices) {
    Json entry{{"ranks", device.ranks}};
    if (device.hbm) entry["hbm"] = bytes_value(*device.hbm);
    if (device.reserved_hbm) entry["reserved_hbm"] = reserve_value(*device.reserved_hbm);
    if (device.ddr_per_rank) entry["ddr_per_rank"] = bytes_value(*device.ddr_per_rank);
    put_bandwidths(entry, device.bandwidth, {.ddr = 0});
    value["devices"].push_back(entry);
  }
  return value;
}

/// The name alone if all else is as in `base`.
Json optimizer_value(const Optimizer& optimizer, Optimizer base) {
  base.type = optimizer.type;
  if (optimizer == base) return name_of(optimizer.type);
  Json value{{"type", name_of(optimizer.type)},
             {"learning_rate", optimizer.learning_rate},
             {"epsilon", optimizer.epsilon},
             {"beta1", optimizer.beta1},
             {"beta2", optimizer.beta2},
             {"weight_decay", optimizer.weight_decay},
             {"weight_decay_mode", name_of(optimizer.weight_decay_mode)}};
  if (optimizer.initial_accumulator_value != base.initial_accumulator_value) {
    value["initial_accumulator_value"] = optimizer.initial_accumulator_value;
  }
  return value;
}

Json training_value(const Training& training) {
  Json value = Json::object();
  put(value, "batch_size", training.batch_size);
  put(value, "global_batch_size", training.global_batch_size);
  value["optimizer"] = optimizer_value(training.optimizer, {});
  if (training.pipeline) value["pipeline"] = name_of(*training.pipeline);
  value["prefetch_depth"] = training.prefetch_depth;
  put(value, "lookahead", training.lookahead);
  if (training.comms) {
    value["comms"] = {{"forward", name_of(training.comms->forward)},
                      {"backward", name_of(training.comms->backward)}};
  }
  value["id_headroom"] = training.id_headroom;
  if (const auto& dense = training.dense) {
    value["dense"] = {{"flops_per_sample", dense->flops_per_sample},
                      {"parameters", dense->parameters},
                      {"gradient_data_type", name_of(dense->gradient_data_type)}};
  } else {
    value["dense_ms"] = training.dense_ms;
  }
  value["reserved_hbm_per_sample"] = training.reserved_hbm_per_sample;
  return value;
}

Json access_value(const Access& access) {
  Json value =
      access.zipf ? Json{{"zipf", *access.zipf}} : Json{{"unique_lookups", access.unique_lookups}};
  for (const MissPoint& point : access.miss_curve) {
    value["miss_curve"].push_back({point.load_factor, point.miss_share});
  }
  for (const DistinctPoint& point : access.distinct_ids) {
    value["distinct_ids"].push_back({point.lookups, point.distinct});
  }
  put(value, "measured_up_to", access.measured_up_to);
  put(value, "global_batch_size", access.global_batch_size);
  put(value, "num_embeddings", access.num_embeddings);
  put(value, "pooling_factor", access.pooling_factor);
  return value;
}

Json constraints_value(const Constraints& constraints) {
  Json value = Json::object();
  put(value, "sharding_types", constraints.sharding_types);
  put(value, "compute_kernels", constraints.compute_kernels);
  put(value, "exchanges", constraints.exchanges);
  put(value, "min_partition", constraints.min_partition);
  put(value, "max_partition", constraints.max_partition);
  put(value, "min_cache_load_factor", constraints.min_cache_load_factor);
  put(value, "cache_load_factor", constraints.cache_load_factor);
  if (!constraints.ranks.empty()) value["ranks"] = constraints.ranks;
  if (!constraints.colocate.empty()) value["colocate"] = constraints.colocate;
  return value;
}

Json pruning_value(const Pruning& pruning) {
  return {{"physical_rows", pruning.physical_rows},     {"interval", pruning.interval},
          {"sample_interval", pruning.sample_interval}, {"decay", pruning.decay},
          {"evict_by", name_of(pruning.evict_by)},      {"keep_scores", pruning.keep_scores},
          {"bucket_rows", pruning.bucket_rows}};
}

Json hashing_value(const Hashing& hashing) {
  Json value{{"admit_after", hashing.admit_after},
             {"evict_by", name_of(hashing.evict_by)},
             {"half_life", hashing.half_life},
             {"bucket_rows", hashing.bucket_rows}};
  put(value, "expected_keys", hashing.expected_keys);
  return value;
}

Json torchrec_value(const TorchRecSettings& settings) {
  Json value{{"cache_algorithm", name_of(settings.cache_algorithm)}};
  if (settings.cache_data_type) value["cache_data_type"] = name_of(*settings.cache_data_type);
  if (settings.extra_row_bytes != 0) value["extra_row_bytes"] = settings.extra_row_bytes;
  if (settings.estimated_optimizer)
    value["estimated_optimizer"] = name_of(*settings.estimated_optimizer);
  if (settings.index_dedup) value["index_dedup"] = true;
  put(value, "timed_features", settings.timed_features);
  if (!settings.all_to_all_bytes.empty()) value["all_to_all_bytes"] = settings.all_to_all_bytes;
  if (!settings.reduce_scatter_bytes.empty()) {
    value["reduce_scatter_bytes"] = settings.reduce_scatter_bytes;
  }
  return value;
}

Json table_value(const Table& table, const Optimizer& training_optimizer) {
  Json value{{"name", table.name}};
  if (!table.module.empty()) value["module"] = table.module;
  value["num_embeddings"] = table.num_embeddings;
  value["embedding_dim"] = table.embedding_dim;
  value["data_type"] = name_of(table.data_type);
  if (table.output_data_type) value["output_data_type"] = name_of(*table.output_data_type);
  value["pooling"] = name_of(table.pooling);
  if (table.weighted) value["weighted"] = true;
  put(value, "padding_idx", table.padding_idx);
  if (table.features.empty()) value["pooling_factor"] = table.pooling_factor;
  for (const Feature& feature : table.features) {
    Json entry{{"name", feature.name}, {"pooling_factor", feature.pooling_factor}};
    if (feature.pooling) entry["pooling"] = name_of(*feature.pooling);
    put(entry, "batch_size", feature.batch_size);
    value["features"].push_back(entry);
  }
  put(value, "max_pooling_factor", table.max_pooling_factor);
  if (table.optimizer) value["optimizer"] = optimizer_value(*table.optimizer, training_optimizer);
  if (table.access) value["access"] = access_value(*table.access);
  if (table.pruning) value["pruning"] = pruning_value(*table.pruning);
  if (table.hashing) value["hashing"] = hashing_value(*table.hashing);
  if (table.torchrec != TorchRecSettings{}) value["torchrec"] = torchrec_value(table.torchrec);
  if (table.constraints != Constraints{}) {
    value["constraints"] = constraints_value(table.constraints);
  }
  return value;
}

}  // namespace

Json spec_document(const Spec& spec) {
  Json document{{"version", kFormatVersion},
                {"cost_model", name_of(spec.cost_model)},
                {"topology", topology_value(spec.topology)},
                {"training", training_value(spec.training)}};
  Json& tables = document["tables"] = Json::array();
  for (const Table& table : spec.tables)
    tables.push_back(table_value(table, spec.training.optimizer));
  return document;
}

Json preset_document(const Topology& topology, const std::string& description,
                     const std::vector<std::string>& sources) {
  Json figures = topology_value(topology);
  for (const char* key : {"world_size", "hardware", "devices"}) figures.erase(key);
  figures["timing"] = timing_value(topology.timing);
  return {{"version", kFormatVersion},
          {"description", description},
          {"source", sources},
          {"topology", figures}};
}

}  // namespace internal

std::string to_json(const Spec& spec) {
  return internal::dump_by_line(internal::spec_document(spec));
}

}  // namespace rowstow
