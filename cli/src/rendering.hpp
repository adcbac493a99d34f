#pragma once

#include "command.hpp"
#include "rowstow/report/html.hpp"
#include "rowstow/report/text.hpp"
#include "spec_arguments.hpp"

namespace rowstow::cli {

TextOptions text_options(const SpecArguments& spec);
PageOptions page_options(const Command& command, const SpecArguments& spec, PlanOptions planning);

}  // namespace rowstow::cli
