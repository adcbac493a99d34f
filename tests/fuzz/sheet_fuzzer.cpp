#include "fuzzer.hpp"
#include "rowstow/spec/io.hpp"

void rowstow::testing::fuzz(const std::string& input) {
  static const ScratchFolder folder;
  folder.write("tables.csv", input);
  const Spec spec = parse_spec(R"({"topology": {"hardware": "h100-80gb", "world_size": 4},
    "training": {"batch_size": 64, "optimizer": "sgd"}, "tables": "tables.csv"})",
                               {}, folder.path("spec.json"));
  without_refusal([&] { expect(parse_spec(to_json(spec)) == spec, "it saves as JSON"); });
}
