// Changes that make a spec plannable. Each is tried as the very settings that are reported.

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "diagnosis.hpp"
#include "problem.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/capacity.hpp"

namespace rowstow::internal {
namespace {

using Settings = std::vector<std::string>;

constexpr std::size_t kMaxFixes = 3;
/// Beyond this many tables, one setting for all of them is offered.
constexpr std::size_t kMaxNamedTables = 4;

class FixFinder {
 public:
  FixFinder(const Spec& spec, const PlanResult& failure, const PlanOptions& options)
      : spec_(spec), failure_(failure), options_(options) {
    // What this short search finds, the default one finds too: it begins the same way.
    quick_.cost_model = options.cost_model;
    quick_.suggest_fixes = false;
    quick_.search = {
        .effort = 0, .threads = options.search.threads, .disabled = {Technique::kStress}};
    if (options.search.progress) {
      quick_.search.progress = [&](std::string_view, double) {
        return options_.search.progress("looking for fixes", 0.99);
      };
    }
  }

  std::vector<Fix> run() {
    const bool narrowed = (options_.proposer && options_.proposer->name() != "auto") ||
                          !options_.search.disabled.empty();
    if (narrowed && failure_.status == Status::kNotFound) offer("use the default search", {});
    for (auto kind : {&FixFinder::lift_a_constraint, &FixFinder::drop_spare_capacity,
                      &FixFinder::add_host_memory, &FixFinder::add_devices,
                      &FixFinder::shrink_optimizer, &FixFinder::shrink_type, &FixFinder::add_hbm}) {
      if (fixes_.size() < kMaxFixes) (this->*kind)();
    }
    if (fixes_.empty()) {
      offer("lift all the tables' constraints", {"tables[*].constraints=null"});
    }
    return fixes_;
  }

 private:
  /// Whether the weights and their state, uncut, leave any room. It takes no search.
  static bool may_fit(const Spec& spec) {
    const Topology& topology = spec.topology;
    double room = static_cast<double>(topology.ddr_per_host.value_or(0)) * topology.host_count();
    for (int rank = 0; rank < topology.world_size; ++rank) {
      room += static_cast<double>(usable_hbm(spec, rank) +
                                  device_figures(topology, rank).ddr.value_or(0));
    }
    for (const Table& table : spec.tables) {
      const std::int64_t state = state_floats(optimizer_of(spec, table).type, table.embedding_dim);
      room -= static_cast<double>(physical_rows(table)) *
              static_cast<double>(table.embedding_dim * size_of(table.data_type) + 4 * state);
    }
    return room >= 0;
  }

  double size() const {
    return static_cast<double>(spec_.tables.size()) * spec_.topology.world_size;
  }
  bool is_large() const { return size() > 1e5; }

  /// One of the default search's starts, with no bound and no reason for a failure.
  std::optional<double> greedy_cost(const Spec& spec) const {
    const Problem problem(spec, quick_);
    const Proposal proposal = make_proposer("greedy")->propose(problem.search);
    if (!proposal.found()) return std::nullopt;
    const Evaluation rated =
        check(problem.spec, problem.plan_of(proposal, "greedy"), *problem.model);
    return rated.valid() ? std::optional(rated.cost_ms) : std::nullopt;
  }

  std::optional<double> cost_with(const Settings& settings) {
    if (const auto known = costs_.find(settings); known != costs_.end()) return known->second;
    return costs_[settings] = search_with(settings);
  }

  std::optional<double> search_with(const Settings& settings) {
    try {
      const Spec changed = with_settings(spec_, settings);
      if (!may_fit(changed) || searches_left_ == 0) return std::nullopt;
      --searches_left_;
      if (is_large() && changed.cost_model == CostModelKind::kNative) return greedy_cost(changed);
      const PlanResult result = plan(changed, quick_);
      if (result.found()) return result.evaluation.cost_ms;
    } catch (const InputError&) {
      // The change breaks another rule of the spec, so it is no fix.
    }
    return std::nullopt;
  }

