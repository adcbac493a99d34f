// Tables in host memory on the `cpu` device, behind a C interface for ctypes.

#include <cstdio>

#include "rowstow/runtime/runtime.hpp"
#include "rowstow/spec/io.hpp"
#include "whole_table.hpp"

using namespace rowstow;

extern "C" {

/// Every weight starts at `first_value`. Null after an error.
Runtime* create_tables(const char* spec_text, int threads, float first_value) {
  try {
    const Spec spec = parse_spec(spec_text);
    Plan plan;
    RuntimeOptions options{.device = make_cpu_device(threads)};
    for (const Table& table : spec.tables) {
      plan.tables.push_back(benchmark::whole_table(table));
      options.tables[table.name].initializer = Initializer::constant(first_value);
    }
    return new Runtime(spec, plan, options);
  } catch (const Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return nullptr;
  }
}

void destroy_tables(Runtime* runtime) { delete runtime; }

void train_step(Runtime* runtime, const std::int64_t* ids, const std::int64_t* offsets,
                std::size_t bags, float* output, const float* gradient) {
  runtime->prefetch(
      {.ids = {ids, static_cast<std::size_t>(offsets[bags])}, .offsets = {offsets, bags + 1}});
  runtime->forward(output);
  runtime->backward(gradient);
}
}
