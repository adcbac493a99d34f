#include "exports.hpp"

#include <bit>

#include "rowstow/runtime/internal/export_format.hpp"

namespace rowstow::python {
namespace {

using namespace nb::literals;
using runtime::SafetensorsFile;
using Path = std::filesystem::path;

/// Returns `work(progress)`, run without the GIL. Ctrl-C cancels it.
template <class Work>
ExportInfo cancellably(Work work) {
  return interruptibly(Search(), [&](const PlanOptions& options) {
    return work([&](double done) { return options.search.progress("export", done); });
  });
}

void bind_export_file(nb::module_& module) {
  nb::class_<SafetensorsFile>(module, "ExportFile")
      .def(nb::init<const Path&>(), "path"_a, WithoutGil())
      .def("info", &runtime::export_info_of)
      .def("check_delta", &runtime::check_delta, "id"_a, "step"_a)
      .def("tensors",
           [](const SafetensorsFile& self) {
             std::map<std::string, std::pair<std::string, std::vector<std::int64_t>>> tensors;
             for (const auto& [name, tensor] : self.tensors()) {
               tensors[name] = {tensor.type, tensor.shape};
             }
             return tensors;
           })
      .def(
          "read",
          [](const SafetensorsFile& self, const std::string& name, std::uintptr_t address) {
            const runtime::TensorEntry& tensor = self.tensors().at(name);
            auto* const bytes = std::bit_cast<std::byte*>(address);
            self.read(tensor, 0, tensor.rows(), bytes);
            runtime::TensorChecksum checksum(tensor);
            checksum.add(0, tensor.rows(), bytes);
            check_checksum(self, tensor, checksum.sum());
          },
          "name"_a, "address"_a, WithoutGil());
}

}  // namespace

std::optional<ExportType> export_type(const std::optional<std::string>& name) {
  if (!name) return std::nullopt;
  return named<ExportType>("data_type", *name);
}

void bind_exports(nb::module_& module) {
  nb::class_<ExportInfo>(module, "ExportInfo")
      .def_ro("step", &ExportInfo::step)
      .def_ro("id", &ExportInfo::id)
      .def_ro("base", &ExportInfo::base)
      .def_ro("tables", &ExportInfo::tables)
      .def_ro("rows", &ExportInfo::rows)
      .def_ro("bytes", &ExportInfo::bytes);
  module.def(
      "export_checkpoint",
      [](const Path& checkpoint, const Path& file, const std::optional<std::string>& data_type,
         const std::vector<std::string>& tables) {
        return cancellably([&](const ExportProgress& progress) {
          return export_checkpoint(
              checkpoint, file,
              {.data_type = export_type(data_type), .tables = tables, .progress = progress});
        });
      },
      "checkpoint"_a, "file"_a, "data_type"_a.none(), "tables"_a);
  module.def(
      "apply_deltas",
      [](const Path& base, const std::vector<Path>& deltas, const Path& file) {
        return cancellably([&](const ExportProgress& progress) {
          return apply_deltas(base, deltas, file, progress);
        });
      },
      "base"_a, "deltas"_a, "file"_a);
  bind_export_file(module);
}

}  // namespace rowstow::python
