#include "interrupts.hpp"

namespace rowstow::python {

bool Interrupts::poll(std::string_view stage, double done) {
  using namespace std::chrono_literals;
  // Rarely, because a busy Python thread keeps the GIL for 5 ms each time.
  if (raised_ || std::chrono::steady_clock::now() < next_poll_) return !raised_;
  const nb::gil_scoped_acquire acquired;
  try {
    if (PyErr_CheckSignals() != 0) nb::raise_python_error();
    if (!progress_.is_none()) progress_(nb::str(stage.data(), stage.size()), done);
  } catch (nb::python_error& error) {
    raised_.emplace(std::move(error));
  }
  next_poll_ = std::chrono::steady_clock::now() + 100ms;
  return !raised_;
}

void Interrupts::rethrow() {
  if (raised_) throw std::move(*raised_);
}

}  // namespace rowstow::python
