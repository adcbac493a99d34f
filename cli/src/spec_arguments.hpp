#pragma once

#include <string>
#include <vector>

#include "command.hpp"
#include "rowstow/spec/io.hpp"

namespace rowstow::cli {

/// The SPEC argument and its --set options, as every command that reads a spec takes them.
struct SpecArguments {
  std::string path;
  std::vector<std::string> settings;
  /// Filled by `load`.
  std::vector<UsedDefault> defaults_used;
  SpecFiles files;

  Argument file() {
    return {.names = "SPEC",
            .help = "The spec, a JSON file; - for stdin",
            .target = &path,
            .required = true};
  }
  Argument set() {
    return {"--set",
            "Change a field of the spec: topology.world_size=16, "
            "'tables[user*].num_embeddings=x2'",
            &settings, "PATH=VALUE"};
  }
  Spec load(bool pins_keys = true) {
    return load_spec(path, {settings, &defaults_used, &files, pins_keys});
  }
};

/// PLAN, or another name for a plan that is read.
inline Argument plan_file(std::string& path, const char* name = "PLAN",
                          const std::string& what = "The plan") {
  return {.names = name,
          .help = what + ", a JSON file; - for stdin",
          .target = &path,
          .required = true};
}

}  // namespace rowstow::cli
