#pragma once

#include "answers.hpp"

namespace rowstow::python {

/// Adds one rank of the runtime. Tensors come as addresses, and a stream as its handle.
void bind_rank(nb::module_& module);

}  // namespace rowstow::python
