// rowstow._core: the values that the package wraps. Its interface is private to the package.

#include "answers.hpp"
#include "exports.hpp"
#include "profiling.hpp"
#include "rank.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/report/text.hpp"
#include "rowstow/runtime/batch.hpp"

namespace rowstow::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;
using Words = std::vector<std::string>;

void set_error(const char* type, const Error& error) {
  // A message may quote a file's name or contents, which need not be UTF-8.
  const auto text = [](const std::string& bytes) {
    return nb::steal(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
  };
  const nb::object raised = nb::module_::import_("rowstow._errors")
                                .attr(type)(text(internal::printable(error.what())),
                                            text(internal::printable(error.hint())));
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BatchError& error) {
    set_error(error.too_large() ? "BatchTooLarge" : "BatchError", error);
  } catch (const InputError& error) {
    set_error("InputError", error);
  } catch (const EnvironmentError& error) {
    set_error("EnvironmentFailure", error);
  }
}

SourcedSpec read(SpecSource source) {
  SourcedSpec result{std::move(source)};
  result.spec = parse_spec(result.source.text,
                           {result.source.settings, &result.defaults_used, &result.source.files},
                           result.source.path);
  return result;
}

void bind_spec(nb::module_& module) {
  nb::class_<SourcedSpec>(module, "Spec")
      .def_static(
          "parse", [](const std::string& text) { return read({text}); }, "text"_a, WithoutGil())
      .def_static(
          "load",
          [](const Path& path, const Words& settings) { return read(read_source(path, settings)); },
          "path"_a, "settings"_a, WithoutGil())
      .def(
          "with_settings",
          [](const SourcedSpec& self, const Words& settings) {
            SpecSource source = self.source;
            source.settings.insert(source.settings.end(), settings.begin(), settings.end());
            return read(std::move(source));
          },
          "settings"_a, WithoutGil())
      .def_prop_ro("defaults_used",
                   [](const SourcedSpec& self) { return to_lines(self.defaults_used); })
      .def_prop_ro("notes", [](const SourcedSpec& self) { return self.spec.origin.notes; })
      .def(
          "to_json", [](const SourcedSpec& self) { return to_json(self.spec); }, WithoutGil())
      .def(
          "to_stated_json", [](const SourcedSpec& self) { return to_stated_json(self.spec); },
          WithoutGil());
}

void bind_plan(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def_static(
          "parse", [](const std::string& text) { return parse_plan(text); }, "text"_a, WithoutGil())
      .def_static("load", &load_plan, "path"_a, WithoutGil())
      .def(
          "to_json", [](const Plan& self) { return to_json(self); }, WithoutGil());
}

void bind_search(nb::module_& module) {
  nb::class_<Search>(module, "Search")
      .def(
          "__init__",
          [](Search* self, const std::string& proposer, double effort, std::int64_t seed,
             int threads, nb::object progress) {
            new (self) Search{{.proposer = make_proposer(proposer),
                               .search = {effort, static_cast<std::uint64_t>(seed), threads}},
                              std::move(progress)};
          },
          "proposer"_a, "effort"_a, "seed"_a, "threads"_a, "progress"_a.none());
}

}  // namespace

void refuse_name(const char* argument, const std::string& name, const Words& known) {
  throw InputError(std::string(argument) + " \"" + name + "\": unknown name",
                   internal::suggestion(name, known));
}

}  // namespace rowstow::python

NB_MODULE(_core, module) {
  using namespace rowstow::python;
  nb::register_exception_translator(translate);
  module.attr("VERSION") = ROWSTOW_VERSION;
  module.def("presets", &rowstow::preset_names);
  module.def(
      "write_file",
      [](const Path& path, const std::string& text) { rowstow::internal::write_file(path, text); },
      "path"_a, "text"_a, WithoutGil());
  bind_spec(module);
  bind_plan(module);
  bind_search(module);
  bind_profiling(module);
  bind_answers(module);
  bind_exports(module);
  bind_rank(module);
}
