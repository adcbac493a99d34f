#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "interrupts.hpp"
#include "rowstow/planner/whatif.hpp"

namespace rowstow::python {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// A spec with the text that it was read from, from which its variants start.
struct SourcedSpec {
  SpecSource source;
  Spec spec;
  std::vector<UsedDefault> defaults_used;
};

/// Adds the planner's questions, and their answers as JSON, text and HTML.
void bind_answers(nb::module_& module);

/// Throws InputError with the nearest name.
[[noreturn]] void refuse_name(const char* argument, const std::string& name,
                              const std::vector<std::string>& known);

template <NamedEnum Enum>
Enum named(const char* argument, const std::string& name) {
  if (const auto value = from_name<Enum>(name)) return *value;
  const auto known = names_of(Enum{});
  refuse_name(argument, name, {known.begin(), known.end()});
}

}  // namespace rowstow::python
