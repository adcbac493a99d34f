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

/// `weights` has one for each id, or is null.
void train_weighted_step(Runtime* runtime, const std::int64_t* ids, const std::int64_t* offsets,
                         std::size_t bags, const float* weights, float* output,
                         const float* gradient) {
  const auto count = static_cast<std::size_t>(offsets[bags]);
  runtime->prefetch({.ids = {ids, count},
                     .offsets = {offsets, bags + 1},
                     .weights = {weights, weights != nullptr ? count : 0}});
  runtime->forward(output);
  runtime->backward(gradient);
}

void train_step(Runtime* runtime, const std::int64_t* ids, const std::int64_t* offsets,
                std::size_t bags, float* output, const float* gradient) {
  train_weighted_step(runtime, ids, offsets, bags, nullptr, output, gradient);
}

void read_rows(Runtime* runtime, const char* table, const std::int64_t* ids, std::size_t count,
               float* values, std::size_t width) {
  runtime->read_rows(table, {ids, count}, {values, count * width});
}

void write_rows(Runtime* runtime, const char* table, const std::int64_t* ids, std::size_t count,
                const float* values, std::size_t width) {
  runtime->write_rows(table, {ids, count}, {values, count * width});
}
}
