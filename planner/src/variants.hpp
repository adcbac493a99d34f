#pragma once

// From a question to specs.

#include <string>
#include <vector>

#include "rowstow/planner/whatif.hpp"

namespace rowstow::internal {

/// One `PATH=V1,V2,...` as its settings.
std::vector<std::string> settings_of_variation(const std::string& variation);
/// Each variant with each combination of the variations' values; the last varies fastest.
std::vector<Variant> combinations(const std::vector<Variant>& variants,
                                  const std::vector<std::string>& variations);

class SpecMaker;

/// The settings that make the question's `grow` this many times as large in the spec.
std::vector<std::string> growth_settings(const Question& question, const Spec& spec,
                                         const std::string& factor);
/// The question's variants, each for every year if it has a yearly growth.
std::vector<Variant> variants_by_year(const Question& question, const SpecMaker& maker);

/// Makes the specs of one question. It refers to the source.
class SpecMaker {
 public:
  SpecMaker(const SpecSource& source, const std::map<std::string, double>& prices);

  /// Throws InputError.
  Spec make(const std::vector<std::string>& settings) const {
    return scenario({{}, settings}).spec;
  }
  /// Not yet planned. Throws InputError.
  Scenario scenario(const Variant& variant) const;
  /// By each preset's own spelling.
  const std::map<std::string, double>& prices() const { return prices_; }
  const std::vector<UsedDefault>& defaults_used() const { return defaults_used_; }

 private:
  const SpecSource& source_;
  mutable SpecFiles files_;
  std::map<std::string, double> prices_;
  std::vector<UsedDefault> defaults_used_;
};

}  // namespace rowstow::internal
