#include "profiling.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <limits>

#include "answers.hpp"
#include "rowstow/base/internal/converter.hpp"
#include "rowstow/profiler/internal/feature_columns.hpp"
#include "rowstow/profiler/internal/trace_words.hpp"

namespace rowstow::python {
namespace {

using namespace nb::literals;
using IdArray = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Paths = std::vector<std::filesystem::path>;
using Pairs = std::vector<std::pair<std::string, std::string>>;
using WordLists = std::map<std::string, std::vector<std::string>>;

template <class Point>
std::vector<std::pair<double, double>> as_pairs(const std::vector<Point>& points) {
  std::vector<std::pair<double, double>> pairs;
  pairs.reserve(points.size());
  for (const auto& [x, y] : points) pairs.emplace_back(x, y);
  return pairs;
}

std::vector<FeatureColumn> as_columns(const Pairs& pairs) {
  std::vector<FeatureColumn> columns;
  for (const auto& [feature, column] : pairs) columns.push_back({feature, column});
  return columns;
}

ColumnIds as_column(const IdArray& ids, const IdArray& lengths) {
  ColumnIds column{{ids.data(), ids.data() + ids.size()}};
  for (const std::int64_t length : std::span(lengths.data(), lengths.size())) {
    const bool fits = length <= std::numeric_limits<std::int32_t>::max();
    column.lengths.push_back(length >= 0 && fits ? static_cast<std::int32_t>(length) : -1);
  }
  return column;
}

TraceProfileOptions file_options(const ProfileOptions& profile, WordLists lists, std::int64_t width,
                                 bool shuffle, std::int64_t seed) {
  const auto word = [&](const char* name, const char* otherwise) {
    return lists[name].empty() ? otherwise : lists[name].front();
  };
  TraceProfileOptions options{
      .trace = profiler::options_from({.format = word("format", "auto"),
                                       .header = word("header", "auto"),
                                       .blank_lines = word("blank_lines", "auto"),
                                       .separator = word("separator", ""),
                                       .worksheet = word("worksheet", ""),
                                       .ids = lists["id_kind"],
                                       .id_separators = lists["id_separator"],
                                       .no_ids = lists["no_id"],
                                       .width = width}),
      .profile = profile,
      .order = {shuffle, static_cast<std::uint64_t>(seed), word("group_by", "")}};
  profiler::read_keep(lists["keep"], options.order);
  return options;
}

/// Returns `work(options)`, run without the GIL. Ctrl-C cancels it.
template <class Work>
auto reading_files(TraceProfileOptions options, Work work) {
  return interruptibly(Search{}, [&](const PlanOptions& polled) {
    const auto goes_on = [&] { return polled.search.progress("profile", -1); };
    options.trace.cancelled = [&] { return !goes_on(); };
    options.progress = [&](std::int64_t, std::optional<double>) { return goes_on(); };
    return work(options);
  });
}

void bind_results(nb::module_& module) {
  nb::class_<KeyProfile>(module, "KeyProfile")
      .def_prop_ro("growth", [](const KeyProfile& self) { return as_pairs(self.growth); })
      .def_ro("horizon", &KeyProfile::horizon)
      .def_ro("expected_keys", &KeyProfile::expected_keys)
      .def_ro("suggested_capacity", &KeyProfile::suggested_capacity);
  nb::class_<AccessProfile>(module, "Profile")
      .def_prop_ro("unique_lookups",
                   [](const AccessProfile& self) { return self.access.unique_lookups; })
      .def_prop_ro("miss_curve",
                   [](const AccessProfile& self) { return as_pairs(self.access.miss_curve); })
      .def_prop_ro("distinct_ids",
                   [](const AccessProfile& self) { return as_pairs(self.access.distinct_ids); })
      .def_prop_ro("measured_up_to",
                   [](const AccessProfile& self) { return self.access.measured_up_to.value_or(1); })
      .def_ro("ids", &AccessProfile::ids)
      .def_ro("batches", &AccessProfile::batches)
      .def_ro("distinct_rows", &AccessProfile::distinct_rows)
      .def_ro("exact", &AccessProfile::exact)
      .def_ro("cold_miss_share", &AccessProfile::cold_miss_share)
      .def_ro("shows_tail", &AccessProfile::shows_tail)
      .def_ro("warnings", &AccessProfile::warnings)
      .def_prop_ro("keys", [](const AccessProfile& self) { return self.keys; });
  nb::class_<SpecProfile>(module, "SpecProfile")
      .def_prop_ro("spec_json", [](const SpecProfile& self) { return to_stated_json(self.spec); })
      .def_prop_ro(
          "tables",
          [](const SpecProfile& self) {
            std::vector<std::pair<std::string, AccessProfile>> tables;
            for (const SpecProfile::Entry& entry : self.tables) {
              tables.emplace_back(qualified_name(self.spec.tables[entry.table]), entry.profile);
            }
            return tables;
          },
          nb::rv_policy::move)
      .def_ro("samples", &SpecProfile::samples)
      .def_ro("notes", &SpecProfile::notes)
      .def_ro("warnings", &SpecProfile::warnings);
}

void bind_profilers(nb::module_& module) {
  nb::class_<ProfileOptions>(module, "ProfileOptions")
      .def(
          "__init__",
          [](ProfileOptions* self, const std::string& cold_misses,
             std::optional<std::int64_t> tracked_rows, std::optional<double> horizon) {
            const std::vector<std::string> known{"count", "exclude"};
            if (std::ranges::count(known, cold_misses) == 0)
              refuse_name("cold_misses", cold_misses, known);
            new (self)
                ProfileOptions{cold_misses == "count" ? ColdMisses::kCount : ColdMisses::kExclude,
                               tracked_rows.value_or(ProfileOptions().tracked_rows), horizon};
          },
          "cold_misses"_a, "tracked_rows"_a.none(), "horizon"_a.none());
  nb::class_<AccessProfiler>(module, "Profiler")
      .def(
          "__init__",
          [](AccessProfiler* self, std::optional<std::int64_t> rows,
             const ProfileOptions& options) {
            new (self) AccessProfiler(rows ? AccessProfiler(*rows, options)
                                           : AccessProfiler(Hashing{}, options));
          },
          "rows"_a.none(), "options"_a)
      .def(
          "add",
          [](AccessProfiler& self, const IdArray& ids,
             std::optional<std::int64_t> lookups_per_batch) {
            const std::span values(ids.data(), ids.size());
            lookups_per_batch ? self.add_in_batches(values, *lookups_per_batch) : self.add(values);
          },
          "ids"_a, "lookups_per_batch"_a.none(), WithoutGil())
      .def("end_batch", &AccessProfiler::end_batch, WithoutGil())
      .def("result", &AccessProfiler::result, WithoutGil());
  nb::class_<SpecProfiler>(module, "SpecProfiler")
      .def(
          "__init__",
          [](SpecProfiler* self, const SourcedSpec& spec, const std::vector<bool>& given,
             std::optional<std::int64_t> samples, const ProfileOptions& options) {
            new (self) SpecProfiler(spec.spec, given, samples, options, "the loader");
          },
          "spec"_a, "given"_a, "samples_per_batch"_a.none(), "options"_a)
      .def(
          "add",
          [](SpecProfiler& self,
             const std::vector<std::optional<std::pair<IdArray, IdArray>>>& features) {
            std::vector<ColumnIds> columns;
            columns.reserve(features.size());
            for (const auto& arrays : features) {
              columns.push_back(arrays ? as_column(arrays->first, arrays->second) : ColumnIds{});
            }
            self.add(columns);
          },
          "features"_a, WithoutGil())
      .def("result", &SpecProfiler::result, WithoutGil());
  module.def(
      "feature_columns",
      [](const SourcedSpec& spec, const Pairs& pairs) {
        std::vector<std::pair<std::string, bool>> names;
        for (const TraceColumn& column : profiler::columns_for(spec.spec, as_columns(pairs))) {
          names.emplace_back(column.name, column.raw_keys);
        }
        return names;
      },
      "spec"_a, "columns"_a);
  module.attr("MAX_TRACKED_ROWS") = ProfileOptions::kMaxTrackedRows;
}

void bind_files(nb::module_& module) {
  module.def("set_converter", &internal::set_converter_command, "command"_a);
  nb::class_<TraceProfileOptions>(module, "FileOptions")
      .def(
          "__init__",
          [](TraceProfileOptions* self, const ProfileOptions& profile, const WordLists& words,
             std::int64_t width, bool shuffle, std::int64_t seed) {
            new (self) TraceProfileOptions(file_options(profile, words, width, shuffle, seed));
          },
          "profile"_a, "words"_a, "width"_a, "shuffle"_a, "seed"_a);
  module.def(
      "profile_trace",
      [](const Paths& paths, const std::string& column, std::optional<std::int64_t> rows,
         std::int64_t lookups, const TraceProfileOptions& options) {
        const TraceProfile found = reading_files(options, [&](const TraceProfileOptions& polled) {
          return profile_trace(
              paths, {.name = column, .num_embeddings = rows.value_or(0), .raw_keys = !rows},
              lookups, polled);
        });
        return std::pair(found.table, found.notes);
      },
      "paths"_a, "column"_a, "rows"_a.none(), "lookups_per_batch"_a, "options"_a);
  module.def(
      "profile_spec",
      [](const Paths& paths, const SourcedSpec& spec, const Pairs& pairs,
         std::optional<std::int64_t> samples, const TraceProfileOptions& options) {
        return reading_files(options, [&](const TraceProfileOptions& polled) {
          return profile_spec(paths, spec.spec, as_columns(pairs), samples, polled);
        });
      },
      "paths"_a, "spec"_a, "columns"_a, "samples_per_batch"_a.none(), "options"_a);
}

}  // namespace

void bind_profiling(nb::module_& module) {
  bind_results(module);
  bind_profilers(module);
  bind_files(module);
}

}  // namespace rowstow::python
