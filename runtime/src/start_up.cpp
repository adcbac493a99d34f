#include "start_up.hpp"

#include <fmt/format.h>

#include "rowstow/spec/io.hpp"

namespace rowstow::runtime {
namespace {

// A rank that has started sends nothing. Another sends a letter, its message, a zero and its hint.
constexpr char kInputRefused = 'i', kEnvironmentFailed = 'e';

/// The options that change results or messages.
std::string shared_settings(const RuntimeOptions& options) {
  std::string text = fmt::format("{} {} {} {}", options.seed, static_cast<int>(options.bad_ids),
                                 options.average_gradients, options.microbatches);
  for (const auto& [name, table] : options.tables) {
    const Initializer first = table.initializer.value_or(Initializer{});
    text += fmt::format(" {} {} {} {} {} {}", name, table.frozen, table.initializer.has_value(),
                        first.is_normal, first.shift, first.scale);
    for (const auto& [feature, score] : table.feature_scores) {
      text += fmt::format(" {} {}", feature, score);
    }
  }
  return text;
}

std::vector<std::string> gather_or_abort(Context& context, const std::string& bytes) {
  try {
    return context.exchanger.all_gather(bytes);
  } catch (const EnvironmentError& error) {
    context.options.collectives->abort(error.what());
    throw;
  }
}

}  // namespace

void agree_on_start(Context& context, const Plan& plan) {
  const std::vector<std::string> failures = gather_or_abort(context, {});
  for (std::size_t rank = 0; rank < failures.size(); ++rank) {
    const std::string& failure = failures[rank];
    if (failure.empty()) continue;
    const std::size_t end = failure.rfind('\0');
    const std::string message = fmt::format("rank {}: {}", rank, failure.substr(1, end - 1));
    if (failure[0] == kInputRefused) throw InputError(message, failure.substr(end + 1));
    throw EnvironmentError(message, failure.substr(end + 1));
  }

  const std::pair<const char*, std::string> subjects[] = {
      {"specs", to_json(context.model.spec)},
      {"plans", to_json(Plan{.tables = plan.tables})},
      {"runtime options", shared_settings(context.options)}};
  for (const auto& [what, text] : subjects) {
    const std::vector<std::string> hashes = gather_or_abort(context, std::to_string(hash_of(text)));
    for (std::size_t rank = 1; rank < hashes.size(); ++rank) {
      if (hashes[rank] == hashes[0]) continue;
      throw InputError(fmt::format("ranks 0 and {} hold different {}", rank, what),
                       "give every rank the same files and settings");
    }
  }
}

void report_failed_start(const Spec& spec, std::shared_ptr<Device> device, Collectives& collectives,
                         const std::exception& error) {
  const auto* known = dynamic_cast<const Error*>(&error);
  const char kind =
      dynamic_cast<const InputError*>(&error) != nullptr ? kInputRefused : kEnvironmentFailed;
  const std::string failure =
      kind + std::string(error.what()) + '\0' + (known != nullptr ? known->hint() : "");
  // Out here, so that a failed exchange is aborted before these wait for it.
  std::optional<Arena> arena;
  std::optional<Exchanger> exchanger;
  try {
    if (!device) device = default_device_for(spec);
    const DeviceScope scope(*device);
    MemoryBytes chunks;
    chunks.hbm.exchange = chunks.host.workspace =
        padded_bytes((collectives.world_size() + 1) * kGatherChunkBytes);
    arena.emplace(*device, chunks, /*host_only=*/false, /*managed_tables=*/false);
    exchanger.emplace(*device, &collectives, *arena).all_gather(failure);
  } catch (const InputError&) {
    // The collectives do not work on this kind of device, and have sent nothing.
  } catch (const std::exception&) {
    collectives.abort(error.what());
  }
}

}  // namespace rowstow::runtime