  bool offer(const std::string& description, const Settings& settings) {
    const auto cost = cost_with(settings);
    if (cost) fixes_.push_back({description, settings, *cost});
    return cost.has_value();
  }

  /// The least amount above `present`, to 2%, whose settings give a plan.
  template <class SettingsFor>
  std::optional<std::int64_t> least_amount(std::int64_t present, std::int64_t limit,
                                           SettingsFor settings_for) {
    std::int64_t fails = present;
    std::int64_t works = present;
    do {
      if (works >= limit) return std::nullopt;
      fails = works;
      works = std::min(limit, std::max<std::int64_t>(2 * works, 1));
    } while (!cost_with(settings_for(works)));
    while (works - fails > std::max<std::int64_t>(1, works / 50)) {
      const std::int64_t middle = (fails + works) / 2;
      (cost_with(settings_for(middle)) ? works : fails) = middle;
    }
    return works;
  }

  /// Sets one constraint of the tables in conflict that have it, or of all tables.
  bool offer_constraint(const std::string& key, const std::string& value,
                        const std::string& action) {
    const std::set<std::string> blamed(failure_.diagnosis.tables.begin(),
                                       failure_.diagnosis.tables.end());
    std::vector<std::string> names;
    for (std::size_t index : table_order(spec_)) {
      const Table& table = spec_.tables[index];
      if (blamed.contains(qualified_name(table)) &&
          std::ranges::count(constraint_keys(table.constraints), key) > 0) {
        names.push_back(qualified_name(table));
      }
    }
    const auto offer_for = [&](const std::vector<std::string>& patterns, const std::string& which) {
      Settings settings;
      for (const std::string& name : patterns) {
        settings.push_back(fmt::format("tables[{}].constraints.{}={}", name, key, value));
      }
      return offer(fmt::format("{} for {}", action, which), settings);
    };
    if (names.empty()) return false;
    const bool few = names.size() <= kMaxNamedTables;
    return (few && names.size() > 1 && offer_for({names.front()}, names.front())) ||
           (few && offer_for(names, listed(names))) || offer_for({"*"}, "all tables");
  }

  void lift_a_constraint() {
    const auto& keys = failure_.diagnosis.constraints;
    const auto has = [&](const char* key) { return std::ranges::count(keys, key) > 0; };
    const auto lift = [&](const char* key) {
      return has(key) && offer_constraint(key, "null", fmt::format("lift {}", key));
    };
    // Splitting keeps rows in HBM, so it comes before offloading.
    const bool split = has("sharding_types") &&
                       (offer_constraint("sharding_types", "row_wise", "allow row_wise sharding") ||
                        lift("sharding_types"));
    const char* offloading =
        failure_.diagnosis.resource == Resource::kHbm
            ? "allow offloading to host memory (fused_uvm_caching or fused_uvm)"
            : "allow every kernel";
    if (split || lift("colocate") || lift("ranks") || lift("cache_load_factor") ||
        (has("compute_kernels") && offer_constraint("compute_kernels", "null", offloading)) ||
        lift("min_cache_load_factor") || lift("max_partition") || lift("exchanges")) {
      return;
    }
    offer_constraint("min_partition", "4", "allow narrower column shards");
  }

  /// Never below what the keys need: that would fit by losing them.
  void drop_spare_capacity() {
    Settings settings;
    std::vector<std::string> changes;
    for (std::size_t index : table_order(spec_)) {
      const Table& table = spec_.tables[index];
      if (!table.hashing) continue;
      const std::int64_t rows = suggested_capacity(id_count(table), table.hashing->bucket_rows);
      if (rows >= table.num_embeddings) continue;
      settings.push_back(fmt::format("tables[{}].num_embeddings={}", qualified_name(table), rows));
      changes.push_back(fmt::format("{} rows for {}", rows, qualified_name(table)));
    }
    if (settings.empty()) return;
    offer("give hashed tables only the capacity that their keys need: " + listed(changes),
          settings);
  }

