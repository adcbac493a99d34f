#pragma once

namespace rowstow::cli {

/// From now on the first Ctrl-C only waits for `resume_interrupts`; a second one stops at once.
void hold_interrupts();
/// Ends the process if a Ctrl-C was held.
void resume_interrupts();

}  // namespace rowstow::cli
