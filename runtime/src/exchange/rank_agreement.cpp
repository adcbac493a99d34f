#include "exchange/rank_agreement.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "rowstow/spec/io.hpp"

namespace rowstow::runtime {
namespace {

// A status is one of these letters. A failure's message follows, then a zero and its hint.
constexpr char kWorking = 'w', kDone = 'd', kBadInput = 'i', kFailed = 'e';

std::string status_of(const std::exception& error) {
  const auto* known = dynamic_cast<const Error*>(&error);
  const char kind = dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kFailed;
  return kind + std::string(error.what()) + '\0' + (known != nullptr ? known->hint() : "");
}

void throw_if_failed(const std::string& status, const std::string& prefix = {}) {
  if (status[0] == kDone || status[0] == kWorking) return;
  const std::size_t end = status.rfind('\0');
  const std::string message = prefix + status.substr(1, end - 1);
  if (status[0] == kBadInput) throw InputError(message, status.substr(end + 1));
  throw EnvironmentError(message, status.substr(end + 1));
}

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

void agree_on_start(Context& context) {
  const std::vector<std::string> statuses = gather_or_abort(context, {kDone});
  for (std::size_t rank = 0; rank < statuses.size(); ++rank) {
    throw_if_failed(statuses[rank], fmt::format("rank {}: ", rank));
  }

  const std::pair<const char*, std::string> subjects[] = {
      {"specs", to_json(context.plan.spec)},
      {"plans", to_json(*context.placement)},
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
    exchanger.emplace(*device, &collectives, *arena).all_gather(status_of(error));
  } catch (const InputError&) {
    // The collectives do not work on this kind of device, and have sent nothing.
  } catch (const std::exception&) {
    collectives.abort(error.what());
  }
}

bool CollectiveSection::report(const std::string& status) {
  all_know_ = true;  // of anything that is thrown from here
  bool done = true;
  for (const std::string& each : context_.exchanger.all_gather(status)) {
    done = done && each[0] == kDone;
    throw_if_failed(each);
  }
  all_know_ = false;
  last_report_ = std::chrono::steady_clock::now();
  return done;
}

void CollectiveSection::heartbeat() {
  if (context_.plan.world_size == 1) return;
  const Timeout quiet = std::chrono::steady_clock::now() - last_report_;
  if (quiet > context_.options.collectives->timeout() / 8) report({kWorking});
}

std::vector<std::string> CollectiveSection::run(const std::function<std::string()>& work) {
  last_report_ = std::chrono::steady_clock::now();
  std::string result;
  std::string status{kDone};
  try {
    result = work();
  } catch (const Error& error) {
    if (all_know_) throw;
    status = status_of(error);
  } catch (const std::filesystem::filesystem_error& error) {
    status = kFailed + error.path1().string() + ": " + error.code().message() + '\0';
  }
  while (!report(status)) {
  }
  return context_.exchanger.all_gather(result);
}

}  // namespace rowstow::runtime
