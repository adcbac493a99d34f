#pragma once

#include <nanobind/nanobind.h>

namespace rowstow::python {

/// Adds the profilers, for arrays and for files.
void bind_profiling(nanobind::module_& module);

}  // namespace rowstow::python
