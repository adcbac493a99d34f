#include <algorithm>

#include "readers.hpp"

namespace rowstow::internal {
namespace {

/// Allowed values as a set, so that their order in the file does not matter.
template <class Value>
void read_set(const Node& node, std::string_view key, std::vector<Value>& values) {
  if (node.is_null(key)) values.clear();
  const auto member = node.find(key);
  if (!member) return;
  values = member->is_text() ? std::vector{member->as<Value>()} : member->as<std::vector<Value>>();
  if (values.empty()) member->fail("allows nothing", "leave the key out to allow everything");
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

void read_constraints(const Node& node, Constraints& constraints) {
  node.allow_only({"sharding_types", "compute_kernels", "min_partition", "min_cache_load_factor",
                   "cache_load_factor", "ranks", "colocate", "max_partition", "exchanges"});
  read_set(node, "sharding_types", constraints.sharding_types);
  read_set(node, "compute_kernels", constraints.compute_kernels);
  read_set(node, "exchanges", constraints.exchanges);
  read_set(node, "ranks", constraints.ranks);
  node.read("min_partition", constraints.min_partition);
  node.read("max_partition", constraints.max_partition);
  node.read("min_cache_load_factor", constraints.min_cache_load_factor);
  node.read("cache_load_factor", constraints.cache_load_factor);
  node.read("colocate", constraints.colocate);
  if (node.is_null("colocate")) constraints.colocate.clear();
}

template <class Point>
std::vector<Point> read_points(const Node& list, const char* rule) {
  std::vector<Point> points;
  for (const Node& point : list.elements()) {
    const auto pair = point.as<std::vector<double>>();
    if (pair.size() != 2) point.fail(rule);
    points.push_back({pair[0], pair[1]});
  }
  return points;
}

Access read_access(const Node& node) {
  node.allow_only({"zipf", "unique_lookups", "miss_curve", "global_batch_size", "num_embeddings",
                   "pooling_factor", "distinct_ids", "measured_up_to"});
  Access access;
  if (const auto points = node.find("distinct_ids")) {
    access.distinct_ids = read_points<DistinctPoint>(*points, "must be [lookups, distinct ids]");
  }
  node.read("measured_up_to", access.measured_up_to);
  node.read("zipf", access.zipf);
  node.read("global_batch_size", access.global_batch_size);
  node.read("num_embeddings", access.num_embeddings);
  node.read("pooling_factor", access.pooling_factor);
  node.allow_either("zipf", "miss_curve");
  node.allow_either("zipf", "unique_lookups");
  if (access.zipf) return access;

  const std::string hint = R"(give "zipf", or both "unique_lookups" and "miss_curve")";
  access.unique_lookups = node.require("unique_lookups", hint).number();
  access.miss_curve =
      read_points<MissPoint>(node.require("miss_curve", hint), "must be [load factor, miss share]");
  return access;
}

Pruning read_pruning(const Node& node, Pruning pruning) {
  node.allow_only({"physical_rows", "interval", "sample_interval", "decay", "evict_by",
                   "keep_scores", "bucket_rows"});
  node.read("physical_rows", pruning.physical_rows);
  node.read("interval", pruning.interval);
  node.read("sample_interval", pruning.sample_interval);
  node.read("decay", pruning.decay);
  node.read("evict_by", pruning.evict_by);
  node.read("keep_scores", pruning.keep_scores);
  node.read("bucket_rows", pruning.bucket_rows);
  return pruning;
}

Hashing read_hashing(const Node& node, Hashing hashing) {
  node.allow_only({"admit_after", "evict_by", "half_life", "bucket_rows", "expected_keys"});
  node.read("admit_after", hashing.admit_after);
  node.read("evict_by", hashing.evict_by);
  node.read("half_life", hashing.half_life);
  node.read("bucket_rows", hashing.bucket_rows);
  node.read("expected_keys", hashing.expected_keys);
  return hashing;
}

void read_torchrec(const Node& node, TorchRecSettings& settings) {
  node.allow_only({"cache_algorithm", "cache_data_type", "extra_row_bytes", "estimated_optimizer",
                   "timed_features", "all_to_all_bytes", "reduce_scatter_bytes", "index_dedup"});
  node.read("index_dedup", settings.index_dedup);
  node.read("cache_algorithm", settings.cache_algorithm);
  node.read("cache_data_type", settings.cache_data_type);
  node.read("extra_row_bytes", settings.extra_row_bytes);
  node.read("estimated_optimizer", settings.estimated_optimizer);
  node.read("timed_features", settings.timed_features);
  node.read("all_to_all_bytes", settings.all_to_all_bytes);
  node.read("reduce_scatter_bytes", settings.reduce_scatter_bytes);
}

std::vector<Feature> read_features(const Node& node) {
  std::vector<Feature> features;
  for (const Node& element : node.elements()) {
    element.allow_only({"name", "pooling", "pooling_factor", "batch_size"});
    Feature& feature = features.emplace_back(Feature{.name = element.require("name").text()});
    element.read("pooling_factor", feature.pooling_factor);
    element.read("pooling", feature.pooling);
    element.read("batch_size", feature.batch_size);
  }
  if (features.empty()) node.fail("must list at least one feature");
  return features;
}

/// Lays the fields of `defaults` or of a table over `table`, key by key.
void read_fields(const Node& node, const Optimizer& training_optimizer, Table& table) {
  node.allow_only({"name", "module", "num_embeddings", "embedding_dim", "data_type",
                   "output_data_type", "pooling", "weighted", "pooling_factor", "features",
                   "max_pooling_factor", "access", "optimizer", "constraints", "pruning", "hashing",
                   "padding_idx", "torchrec"});
  node.read("name", table.name);
  node.read("module", table.module);
  node.read("num_embeddings", table.num_embeddings);
  node.read("embedding_dim", table.embedding_dim);
  node.read("data_type", table.data_type);
  node.read("output_data_type", table.output_data_type);
  node.read("pooling", table.pooling);
  node.read("weighted", table.weighted);
  node.read("padding_idx", table.padding_idx);
  node.read("max_pooling_factor", table.max_pooling_factor);

  node.allow_either("pooling_factor", "features");
  node.read("pooling_factor", table.pooling_factor);
  if (node.find("pooling_factor") || node.is_null("features")) table.features.clear();
  if (const auto features = node.find("features")) {
    table.features = read_features(*features);
    table.pooling_factor = 1;
  }

  if (node.is_null("access")) table.access.reset();
  if (const auto access = node.find("access")) table.access = read_access(*access);
  if (node.is_null("optimizer")) table.optimizer.reset();
  if (const auto optimizer = node.find("optimizer")) {
    table.optimizer = read_optimizer(*optimizer, table.optimizer.value_or(training_optimizer));
  }
  if (node.is_null("constraints")) table.constraints = {};
  if (const auto constraints = node.find("constraints")) {
    read_constraints(*constraints, table.constraints);
  }
  if (node.is_null("torchrec")) table.torchrec = {};
  if (const auto settings = node.find("torchrec")) read_torchrec(*settings, table.torchrec);
  if (node.is_null("pruning")) table.pruning.reset();
  if (const auto pruning = node.find("pruning")) {
    table.pruning = read_pruning(*pruning, table.pruning.value_or(Pruning{}));
  }
  if (node.is_null("hashing")) table.hashing.reset();
  if (const auto hashing = node.find("hashing")) {
    table.hashing = read_hashing(*hashing, table.hashing.value_or(Hashing{}));
  }
}

}  // namespace

std::vector<Table> read_tables(const Node& root, const Optimizer& training_optimizer) {
  Table prototype;
  const auto defaults = root.find("defaults");
  if (defaults) {
    if (const auto name = defaults->find("name")) name->fail("each table needs its own name");
    read_fields(*defaults, training_optimizer, prototype);
  }
  std::vector<Table> tables;
  for (const Node& node : root.require("tables").elements()) {
    read_fields(node, training_optimizer, tables.emplace_back(prototype));
    for (const char* key : {"name", "num_embeddings", "embedding_dim"}) {
      if (!defaults || !defaults->find(key)) node.require(key);
    }
  }
  return tables;
}

}  // namespace rowstow::internal
