#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "command.hpp"
#include "console.hpp"
#include "interrupts.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/runtime/export.hpp"
#include "rowstow/runtime/internal/weights_file.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::cli {
namespace {

class ExportCommand final : public Command {
 public:
  Usage usage() override {
    const auto types = names_of(ExportType{});
    return {
        "export",
        "Write a checkpoint's tables as one safetensors file, for serving",
        "rowstow export saved -o tables.safetensors --data-type int8",
        {{"CHECKPOINT", "A checkpoint's folder; with --delta, a full export", &source_, "", true},
         {"-o,--output", "The file to write", &output_, "FILE", true},
         {"--data-type",
          "The type of the weights (default: each table's own)",
          &data_type_,
          "TYPE",
          false,
          {types.begin(), types.end()}},
         {"--table", "Export only this table; may be repeated", &options_.tables, "NAME"},
         {"--delta", "Apply this delta to a full export; repeat it for each, in their order",
          &deltas_, "FILE"}}};
  }

  Exit run(bool json) override {
    refuse_misuse();
    if (!data_type_.empty()) options_.data_type = from_name<ExportType>(data_type_);
    ExportInfo info;
    // So that an interrupted export removes its draft.
    hold_interrupts("removing the unfinished export");
    try {
      ProgressBar bar;
      options_.progress = [&bar](double done) {
        bar.update("exporting", done);
        return !interrupt_is_held();
      };
      info = deltas_.empty() ? export_checkpoint(source_, output_, options_)
                             : apply_deltas(source_, {deltas_.begin(), deltas_.end()}, output_,
                                            options_.progress);
    } catch (const Cancelled&) {
      resume_interrupts();
      throw;
    }
    resume_interrupts();
    if (json) {
      print_json({{"step", info.step},
                  {"id", info.id},
                  {"tables", info.tables},
                  {"rows", info.rows},
                  {"bytes", info.bytes}});
    } else {
      print(fmt::format("{}: {} of step {}, {} in {}\n", internal::printable(output_),
                        internal::counted(info.tables, "table"), info.step,
                        internal::counted(info.rows, "row"), format_bytes(info.bytes)));
    }
    return Exit::kSuccess;
  }

 private:
  void refuse_misuse() const {
    if (source_ == "-" || output_ == "-") {
      throw InputError(
          "an export is not read or written in order, so it cannot use stdin or stdout",
          "name a folder and a file");
    }
    const bool from_file = runtime::is_weights_file(source_);
    if (deltas_.empty() && from_file) {
      throw InputError(source_ + ": is not a checkpoint's folder",
                       "name the folder with manifest.json, or add --delta to update an export");
    }
    if (deltas_.empty()) return;
    if (!from_file) {
      throw InputError("--delta needs a full export in place of the checkpoint",
                       "name the file that the first delta follows");
    }
    if (!data_type_.empty() || !options_.tables.empty()) {
      throw InputError("--data-type and --table have no effect with --delta", "leave them out");
    }
  }

  std::string source_, output_, data_type_;
  std::vector<std::string> deltas_;
  CheckpointExportOptions options_;
};

}  // namespace

std::unique_ptr<Command> export_command() { return std::make_unique<ExportCommand>(); }

}  // namespace rowstow::cli
