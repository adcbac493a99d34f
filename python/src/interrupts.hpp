#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <optional>
#include <utility>

#include "rowstow/planner/planner.hpp"

namespace rowstow::python {

namespace nb = nanobind;

/// How to search, as Python gives it.
struct Search {
  PlanOptions options;
  /// None, or a function of the stage and the share that is done.
  nb::object progress = nb::none();
};

/// Lets Python's signal handlers and a progress function run during work that has released the GIL.
class Interrupts {
 public:
  explicit Interrupts(nb::handle progress) : progress_(progress) {}

  /// Called without the GIL. False once Python has raised an exception.
  bool poll(std::string_view stage, double done);
  /// Throws that exception, if there is one.
  void rethrow();

 private:
  nb::handle progress_;
  std::chrono::steady_clock::time_point next_poll_;
  std::optional<nb::python_error> raised_;
};

/// Returns `work(options)`, run without the GIL. Ctrl-C cancels it.
template <class Work>
auto interruptibly(const Search& search, Work work) {
  Interrupts interrupts(search.progress);
  PlanOptions options = search.options;
  options.search.progress = [&](std::string_view stage, double done) {
    return interrupts.poll(stage, done);
  };
  try {
    auto result = [&] {
      const nb::gil_scoped_release released;
      return work(options);
    }();
    interrupts.rethrow();
    return result;
  } catch (const Cancelled&) {
    interrupts.rethrow();
    throw;
  }
}

}  // namespace rowstow::python
