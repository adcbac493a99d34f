#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <span>

#include "readers.hpp"
#include "rowstow/base/internal/text.hpp"

namespace rowstow::internal {
namespace {

/// The keys that ask for something that some types do not do. `epsilon` is not one: it only keeps
/// a division safe, and SGD has none.
constexpr std::array<std::string_view, 4> kTypedKeys{"beta1", "beta2", "weight_decay_mode",
                                                     "initial_accumulator_value"};

/// Whether an optimizer of this type does what `given` says under the key.
bool honours(OptimizerType type, std::string_view key, const Optimizer& given) {
  using enum OptimizerType;
  const Optimizer usual;
  if (key == "beta1") return type == kAdam || given.beta1 == usual.beta1;
  if (key == "beta2") return type == kAdam || given.beta2 == usual.beta2;
  if (key == "initial_accumulator_value") {
    return type == kAdagrad || type == kRowwiseAdagrad || given.initial_accumulator_value == 0;
  }
  // Under SGD the two modes are the same arithmetic.
  const bool decoupled = given.weight_decay_mode == WeightDecayMode::kDecoupled;
  return given.weight_decay == 0 || type != (decoupled ? kAdagrad : kAdam);
}

/// rowstow saves an optimizer with all of these keys, whatever its type.
bool is_saved_form(const Node& node) {
  return std::ranges::all_of(std::array{"type", "learning_rate", "epsilon", "beta1", "beta2",
                                        "weight_decay", "weight_decay_mode"},
                             [&](const char* key) { return node.find(key).has_value(); });
}

[[noreturn]] void refuse_idle(const Node& value, std::string_view key, const Optimizer& reached) {
  std::vector<OptimizerType> users;
  for (OptimizerType type : all_values<OptimizerType>()) {
    if (type != OptimizerType::kNone && honours(type, key, reached)) users.push_back(type);
  }
  value.fail(fmt::format("would have no effect on {}", name_of(reached.type)),
             "remove it, or train with one of " + listed(users));
}

/// `reached` are the tables that take their optimizer's keys from `owner`, unless they have their
/// own. Inference is let off, as it uses no key at all.
void refuse_idle_keys(const Node& owner, const Spec& spec, std::span<const Table> reached,
                      const ReadContext& context) {
  const auto node = owner.find("optimizer");
  if (!node || !node->is_object()) return;
  const bool written_for_type = !context.retypes_optimizer && !is_saved_form(*node);
  for (const std::string_view key : kTypedKeys) {
    const auto value = node->find(key);
    if (!value) continue;
    const auto is_used = [&](const Table& table) {
      const Optimizer& optimizer = optimizer_of(spec, table);
      return optimizer.type == OptimizerType::kNone || honours(optimizer.type, key, optimizer);
    };
    // A setting may have gone to another object than this one, so any table's use will do.
    const bool is_set = std::ranges::count(context.optimizer_keys_set, key) > 0;
    if ((written_for_type && std::ranges::none_of(reached, is_used)) ||
        (is_set && std::ranges::none_of(spec.tables, is_used))) {
      refuse_idle(*value, key, optimizer_of(spec, reached.front()));
    }
  }
}

}  // namespace

Optimizer read_optimizer(const Node& node, Optimizer base) {
  if (!node.is_object()) {
    base.type = node.as<OptimizerType>();
    return base;
  }
  node.allow_only({"type", "learning_rate", "epsilon", "beta1", "beta2", "weight_decay",
                   "weight_decay_mode", "initial_accumulator_value"});
  node.read("type", base.type);
  node.read("learning_rate", base.learning_rate);
  node.read("epsilon", base.epsilon);
  node.read("beta1", base.beta1);
  node.read("beta2", base.beta2);
  node.read("weight_decay", base.weight_decay);
  node.read("weight_decay_mode", base.weight_decay_mode);
  node.read("initial_accumulator_value", base.initial_accumulator_value);
  return base;
}

void refuse_idle_optimizer_keys(const Node& root, const Spec& spec, const ReadContext& context) {
  refuse_idle_keys(root.require("training"), spec, spec.tables, context);
  if (const auto defaults = root.find("defaults")) {
    refuse_idle_keys(*defaults, spec, spec.tables, context);
  }
  const std::vector<Node> tables = root.require("tables").elements();
  for (std::size_t i = 0; i < tables.size(); ++i) {
    refuse_idle_keys(tables[i], spec, std::span(spec.tables).subspan(i, 1), context);
  }
}

}  // namespace rowstow::internal
