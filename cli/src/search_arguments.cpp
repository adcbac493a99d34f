#include "search_arguments.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "rowstow/spec/error.hpp"

namespace rowstow::cli {
namespace {

template <NamedEnum Enum>
Argument choice(const char* names, const char* help, decltype(Argument::target) target) {
  const auto values = names_of(Enum{});
  return {names, help, target, "NAME", false, {values.begin(), values.end()}};
}

/// The parser has checked the name.
template <NamedEnum Enum>
Enum named(const std::string& name) {
  return from_name<Enum>(name).value_or(Enum{});
}

}  // namespace

std::vector<Argument> SearchArguments::after(std::vector<Argument> arguments) {
  arguments.insert(
      arguments.end(),
      {{"--proposer", "The algorithm that chooses each table's sharding; auto by default",
        &proposer_, "NAME", false, proposer_names()},
       {"--effort", "Multiplies how long the auto proposer searches; 1 by default", &effort_, "X"},
       {"--threads", "Threads to use; all cores by default. It changes no result", &search_.threads,
        "N"},
       {"--seed", "Seeds the search; 0 by default", &seed_, "N"},
       choice<Partitioner>("--partitioner", "How shards are first packed; greedy by default",
                           &partitioner_),
       choice<LineSearch>("--budget-search",
                          "How the cache budget is searched for; luus_jaakola by default",
                          &budget_search_),
       {"--probes", "Cache budgets to try; 16 by default", &search_.probes, "N"},
       choice<Technique>("--without",
                         "Switch off a technique of the auto proposer; may be repeated",
                         &disabled_)});
  return arguments;
}

void SearchArguments::refuse_idle_options() const {
  const SearchArguments usual;
  const auto refuse = [&](const char* options) {
    return InputError(fmt::format("{} would have no effect on --proposer {}", options, proposer_),
                      "leave one of them out");
  };
  const bool probes_budgets = proposer_ == "auto" || proposer_ == "scaleup";
  if (!probes_budgets &&
      (search_.probes != usual.search_.probes || budget_search_ != usual.budget_search_)) {
    throw refuse("--probes and --budget-search");
  }
  if (proposer_ == "exhaustive" && partitioner_ != usual.partitioner_)
    throw refuse("--partitioner");
  // These two narrow the options of every proposer.
  const auto is_autos = [](const std::string& name) {
    const auto technique = named<Technique>(name);
    return technique != Technique::kAllWidths && technique != Technique::kCacheSizing;
  };
  if (proposer_ != "auto" && std::ranges::any_of(disabled_, is_autos)) throw refuse("--without");
}

PlanOptions SearchArguments::options(ProgressBar& bar) const {
  refuse_idle_options();
  PlanOptions options{.proposer = make_proposer(proposer_), .search = search_};
  options.search.effort = effort_.value_or(search_.effort);
  options.search.seed = static_cast<std::uint64_t>(seed_);
  options.search.partitioner = named<Partitioner>(partitioner_);
  options.search.budget_search = named<LineSearch>(budget_search_);
  for (const std::string& name : disabled_)
    options.search.disabled.push_back(named<Technique>(name));
  options.search.progress = [&bar](std::string_view stage, double done) {
    bar.update(stage, done);
    return true;
  };
  return options;
}

}  // namespace rowstow::cli
