#pragma once

#include "rowstow/driver/driver.hpp"

namespace rowstow::cli {

/// Prints what a run measured beside what the plan predicts.
void report_run(const Spec& spec, const Plan& plan, const driver::RunReport& report, bool json);

}  // namespace rowstow::cli
