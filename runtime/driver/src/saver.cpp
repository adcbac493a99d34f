#include "saver.hpp"

#include <fmt/format.h>

#include <random>

namespace rowstow::driver {

Saver::Saver(Runtime& runtime, const RunOptions& options, const Feed& feed, Metadata loaded)
    : runtime_(runtime),
      options_(options),
      feed_(feed),
      loaded_(std::move(loaded)),
      first_step_(runtime.step()),
      saved_step_(first_step_) {
  if (options.save.empty()) return;
  runtime.check_save(options.save,
                     {.overwrite = options.overwrite, .repeated = options.save_every.has_value()});
}

void Saver::save_into(const std::filesystem::path& folder) {
  const bool leads = runtime_.rank() == 0;
  const Bookmark bookmark = leads ? feed_.bookmark(runtime_.step() - first_step_) : Bookmark{};
  const Metadata metadata = with_bookmark(loaded_, bookmark);
  runtime_.save(folder, metadata, {.overwrite = options_.overwrite});
  save_draw_memory(folder, metadata, bookmark);
  // Under MPI, a rank that exits with an error ends the others.
  runtime_.all_gather({});
}

void Saver::save() {
  if (options_.save.empty() || runtime_.step() == saved_step_) return;
  try {
    save_into(options_.save);
    saved_step_ = runtime_.step();
  } catch (const InputError& error) {
    std::filesystem::path beside = std::filesystem::absolute(options_.save).lexically_normal();
    if (!beside.has_filename()) beside = beside.parent_path();
    beside += runtime_.all_gather(
        fmt::format("-step-{}-{:08x}", runtime_.step(), std::random_device{}()))[0];
    save_into(beside);
    throw InputError(fmt::format("{}; so this run's step {} is saved in {}", error.what(),
                                 runtime_.step(), beside.string()),
                     "give each run its own folder, or let the last one win with --overwrite");
  }
}

void Saver::save_and_throw(const std::exception_ptr& failure) {
  save();
  if (!has_saved()) std::rethrow_exception(failure);
  const auto message = [&](const Error& error) {
    return fmt::format("{}; step {} is saved in {}", error.what(), saved_step_,
                       options_.save.string());
  };
  const auto hint = [&](const Error& error) {
    return fmt::format("{}{}go on with --load {}", error.hint(),
                       error.hint().empty() ? "" : "; then ", options_.save.string());
  };
  try {
    std::rethrow_exception(failure);
  } catch (const InputError& error) {
    throw InputError(message(error), hint(error));
  } catch (const EnvironmentError& error) {
    throw EnvironmentError(message(error), hint(error));
  }
}

}  // namespace rowstow::driver