  void add_memory(const char* key, Bytes present, std::int64_t max_gib, const char* what) {
    const auto settings_for = [&](std::int64_t gib) {
      return Settings{fmt::format("topology.{}={}GiB", key, gib)};
    };
    if (searches_left_ > 20 && !cost_with(settings_for(max_gib))) return;
    if (const auto gib = least_amount(present / kGiB, max_gib, settings_for)) {
      offer(fmt::format("provide {} GiB of {} instead of {}", *gib, what, format_bytes(present)),
            settings_for(*gib));
    }
  }

  void add_host_memory() {
    const Topology& topology = spec_.topology;
    constexpr std::int64_t kMaxGib = std::int64_t{1} << 20;
    if (topology.ddr_per_host) {
      add_memory("ddr_per_host", *topology.ddr_per_host, kMaxGib, "host memory per host");
    } else {
      add_memory("ddr_per_rank", topology.ddr_per_rank.value_or(0),
                 kMaxGib / topology.local_world_size, "host memory per rank");
    }
  }

  void add_hbm() {
    if (spec_.topology.compute_device != ComputeDevice::kCuda) return;
    add_memory("hbm", spec_.topology.hbm, 4 * spec_.topology.hbm / kGiB + 1, "HBM per device");
  }

  void add_devices() {
    constexpr int kMaxRanks = 4096;
    const Topology& topology = spec_.topology;
    const int world = topology.world_size;
    const bool may_grow = topology.host_count() == 1 && topology.full_host_size == 0;
    const int local =
        std::max(topology.host_capacity(), may_grow ? default_host_size(topology.hardware) : 0);
    const auto offer_world = [&](int devices, const Settings& settings) {
      return offer(fmt::format("use {} devices, {} more", devices, devices - world), settings);
    };
    // A lone host that is not full grows first.
    for (int devices = world + 1; topology.host_count() == 1 && devices <= local; ++devices) {
      if (offer_world(devices, {fmt::format("topology.world_size={}", devices),
                                fmt::format("topology.local_world_size={}", devices)})) {
        return;
      }
    }
    const auto settings_for = [&](std::int64_t hosts) {
      return Settings{fmt::format("topology.world_size={}", hosts * local),
                      fmt::format("topology.local_world_size={}", local)};
    };
    const int limit = std::min(kMaxRanks / local, 16 * topology.host_count());
    if (const auto hosts = least_amount(topology.host_count(), limit, settings_for)) {
      offer_world(static_cast<int>(*hosts) * local, settings_for(*hosts));
    }
  }

  void shrink_optimizer() {
    const auto state = [](OptimizerType type) { return state_floats(type, 2); };
    std::int64_t largest = 0;
    for (const Table& table : spec_.tables)
      largest = std::max(largest, state(optimizer_of(spec_, table).type));
    const bool overridden =
        std::ranges::any_of(spec_.tables, [](const Table& t) { return t.optimizer.has_value(); });
    for (OptimizerType type :
         {OptimizerType::kAdagrad, OptimizerType::kRowwiseAdagrad, OptimizerType::kSgd}) {
      Settings settings{fmt::format("training.optimizer.type={}", name_of(type))};
      if (overridden) settings.push_back(fmt::format("tables[*].optimizer={}", name_of(type)));
      if (state(type) < largest &&
          offer(fmt::format("train with {}, which keeps less state", name_of(type)), settings)) {
        return;
      }
    }
  }

  void shrink_type() {
    if (std::ranges::count(spec_.tables, DataType::kFp32, &Table::data_type) == 0) return;
    offer("store the tables as fp16", {"tables[*].data_type=fp16"});
  }

  const Spec& spec_;
  const PlanResult& failure_;
  const PlanOptions& options_;
  PlanOptions quick_;
  std::vector<Fix> fixes_;
  std::map<Settings, std::optional<double>> costs_;
  /// Few on a large problem, so that a "no" takes little longer than a plan.
  int searches_left_ = static_cast<int>(std::clamp(2e6 / size(), 4.0, 80.0));
};

}  // namespace

std::vector<Fix> find_fixes(const Spec& spec, const PlanResult& failure,
                            const PlanOptions& options) {
  return FixFinder(spec, failure, options).run();
}

}  // namespace rowstow::internal
