// The input is a safetensors file. It is loaded, and applied as the base and as the delta of the
// stored export. Its checksums are made right, so that changes reach the code behind them.

#include "fuzzer.hpp"
#include "rowstow/runtime/internal/export_format.hpp"
#include "rowstow/runtime/runtime.hpp"
#include "rowstow/spec/io.hpp"

namespace rowstow::testing {
namespace {

std::string with_right_checksums(std::string bytes, const std::string& path) {
  const runtime::SafetensorsFile file(path);
  for (const auto& [name, tensor] : file.tensors()) {
    const auto stated = file.metadata().find(runtime::kExportChecksumKey + name);
    if (stated == file.metadata().end() || tensor.row_bytes == 0) continue;
    const std::string right =
        runtime::checksum_text(checksum_of_rows(file, tensor, 0, tensor.rows(), [] {}));
    const std::size_t at = bytes.find(stated->second);
    if (stated->second.size() == right.size() && at != std::string::npos) {
      bytes.replace(at, right.size(), right);
    }
  }
  return bytes;
}

}  // namespace

void fuzz(const std::string& input) {
  static const std::filesystem::path stored = source_path("tests/data/v1/export");
  static const ScratchFolder folder;
  static Runtime runtime(load_spec(stored / "spec.json"), load_plan(stored / "plan.json"),
                         {.device = make_cpu_device(1)});
  const std::string file =
      folder.write("in", with_right_checksums(input, folder.write("in", input)));
  const std::string out = folder.path("out");

  for (const LoadOptions& options : {LoadOptions{}, LoadOptions{.tables = {"plain"}}}) {
    const std::uint64_t before = runtime.weights_checksum();
    try {
      runtime.load(file, options);
    } catch (const InputError&) {
      expect(runtime.weights_checksum() == before, "a refused load changes no weight");
    }
  }
  const ExportInfo applied = read_export_info(file).base.empty()
                                 ? apply_deltas(file, {stored / "delta.safetensors"}, out)
                                 : apply_deltas(stored / "full.safetensors", {file}, out);
  without_refusal([&] { expect(read_export_info(out).id == applied.id, "the result opens"); });
}

}  // namespace rowstow::testing
