#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "presets.hpp"
#include "quantity.hpp"
#include "readers.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/device_fields.hpp"
#include "rowstow/spec/internal/documents.hpp"
#include "rowstow/spec/internal/field_error.hpp"
#include "rowstow/spec/internal/json.hpp"

namespace rowstow {
namespace internal {
namespace {

/// The keys that describe one device, after `others`.
std::vector<std::string_view> device_keys(std::vector<std::string_view> others) {
  others.insert(others.end(), {"hbm", "reserved_hbm", "ddr_per_rank"});
  for (const BandwidthField& field : kBandwidthFields) others.emplace_back(field.key);
  return others;
}

/// The keys that a preset may set, after `others`.
std::vector<std::string_view> hardware_keys(std::vector<std::string_view> others) {
  others.insert(others.end(),
                {"local_world_size", "compute_device", "ddr_per_host", "price_per_device_hour",
                 "timing", "nvlink_domain_size", "reserved_ddr", "peak_flops"});
  return device_keys(std::move(others));
}

bool has_unit(const Node& node) {
  return node.is_text() && node.text().find_first_of("Bb%") != std::string::npos;
}

/// `"hbm": 80` means GiB to whoever wrote it.
Bytes read_memory(const Node& node) {
  const Bytes bytes = node.bytes();
  if (bytes > 0 && bytes <= kMaxBytesNeedingUnit && !has_unit(node)) {
    node.fail("needs a unit", fmt::format(R"(write "{0} GiB", or "{0} B" for bytes)", bytes));
  }
  return bytes;
}

Reserve read_reserve(const Node& node) {
  const std::string text = node.is_text() ? node.text() : "";
  if (!node.is_text() || trimmed(text).find_first_not_of("0123456789.") == std::string::npos) {
    const double number = node.number();
    if (number > 0 && number < 1) return {.share = number};
  }
  if (!trimmed(text).ends_with('%')) return {.bytes = read_memory(node)};
  try {
    const Quantity quantity = split_quantity(text);
    if (quantity.unit != "%") throw InputError("not a percentage");
    return {.share = quantity.number / 100};
  } catch (const InputError& error) {
    node.fail(error.what(), error.hint());
  }
}

void read_bandwidths(const Node& node, Bandwidths& bandwidth) {
  for (const auto& [key, rate] : kBandwidthFields) {
    const auto member = node.find(key);
    if (!member) continue;
    bandwidth.*rate = member->rate();
    if (bandwidth.*rate <= 0) member->fail("must be above 0");
  }
}

void read_timing(const Node& node, Timing& timing) {
  std::vector<std::string_view> keys{"overlaps", "calibrated_on", "fit_error"};
  for (const TimingField& field : kTimingFields) keys.emplace_back(field.key);
  for (const TimingField& field : kSlowdownFields) keys.emplace_back(field.key);
  for (const TimingField& field : kDenseFields) keys.emplace_back(field.key);
  node.allow_only(keys);
  for (const auto& [key, coefficient] : kDenseFields) node.read(key, timing.*coefficient);
  for (const auto& [key, coefficient] : kSlowdownFields) node.read(key, timing.*coefficient);
  for (const auto& [key, coefficient] : kTimingFields) node.read(key, timing.*coefficient);
  node.read("overlaps", timing.overlaps);
  node.read("calibrated_on", timing.calibrated_on);
  node.read("fit_error", timing.fit_error);
}

/// Lays a preset's or a spec's figures over `topology`.
void read_figures(const Node& node, Topology& topology) {
  node.read("local_world_size", topology.local_world_size);
  node.read("nvlink_domain_size", topology.nvlink_domain_size);
  node.read("peak_flops", topology.peak_flops);
  node.read("compute_device", topology.compute_device);
  node.read("price_per_device_hour", topology.price_per_device_hour);
  if (const auto hbm = node.find("hbm")) topology.hbm = read_memory(*hbm);
  if (const auto reserve = node.find("reserved_hbm")) {
    topology.reserved_hbm = read_reserve(*reserve);
  }
  if (const auto reserve = node.find("reserved_ddr"))
    topology.reserved_ddr = read_reserve(*reserve);
  node.allow_either("ddr_per_host", "ddr_per_rank");
  if (const auto pool = node.find("ddr_per_host")) {
    topology.ddr_per_host = read_memory(*pool);
    topology.ddr_per_rank.reset();
  }
  if (const auto share = node.find("ddr_per_rank")) {
    topology.ddr_per_rank = read_memory(*share);
    topology.ddr_per_host.reset();
  }
  read_bandwidths(node, topology.bandwidth);
  if (const auto timing = node.find("timing")) read_timing(*timing, topology.timing);
}

void read_preset_document(const Node& root, Topology& topology) {
  root.allow_version(kFormatVersion);
  root.allow_only({"version", "name", "description", "source", "topology"});
  const Node figures = root.require("topology");
  figures.allow_only(hardware_keys({}));
  read_figures(figures, topology);
}

void read_preset(const Node& hardware, ReadContext& context, Topology& topology) {
  if (hardware.is_object()) {
    hardware.read("name", topology.hardware);
    return read_preset_document(hardware, topology);
  }
  topology.hardware = hardware.text();
  const auto presets = embedded_presets();
  const auto built_in =
      std::ranges::find(presets, lower_case(trimmed(topology.hardware)), &EmbeddedPreset::name);
  const std::filesystem::path file = context.folder / topology.hardware;
  if (built_in != presets.end()) {
    topology.hardware = built_in->name;
  } else if (!context.files.exists(file)) {
    hardware.fail("neither a preset nor a file", suggestion(topology.hardware, preset_names()));
  }
  const std::string text =
      built_in != presets.end() ? std::string(built_in->json) : context.files.read(file, kMiB);
  naming_source("preset " + topology.hardware, [&] {
    const Json document = parse_json(text);
    read_preset_document(Node(document), topology);
    if (built_in != presets.end()) return;
    context.preset_file = document;
    context.preset_file["name"] = topology.hardware;
  });
}

DeviceOverride read_device(const Node& node) {
  node.allow_only(device_keys({"ranks"}));
  DeviceOverride device{.ranks = node.require("ranks").as<std::vector<int>>()};
  std::ranges::sort(device.ranks);
  if (const auto hbm = node.find("hbm")) device.hbm = read_memory(*hbm);
  if (const auto reserve = node.find("reserved_hbm")) device.reserved_hbm = read_reserve(*reserve);
  if (const auto ddr = node.find("ddr_per_rank")) device.ddr_per_rank = read_memory(*ddr);
  read_bandwidths(node, device.bandwidth);
  return device;
}

}  // namespace

Topology read_topology(const Node& node, ReadContext& context) {
  node.allow_only(hardware_keys({"world_size", "hardware", "devices"}));
  Topology topology{.world_size = node.require("world_size").small_count(),
                    .local_world_size = kDefaultLocalWorldSize};
  if (const auto hardware = node.find("hardware")) read_preset(*hardware, context, topology);
  read_figures(node, topology);
  if (topology.local_world_size > topology.world_size) {
    topology.full_host_size = std::exchange(topology.local_world_size, topology.world_size);
  }
  if (const auto devices = node.find("devices")) {
    for (const Node& device : devices->elements()) topology.devices.push_back(read_device(device));
  }

  if (!node.find("local_world_size")) {
    context.defaults_used.push_back(
        {"local_world_size", fmt::to_string(topology.local_world_size)});
  }
  if (topology.ddr_per_host && !node.find("ddr_per_host")) {
    context.defaults_used.push_back({"ddr_per_host", format_bytes(*topology.ddr_per_host)});
  }
  if (topology.ddr_per_rank && !node.find("ddr_per_rank")) {
    context.defaults_used.push_back({"ddr_per_rank", format_bytes(*topology.ddr_per_rank)});
  }
  if (topology.ddr_per_host && !topology.reserved_ddr) {
    context.defaults_used.push_back(
        {"reserved_ddr", fmt::format("{:g}%", 100 * kDefaultReservedDdr.share)});
  }
  if (topology.compute_device == ComputeDevice::kCuda) {
    if (topology.hbm == 0) node.require("hbm", R"(add "hbm", or name a preset in "hardware")");
    if (!node.find("reserved_hbm") && topology.reserved_hbm == Topology{}.reserved_hbm) {
      context.defaults_used.push_back({"reserved_hbm", "15%"});
    }
  }
  return topology;
}

}  // namespace internal

Topology make_topology(const std::string& hardware, int world_size) {
  const internal::Json document{{"hardware", hardware}, {"world_size", world_size}};
  SpecFiles files;
  internal::ReadContext context{files};
  return read_topology(internal::Node(document, {"topology"}), context);
}

int default_host_size(const std::string& hardware) {
  if (std::ranges::count(preset_names(), hardware) == 0) return internal::kDefaultLocalWorldSize;
  return make_topology(hardware, 1).host_capacity();
}

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const auto& preset : internal::embedded_presets()) names.emplace_back(preset.name);
  return names;
}

}  // namespace rowstow
