#pragma once

#include "answers.hpp"
#include "rowstow/runtime/export.hpp"

namespace rowstow::python {

std::optional<ExportType> export_type(const std::optional<std::string>& name);

/// Adds exports from checkpoints, and their reader.
void bind_exports(nb::module_& module);

}  // namespace rowstow::python
