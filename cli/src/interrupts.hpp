#pragma once

namespace rowstow::cli {

/// From now on Ctrl-C, SIGTERM and SIGHUP only wait for `resume_interrupts`. A second Ctrl-C stops
/// at once. The first prints a note with `action`, which must be a literal.
void hold_interrupts(const char* action);
bool interrupt_is_held();
/// Ends the process by the signal that was held, if any.
void resume_interrupts();

}  // namespace rowstow::cli
