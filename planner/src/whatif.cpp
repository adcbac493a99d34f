#include "rowstow/planner/whatif.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>
#include <tuple>

#include "find.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/proposers/internal/parallel.hpp"
#include "rowstow/spec/internal/settings.hpp"

namespace rowstow {
namespace {

using internal::setting_path;
using internal::SpecMaker;

void validate_question(const Question& question, const SearchOptions& search) {
  const auto require = [](bool holds, const char* name, double value, const char* range) {
    if (!holds) throw InputError(fmt::format("{} = {}: must be {}", name, value, range));
  };
  const double limit = question.max_cost_ms.value_or(1);
  require(limit > 0 && std::isfinite(limit), "max cost", limit, "above 0 ms");
  const double rate = question.min_samples_per_s.value_or(1);
  require(rate > 0 && std::isfinite(rate), "min samples per s", rate, "above 0");
  const double lost = question.max_lost_keys.value_or(1);
  require(lost > 0 && lost < 100, "max lost keys", lost, "a percentage above 0 and below 100");
  const double growth = question.yearly_growth.value_or(1);
  require(growth > -100 && growth != 0 && growth <= 1e4, "yearly growth", growth,
          "a percentage above -100 and up to 10000, and not 0");
  require(question.years >= 1 && question.years <= 20, "years", question.years, "from 1 to 20");
  require(question.max_devices >= 1 && question.max_devices <= 65536, "max devices",
          question.max_devices, "from 1 to 65536");
  require(search.threads >= 0 && search.threads <= 1024, "threads", search.threads,
          "from 1 to 1024, or 0 for all cores");
  const double effort = question.effort.value_or(0);
  require(effort >= 0 && effort <= 1e4, "effort", effort, "from 0 to 10000");
}

/// For `cheapest`, presets are candidates for one answer, not separate questions.
std::vector<std::string> variations_of(const Question& question, const SpecMaker& maker) {
  std::vector<std::string> variations;
  for (const std::string& variation : question.vary) {
    if (question.find != Goal::kCheapest || setting_path(variation) != "topology.hardware") {
      variations.push_back(variation);
      continue;
    }
    std::set<std::string> presets;
    for (const std::string& setting : internal::settings_of_variation(variation)) {
      presets.insert(maker.make({setting}).topology.hardware);
    }
    if (!std::ranges::equal(presets, maker.prices(), {}, {}, [](auto& p) { return p.first; })) {
      throw InputError(
          "cheapest compares the presets that have a price, and those are not the ones being "
          "varied",
          "give --price PRESET=USD for each preset to compare");
    }
  }
  return variations;
}

std::vector<Scenario> make_scenarios(const std::vector<Variant>& variants, const SpecMaker& maker,
                                     int threads) {
  std::vector<Scenario> scenarios(variants.size());
  // The first bad one is reported, whichever thread is faster.
  std::vector<std::exception_ptr> errors(variants.size());
  internal::parallel_for(static_cast<int>(variants.size()), threads, [&](int i) {
    try {
      scenarios[i] = maker.scenario(variants[i]);
    } catch (const InputError&) {
      errors[i] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
  return scenarios;
}

std::set<std::string> paths_in(const std::vector<Scenario>& scenarios) {
  std::set<std::string> paths;
  for (const Scenario& scenario : scenarios) {
    for (const std::string& setting : scenario.settings) paths.insert(setting_path(setting));
  }
  return paths;
}

/// Whether `matters(scenario, its spec without the path's settings)` holds for any scenario.
/// `if_invalid` is the answer for one where either spec is invalid.
template <class Matters>
bool path_matters(const std::string& path, const std::vector<Scenario>& scenarios,
                  const SpecMaker& maker, Matters matters, bool if_invalid = true) {
  // From the last, since the first value is often the spec's own.
  return std::any_of(scenarios.rbegin(), scenarios.rend(), [&](const Scenario& scenario) {
    std::vector<std::string> others = scenario.settings;
    if (std::erase_if(others, [&](const std::string& s) { return setting_path(s) == path; }) == 0) {
      return false;
    }
    try {
      return scenario.has_spec ? matters(scenario, maker.make(others)) : if_invalid;
    } catch (const InputError&) {
      return if_invalid;
    }
  });
}

void refuse_overridden(const std::vector<std::string>& variations,
                       const std::vector<Scenario>& scenarios, const SpecMaker& maker) {
  std::set<std::string> seen;
  for (const std::string& variation : variations) {
    const std::string path = setting_path(variation);
    if (!seen.insert(path).second) {
      throw InputError(path + " is varied twice", "list all its values at once: PATH=V1,V2");
    }
    const auto differs = [](const Scenario& scenario, const Spec& without) {
      return scenario.spec != without;
    };
    if (internal::settings_of_variation(variation).size() > 1 &&
        !path_matters(path, scenarios, maker, differs)) {
      throw InputError(
          fmt::format("varying {} changes nothing: every value gives the same spec", path),
          "another field or variation overrides it, or the values are equal");
    }
  }
}

/// Whether the scenario's plan is rated differently under the other spec.
bool changes_a_figure(const Scenario& scenario, const Spec& other, const PlanOptions& options) {
  const Spec& spec = scenario.spec;
  if (!scenario.feasible() || spec == other) return spec != other;
  const auto model = options.cost_model ? options.cost_model(other) : make_cost_model(other);
  const Evaluation& own = scenario.result.evaluation;
  const Evaluation rated = check(other, scenario.result.plan, *model);
  const auto rank_figures = [](const RankEstimate& rank) {
    return std::tie(rank.cost.ms, rank.cost.memory, rank.usable_hbm);
  };
  const auto keys = [](const Table& table) { return id_count(table); };
  return own.cost_ms != rated.cost_ms ||
         !std::ranges::equal(spec.tables, other.tables, {}, keys, keys) ||
         global_batch(spec) != global_batch(other) || own.step_ms != rated.step_ms ||
         spec.topology.price_per_device_hour != other.topology.price_per_device_hour ||
         !std::ranges::equal(spec.tables, other.tables, {}, &Table::constraints,
                             &Table::constraints) ||
         !std::ranges::equal(own.ranks, rated.ranks, {}, rank_figures, rank_figures) ||
         !std::ranges::equal(own.pools, rated.pools, {}, &PoolEstimate::capacity,
                             &PoolEstimate::capacity);
}

/// The tables that stay as they are although the path changes the training's optimizer.
std::vector<std::string> unreached_tables(const std::string& path,
                                          const std::vector<Scenario>& scenarios,
                                          const SpecMaker& maker) {
  std::vector<std::string> names;
  const auto collect = [&](const Scenario& scenario, const Spec& without) {
    const Spec& spec = scenario.spec;
    if (spec.training.optimizer == without.training.optimizer) return false;
    for (std::size_t i = 0; i < spec.tables.size(); ++i) {
      if (optimizer_of(spec, spec.tables[i]) != optimizer_of(without, without.tables.at(i)))
        continue;
      names.push_back(qualified_name(spec.tables[i]));
    }
    return true;
  };
  if (path.starts_with("training.optimizer"))
    path_matters(path, scenarios, maker, collect, /*if_invalid=*/false);
  return names;
}

void add_warnings(Study& study, const std::set<std::string>& varied, const SpecMaker& maker,
                  const PlanOptions& options) {
  const auto& scenarios = study.scenarios;
  for (const std::string& path : varied) {
    if (!path_matters(path, scenarios, maker, [&](const Scenario& scenario, const Spec& without) {
          return changes_a_figure(scenario, without, options);
        })) {
      study.warnings.push_back(fmt::format(
          "{} changed nothing: the spec has that value already, or no plan here depends on it",
          path));
    } else if (const auto names = unreached_tables(path, scenarios, maker); !names.empty()) {
      study.warnings.push_back(
          fmt::format("{} does not change these tables, which set it themselves: {}", path,
                      internal::listed(names)));
    }
  }
  for (const auto& price : maker.prices()) {
    const auto uses = [&](const Scenario& s) { return s.spec.topology.hardware == price.first; };
    if (study.question.find == Goal::kCheapest || std::ranges::any_of(scenarios, uses)) continue;
    study.warnings.push_back(
        fmt::format("the price of {} is unused: no scenario has that hardware", price.first));
  }
}

void plan_all(Study& study, const PlanOptions& options) {
  internal::plan_each(study.scenarios.size(), "scenarios", options,
                      [&](std::size_t i, const PlanOptions& each) {
                        internal::plan_scenario(study.scenarios[i], study.question, each);
                      });
  internal::share_plans(study, options);
}

void find_all(Study& study, const std::vector<Scenario>& starts, const SpecMaker& maker,
              const PlanOptions& options) {
  const Question& question = study.question;
  std::vector<internal::Findings> all(starts.size());
  internal::plan_each(starts.size(), "questions", options,
                      [&](std::size_t i, const PlanOptions& each) {
                        all[i] = internal::find_answer(question, maker, starts[i], each);
                      });
  for (std::size_t i = 0; i < starts.size(); ++i) {
    Answer answer = all[i].answer;
    if (answer.best && question.confidence) {
      answer.confidence = internal::confidence_in(all[i], question, maker, starts[i], options);
    }
    internal::renumber(answer, [&](std::size_t own) { return study.scenarios.size() + own; });
    study.answers.push_back(std::move(answer));
    std::ranges::move(all[i].candidates, std::back_inserter(study.scenarios));
  }
}

void mark_pareto_front(Study& study) {
  const auto size_of_table = [](const Table& table) {
    return std::tuple(table.num_embeddings, physical_rows(table), id_count(table),
                      table.embedding_dim, total_pooling_factor(table));
  };
  std::vector<const Spec*> models;
  for (Scenario& scenario : study.scenarios) {
    const auto same = std::ranges::find_if(models, [&](const Spec* spec) {
      return std::ranges::equal(spec->tables, scenario.spec.tables, {}, size_of_table,
                                size_of_table);
    });
    scenario.model = static_cast<int>(same - models.begin());
    if (same == models.end()) models.push_back(&scenario.spec);
  }
  study.priced = std::ranges::any_of(study.scenarios, &Scenario::feasible) &&
                 std::ranges::all_of(study.scenarios, [](const Scenario& scenario) {
                   return !scenario.feasible() || scenario.usd_per_hour();
                 });
  for (Scenario& scenario : study.scenarios) {
    const double expense = study.expense(scenario);
    const double speed = scenario.samples_per_s();
    scenario.pareto = scenario.passes() && !scenario.rough &&
                      std::ranges::none_of(study.scenarios, [&](const Scenario& other) {
                        return other.passes() && other.model == scenario.model &&
                               study.expense(other) <= expense && other.samples_per_s() >= speed &&
                               (study.expense(other) < expense || other.samples_per_s() > speed);
                      });
  }
}

/// Keeps the spec's defaults that every scenario has too.
void drop_varied_defaults(Study& study) {
  const std::set<std::string> paths = paths_in(study.scenarios);
  std::erase_if(study.defaults_used, [&](const UsedDefault& used) {
    const std::string& key = used.key;
    const auto other_hosts = [&](const Scenario& s) {
      return s.has_spec && used.value != fmt::to_string(s.spec.topology.local_world_size);
    };
    const auto sets_it = [&](const std::string& p) { return p == key || p.ends_with("." + key); };
    return std::ranges::any_of(paths, sets_it) ||
           (key.starts_with("ddr_per_") && paths.contains("topology.hardware")) ||
           (key == "local_world_size" && std::ranges::any_of(study.scenarios, other_hosts));
  });
}

/// When nothing fits, looks for what would help the scenario that lacks the smallest share.
void suggest_fixes(Study& study, const PlanOptions& options) {
  if (std::ranges::any_of(study.scenarios, &Scenario::feasible)) return;
  Scenario& nearest = *std::ranges::min_element(study.scenarios, {}, [](const Scenario& scenario) {
    const Diagnosis& diagnosis = scenario.result.diagnosis;
    return !scenario.has_spec ? HUGE_VAL
                              : static_cast<double>(diagnosis.needed) /
                                    static_cast<double>(diagnosis.available + 1);
  });
  if (!nearest.has_spec) return;
  nearest.result.diagnosis.fixes = plan(nearest.spec, options).diagnosis.fixes;
}

}  // namespace

Study whatif(const SpecSource& source, const Question& question, const PlanOptions& options) {
  validate_question(question, options.search);
  const SpecMaker maker(source, question.prices);
  const std::vector<std::string> variations = variations_of(question, maker);
  std::vector<Scenario> scenarios = make_scenarios(
      internal::combinations(internal::variants_by_year(question, maker), variations), maker,
      options.search.threads);
  refuse_overridden(variations, scenarios, maker);
  if (question.max_lost_keys && std::ranges::none_of(scenarios, [](const Scenario& scenario) {
        return scenario.lost_key_share().has_value();
      })) {
    throw InputError("--max-lost-keys would have no effect: no table is hashed", "leave it out");
  }
  internal::require_searchable(question, maker, scenarios);
  const std::set<std::string> varied = paths_in(scenarios);

  Study study{.question = question,
              .effort = question.effort.value_or(1),
              .defaults_used = maker.defaults_used()};
  PlanOptions each = options;
  each.search.effort = study.effort;
  each.suggest_fixes = false;
  if (question.find) {
    find_all(study, scenarios, maker, each);
  } else {
    study.scenarios = std::move(scenarios);
    plan_all(study, each);
    each.suggest_fixes = true;
    if (options.suggest_fixes) suggest_fixes(study, each);
  }
  mark_pareto_front(study);
  drop_varied_defaults(study);
  add_warnings(study, varied, maker, options);
  return study;
}

Study whatif(const Spec& spec, const Question& question, const PlanOptions& options) {
  return whatif(source_of(spec), question, options);
}

}  // namespace rowstow
