#pragma once

#include <exception>

#include "command.hpp"

namespace rowstow::cli {

/// Prints the error and its hint, with `json` also as a document, and gives the exit status.
Exit report_failure(const std::exception& error, bool json);

}  // namespace rowstow::cli
