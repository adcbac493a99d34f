// rowstow._core: the values that the package wraps. Its interface is private to the package.

#include <nanobind/ndarray.h>

#include <algorithm>

#include "answers.hpp"
#include "rank.hpp"
#include "rowstow/base/internal/files.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/profiler/profiler.hpp"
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

template <class Point>
std::vector<std::pair<double, double>> as_pairs(const std::vector<Point>& points) {
  std::vector<std::pair<double, double>> pairs;
  pairs.reserve(points.size());
  for (const auto& [x, y] : points) pairs.emplace_back(x, y);
  return pairs;
}

void bind_profiler(nb::module_& module) {
  using Ids = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  nb::class_<AccessProfile>(module, "Profile")
      .def_prop_ro("unique_lookups",
                   [](const AccessProfile& self) { return self.access.unique_lookups; })
      .def_prop_ro("miss_curve",
                   [](const AccessProfile& self) { return as_pairs(self.access.miss_curve); })
      .def_prop_ro("distinct_ids",
                   [](const AccessProfile& self) { return as_pairs(self.access.distinct_ids); })
      .def_ro("ids", &AccessProfile::ids)
      .def_ro("batches", &AccessProfile::batches)
      .def_ro("distinct_rows", &AccessProfile::distinct_rows)
      .def_ro("exact", &AccessProfile::exact)
      .def_ro("cold_miss_share", &AccessProfile::cold_miss_share)
      .def_ro("shows_tail", &AccessProfile::shows_tail)
      .def_ro("warnings", &AccessProfile::warnings);
  nb::class_<AccessProfiler>(module, "Profiler")
      .def(
          "__init__",
          [](AccessProfiler* self, std::int64_t rows, const std::string& cold_misses,
             std::optional<std::int64_t> tracked_rows) {
            const Words known{"count", "exclude"};
            if (std::ranges::count(known, cold_misses) == 0) {
              refuse_name("cold_misses", cold_misses, known);
            }
            new (self) AccessProfiler(
                rows, {cold_misses == "count" ? ColdMisses::kCount : ColdMisses::kExclude,
                       tracked_rows.value_or(ProfileOptions().tracked_rows)});
          },
          "rows"_a, "cold_misses"_a, "tracked_rows"_a.none())
      .def(
          "add",
          [](AccessProfiler& self, const Ids& ids, std::optional<std::int64_t> lookups_per_batch) {
            const std::span values(ids.data(), ids.size());
            lookups_per_batch ? self.add_in_batches(values, *lookups_per_batch) : self.add(values);
          },
          "ids"_a, "lookups_per_batch"_a.none(), WithoutGil())
      .def("end_batch", &AccessProfiler::end_batch, WithoutGil())
      .def("result", &AccessProfiler::result, WithoutGil());
  module.attr("MAX_TRACKED_ROWS") = ProfileOptions::kMaxTrackedRows;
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
  bind_profiler(module);
  bind_answers(module);
  bind_rank(module);
}
