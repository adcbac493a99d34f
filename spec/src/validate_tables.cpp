#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/internal/sharding_rules.hpp"
#include "validation.hpp"

namespace rowstow::internal {
namespace {

constexpr std::size_t kMaxNameBytes = 1024;
constexpr std::size_t kMaxCurvePoints = 4096;

Fields fields_of(const Spec& spec, std::size_t index) {
  const std::string name = qualified_name(spec.tables[index]).substr(0, kMaxNameBytes);
  return Fields(FieldPath{.table = index}, fmt::format(" (table \"{}\")", name));
}

void validate_name(std::string_view key, const std::string& name, const Fields& fields) {
  if (name.empty()) fields.fail(key, "\"\"", "must not be empty");
  if (name.size() > kMaxNameBytes) {
    fields.fail(key, "", fmt::format("longer than the limit of {} bytes", kMaxNameBytes));
  }
}

void validate_features(const Table& table, const Fields& fields) {
  const auto validate_pooling = [&](double factor, const Fields& owner) {
    owner.within("pooling_factor", factor, 0, kMaxPoolingFactor);
    if (factor > 0) owner.within("pooling_factor", factor, 1e-9, kMaxPoolingFactor);
    fields.within("max_pooling_factor", table.max_pooling_factor, factor, kMaxPoolingFactor);
  };
  if (table.features.empty()) validate_pooling(table.pooling_factor, fields);
  std::set<std::string_view> names;
  for (const Feature& feature : table.features) {
    const Fields inner = fields.inside(fmt::format("features[{}]", names.size()));
    validate_name("name", feature.name, inner);
    if (!names.insert(feature.name).second) {
      inner.fail("name", '"' + feature.name + '"', "the table lists this feature twice",
                 "give each feature its own name");
    }
    validate_pooling(feature.pooling_factor, inner);
    inner.within("batch_size", feature.batch_size, 1, kMaxBatch);
  }
}

/// TorchRec keeps pooled and sequence tables in different collections.
void validate_one_kind_of_feature(const Table& table, const Fields& fields) {
  const auto is_sequence = [&](const Feature& feature) {
    return pooling_of(table, feature) == Pooling::kNone;
  };
  const auto sequence = std::ranges::find_if(table.features, is_sequence);
  const auto pooled = std::ranges::find_if_not(table.features, is_sequence);
  if (sequence == table.features.end() || pooled == table.features.end()) return;
  fields.fail("features", "",
              fmt::format("TorchRec cannot serve a pooled feature (\"{}\") and a sequence feature "
                          "(\"{}\") from one table",
                          pooled->name, sequence->name),
              "set cost_model to native, or give each kind of feature its own table");
}

void validate_distinct_ids(const std::vector<DistinctPoint>& points, std::int64_t rows,
                           const Fields& fields) {
  if (points.size() > kMaxCurvePoints) {
    fields.fail("distinct_ids", "", fmt::format("must have at most {} points", kMaxCurvePoints));
  }
  for (std::size_t i = 0; i < points.size(); ++i) {
    const DistinctPoint& point = points[i];
    const auto require = [&](bool holds, const char* rule) {
      if (holds) return;
      fields.fail(fmt::format("distinct_ids[{}]", i),
                  fmt::format("[{}, {}]", point.lookups, point.distinct), rule,
                  "each point is [neighbouring lookups, distinct ids among them]");
    };
    require(point.distinct >= 1e-9 && point.lookups <= 1e18, "must be from 1e-9 to 1e18");
    require(point.distinct <= point.lookups, "more distinct ids than lookups");
    require(point.distinct <= static_cast<double>(rows), "more distinct ids than the table has");
    if (i == 0) continue;
    require(point.lookups > points[i - 1].lookups, "lookups must increase");
    require(point.distinct >= points[i - 1].distinct, "more lookups cannot have fewer ids");
  }
}

void validate_access(const Access& access, const Table& table, const Fields& fields) {
  fields.within("global_batch_size", access.global_batch_size, 1, kMaxBatch * kMaxRanks);
  fields.within("num_embeddings", access.num_embeddings, 1, kMaxRows);
  fields.within("pooling_factor", access.pooling_factor, 1e-9, 1e12);
  fields.within("measured_up_to", access.measured_up_to, 0, 1);
  const std::int64_t rows = access.num_embeddings.value_or(id_count(table));
  const double most_distinct = std::max(
      access.unique_lookups, access.distinct_ids.empty() ? 0 : access.distinct_ids.back().distinct);
  if (table.hashing && !access.num_embeddings && most_distinct > static_cast<double>(rows)) {
    fields.fail(most_distinct == access.unique_lookups ? "unique_lookups" : "distinct_ids", "",
                fmt::format("more distinct keys than the {} that the table expects", rows),
                "set hashing.expected_keys to the number of keys that training brings");
  }
  validate_distinct_ids(access.distinct_ids, rows, fields);
  if (access.zipf) {
    fields.within("zipf", access.zipf, 0, 10);
    Access allowed{.zipf = access.zipf, .distinct_ids = access.distinct_ids};
    if (!access.distinct_ids.empty()) {
      allowed.num_embeddings = access.num_embeddings;
      allowed.pooling_factor = access.pooling_factor;
    }
    if (access != allowed) {
      fields.fail("zipf", fmt::to_string(*access.zipf),
                  "describes the table at any size, so no other key may stand beside it",
                  "keep \"zipf\" alone");
    }
    return;
  }
  fields.within("unique_lookups", access.unique_lookups, 0, static_cast<double>(kMaxRows));
  if (access.unique_lookups > static_cast<double>(rows)) {
    fields.fail("unique_lookups", fmt::to_string(access.unique_lookups),
                fmt::format("more distinct rows than the table's {}", rows),
                "count the distinct rows of one global batch, not its ids");
  }
  const auto& curve = access.miss_curve;
  if (curve.empty() || curve.size() > kMaxCurvePoints) {
    fields.fail("miss_curve", "", fmt::format("must have from 1 to {} points", kMaxCurvePoints));
  }
  for (std::size_t i = 0; i < curve.size(); ++i) {
    const MissPoint& point = curve[i];
    const auto fail = [&](const char* rule) {
      fields.fail(fmt::format("miss_curve[{}]", i),
                  fmt::format("[{}, {}]", point.load_factor, point.miss_share), rule,
                  "each point is [cache size as a share of the rows, share of rows that miss]");
    };
    const auto is_share = [](double value) { return value >= 0 && value <= 1; };
    if (!is_share(point.load_factor) || !is_share(point.miss_share)) fail("must be from 0 to 1");
    if (i == 0) continue;
    if (point.load_factor <= curve[i - 1].load_factor) fail("cache sizes must increase");
    if (point.miss_share > curve[i - 1].miss_share) fail("a larger cache cannot miss more");
  }
}

void validate_pruning(const Spec& spec, const Table& table, const Pruning& pruning,
                      const Fields& fields) {
  constexpr std::int64_t kMaxBatches = std::int64_t{1} << 40;
  if (spec.cost_model != CostModelKind::kNative) {
    fields.fail("physical_rows", fmt::to_string(pruning.physical_rows),
                "only rowstow's own runtime prunes tables", "set cost_model to native");
  }
  fields.within("physical_rows", pruning.physical_rows, 1, table.num_embeddings);
  fields.within("interval", pruning.interval, 1, kMaxBatches);
  fields.within("sample_interval", pruning.sample_interval, 1, pruning.interval);
  fields.within("decay", pruning.decay, 0, 1);
  fields.within("bucket_rows", pruning.bucket_rows, 2, 256);
}

void validate_hashing(const Spec& spec, const Table& table, const Fields& of_table) {
  if (spec.cost_model != CostModelKind::kNative) {
    of_table.fail("hashing", "", "only rowstow's own runtime has hashed tables",
                  "set cost_model to native");
  }
  if (table.pruning) {
    of_table.fail("hashing", "", "a table cannot be both hashed and pruned",
                  "drop pruning, and set num_embeddings to the number of rows to keep");
  }
  const Hashing& hashing = *table.hashing;
  const Fields fields = of_table.inside("hashing");
  fields.within("admit_after", hashing.admit_after, 1, 1 << 20);
  fields.within("expected_keys", hashing.expected_keys, 1, kMaxRows);
  fields.within("half_life", hashing.half_life, 1, 1 << 30);
  fields.within("bucket_rows", hashing.bucket_rows, kKeyWays, kMaxKeyBucketRows);
  if (!std::has_single_bit(static_cast<std::uint64_t>(hashing.bucket_rows))) {
    fields.fail("bucket_rows", fmt::to_string(hashing.bucket_rows), "must be a power of two");
  }
}

void validate_torchrec(const Spec& spec, const TorchRecSettings& settings, const Fields& fields) {
  fields.within("extra_row_bytes", settings.extra_row_bytes, 0, 1 << 16);
  fields.within("timed_features", settings.timed_features, 1, 1 << 20);
  const auto validate_wire = [&](const char* key, const std::vector<double>& bytes) {
    if (!bytes.empty() && bytes.size() != 2) fields.fail(key, "", "must be [forward, backward]");
    for (double each : bytes) fields.within(key, each, 0.125, 8);
  };
  validate_wire("all_to_all_bytes", settings.all_to_all_bytes);
  validate_wire("reduce_scatter_bytes", settings.reduce_scatter_bytes);
  if (spec.cost_model == CostModelKind::kTorchRec && pipeline_of(spec) == Pipeline::kPrefetch &&
      settings.cache_algorithm == CacheAlgorithm::kLfu) {
    fields.fail("cache_algorithm", "\"lfu\"", "FBGEMM prefetches only into an LRU cache",
                "use lru, or another training.pipeline");
  }
}

void validate_load_factors(const Constraints& constraints, const Fields& fields) {
  const auto floor = constraints.min_cache_load_factor;
  const auto exact = constraints.cache_load_factor;
  const std::string hint =
      "it is the share of the rows that are cached; to keep all rows in HBM, use kernel fused";
  if (floor && !(*floor >= 0 && *floor < 1)) {
    fields.fail("min_cache_load_factor", fmt::to_string(*floor), "must be at least 0 and below 1",
                hint);
  }
  if (exact && !(*exact >= 1e-12 && *exact < 1)) {
    fields.fail("cache_load_factor", fmt::to_string(*exact), "must be above 0 and below 1", hint);
  }
  if (floor && exact && *exact < *floor) {
    fields.fail("cache_load_factor", fmt::to_string(*exact),
                fmt::format("below min_cache_load_factor ({})", *floor), "keep one of the two");
  }
}

/// Refuses constraints that leave the table no sharding type and kernel.
void validate_some_option(const Spec& spec, const Table& table, const Fields& fields) {
  std::vector<std::string> reasons;
  const auto& kernels = table.constraints.compute_kernels;
  for (ShardingType type : requested_types(spec, table)) {
    if (const auto rule = rule_against(spec, table, type)) {
      reasons.push_back(fmt::format("{} {}", name_of(type), *rule));
    } else if (allowed_kernels(spec, table, type).empty()) {
      reasons.push_back(fmt::format("{} runs only with {}, but compute_kernels allows only {}",
                                    name_of(type), listed(allowed_kernels(spec, {}, type)),
                                    listed(kernels)));
    } else {
      return;
    }
  }
  const auto& types = table.constraints.sharding_types;
  const std::string hint = "allow another sharding type or kernel, or drop one of the constraints";
  if (types.empty()) {
    fields.fail("compute_kernels", '[' + listed(kernels) + ']',
                "no sharding type is left: " + listed(reasons, 2), hint);
  }
  fields.fail("sharding_types", '[' + listed(types) + ']',
              fmt::format("{}", fmt::join(reasons, "; ")), hint);
}

void validate_table(const Spec& spec, const Table& table, const Fields& fields) {
  validate_name("name", table.name, fields);
  if (!table.module.empty()) validate_name("module", table.module, fields);
  fields.within("num_embeddings", table.num_embeddings, 1, kMaxRows);
  fields.within("embedding_dim", table.embedding_dim, 1, kMaxWidth);
  if (spec.cost_model == CostModelKind::kTorchRec &&
      table.embedding_dim % kTorchRecWidthStep != 0) {
    fields.fail("embedding_dim", fmt::to_string(table.embedding_dim),
                "TorchRec needs a multiple of 4",
                fmt::format("pad the table to {}", (table.embedding_dim + 3) / 4 * 4));
  }
  if (table.hashing) {
    validate_hashing(spec, table, fields);
  } else {
    fields.within("padding_idx", table.padding_idx, -table.num_embeddings,
                  table.num_embeddings - 1);
  }
  validate_features(table, fields);
  if (spec.cost_model == CostModelKind::kTorchRec) validate_one_kind_of_feature(table, fields);
  if (table.optimizer) validate_optimizer(*table.optimizer, fields.inside("optimizer"));
  if (table.access) validate_access(*table.access, table, fields.inside("access"));
  if (table.pruning) validate_pruning(spec, table, *table.pruning, fields.inside("pruning"));
  validate_torchrec(spec, table.torchrec, fields.inside("torchrec"));

  const Fields constraints = fields.inside("constraints");
  constraints.within("min_partition", table.constraints.min_partition, 1, kMaxWidth);
  constraints.within("max_partition", table.constraints.max_partition, 1, kMaxWidth);
  validate_load_factors(table.constraints, constraints);
  for (int rank : table.constraints.ranks) {
    constraints.within("ranks", rank, 0, spec.topology.world_size - 1);
  }
  if (allowed_exchanges(spec, table, ShardingType::kTableWise).empty()) {
    constraints.fail("exchanges", '[' + listed(table.constraints.exchanges) + ']',
                     "only rowstow's own runtime exchanges rows",
                     "set cost_model to native, or allow pooled");
  }
  validate_some_option(spec, table, constraints);
}

void validate_total_size(const Spec& spec) {
  double weights = 0;
  double lookups = 0;
  const Training& training = spec.training;
  const int in_flight = 1 + training.lookahead.value_or(training.prefetch_depth);
  for (std::size_t i = 0; i < spec.tables.size(); ++i) {
    const Table& table = spec.tables[i];
    const double row_bytes = 4 * static_cast<double>(table.embedding_dim);
    weights += static_cast<double>(table.num_embeddings) * row_bytes;
    for (const Feature& feature : features_of(table)) {
      const double per_sample =
          table.max_pooling_factor.value_or(feature.pooling_factor * training.id_headroom);
      lookups += std::max(1.0, per_sample) * row_bytes * spec.topology.world_size * in_flight *
                 static_cast<double>(feature.batch_size.value_or(batch_per_rank(spec)));
    }
    if (std::max(weights, lookups) <= static_cast<double>(kMaxModelBytes)) continue;
    const bool by_weights = weights > lookups;
    fields_of(spec, i).fail(
        by_weights ? "num_embeddings" : "pooling_factor",
        by_weights ? fmt::to_string(table.num_embeddings) : fmt::to_string(table.pooling_factor),
        fmt::format("takes {} past the limit of {}",
                    by_weights ? "the tables' weights" : "the rows of the batches in flight",
                    format_bytes(kMaxModelBytes)),
        "check the table's rows, width and pooling factor, and the batch size");
  }
}

void validate_unique_names(const Spec& spec) {
  std::map<std::pair<std::string_view, std::string_view>, std::size_t> first_use;
  for (std::size_t i = 0; i < spec.tables.size(); ++i) {
    const Table& table = spec.tables[i];
    const auto [first, is_new] = first_use.try_emplace({table.module, table.name}, i);
    if (is_new) continue;
    Fields(FieldPath{.table = i})
        .fail("name", '"' + table.name + '"',
              fmt::format("duplicate: tables[{}] has the same name", first->second),
              "rename one, or tell them apart with \"module\"");
  }
}

void validate_colocated_ranks(const Spec& spec) {
  std::map<std::string_view, std::set<int>> shared_ranks;
  for (std::size_t i = 0; i < spec.tables.size(); ++i) {
    const Constraints& constraints = spec.tables[i].constraints;
    if (constraints.colocate.empty() || constraints.ranks.empty()) continue;
    const std::set<int> own(constraints.ranks.begin(), constraints.ranks.end());
    std::set<int>& shared = shared_ranks.try_emplace(constraints.colocate, own).first->second;
    std::erase_if(shared, [&](int rank) { return !own.contains(rank); });
    if (!shared.empty()) continue;
    fields_of(spec, i).fail(
        "constraints.ranks", fmt::format("[{}]", fmt::join(own, ", ")),
        fmt::format("has no rank in common with the other tables of colocate \"{}\"",
                    constraints.colocate),
        "allow the tables a common rank, or give them different labels");
  }
}

}  // namespace

void validate_tables(const Spec& spec) {
  if (spec.tables.empty()) throw FieldError("tables", "[]", "must list at least one table");
  if (spec.tables.size() > kMaxTables) {
    throw FieldError("tables", "", fmt::format("more than the limit of {} tables", kMaxTables));
  }
  for (std::size_t i = 0; i < spec.tables.size(); ++i) {
    validate_table(spec, spec.tables[i], fields_of(spec, i));
  }
  validate_total_size(spec);
  validate_unique_names(spec);
  validate_colocated_ranks(spec);
}

}  // namespace rowstow::internal
