#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "rowstow/planner/whatif.hpp"
#include "rowstow/spec/internal/settings.hpp"

namespace rowstow {
namespace {

struct Wording {
  std::string_view key;
  /// For a multiplied figure: "SUBJECT 2 times as QUALITY".
  const char* subject;
  const char* quality;
  /// For a value that is given.
  const char* given;
};

constexpr std::array<Wording, 18> kWordings{{
    {"num_embeddings", "tables", "large", "{} rows a table"},
    {"expected_keys", "keys", "many", "{} keys a table"},
    {"embedding_dim", "embeddings", "wide", "embeddings {} wide"},
    {"pooling_factor", "id lists", "long", "{} ids a sample"},
    {"data_type", "", "", "{} weights"},
    {"optimizer", "", "", "the {} optimizer"},
    {"hardware", "", "", "{}"},
    {"world_size", "a cluster", "large", "{} devices"},
    {"batch_size", "batches", "large", "{} samples a device"},
    {"global_batch_size", "batches", "large", "{} samples a step"},
    {"dense_ms", "a dense model", "slow", "{} ms of dense work"},
    {"hbm", "GPU memory", "large", "{} of GPU memory"},
    {"ddr_per_host", "host memory", "large", "{} of memory a host"},
    {"ddr_per_rank", "host memory", "large", "{} of host memory a device"},
    {"hbm_bandwidth", "GPU memory", "fast", "GPU memory at {}"},
    {"host_link_bandwidth", "host links", "fast", "host links at {}"},
    {"intra_host_bandwidth", "links between GPUs", "fast", "links between GPUs at {}"},
    {"inter_host_bandwidth", "a network", "fast", "a network at {}"},
}};

}  // namespace

std::string setting_in_words(const std::string& setting) {
  const std::string path = internal::setting_path(setting);
  const std::string value = internal::setting_value(setting);
  std::string key = path.substr(path.rfind('.') + 1);
  const std::string pattern =
      path.starts_with("tables[") ? path.substr(7, path.find("].") - 7) : "*";
  const std::string scope = pattern == "*" ? "" : fmt::format(" ({} only)", pattern);
  char* end = nullptr;
  const double factor = value.starts_with('x') ? std::strtod(value.c_str() + 1, &end) : 0;
  const bool multiplies = factor > 0 && *end == '\0';

  const auto* const wording = std::ranges::find(kWordings, key, &Wording::key);
  const bool known = wording != kWordings.end();
  std::ranges::replace(key, '_', ' ');
  if (!multiplies) {
    return (known ? fmt::format(fmt::runtime(wording->given), value) : key + " " + value) + scope;
  }
  const std::string subject = known ? wording->subject : key;
  const char* quality = known ? wording->quality : "high";
  if (factor == 1) return fmt::format("{} as {} as today{}", subject, quality, scope);
  return fmt::format("{} {:g} times as {}{}", subject, factor, quality, scope);
}

}  // namespace rowstow
