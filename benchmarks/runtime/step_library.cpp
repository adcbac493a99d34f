// Tables in host memory on the `cpu` device, behind a C interface for ctypes.

#include <algorithm>
#include <cstdio>
#include <thread>

#include "rowstow/runtime/runtime.hpp"
#include "rowstow/spec/io.hpp"
#include "whole_table.hpp"

using namespace rowstow;

namespace {

/// One table's bags, whose outputs and gradients are `stride` floats apart.
#ifdef __x86_64__
[[gnu::target("avx2")]]
#endif
void move_rows(float* __restrict rows, std::int64_t width,
                                                         const std::int64_t* ids, std::int64_t bags,
                                                         std::int64_t length, std::int64_t stride,
                                                         float* __restrict output,
                                                         const float* __restrict gradient) {
  constexpr std::int64_t kAhead = 16, kLine = 16;
  const std::int64_t count = bags * length;
  for (const bool scatters : {false, true}) {
    for (std::int64_t bag = 0, i = 0; bag < bags; ++bag) {
      if (!scatters) std::fill_n(output + bag * stride, width, 0.0F);
      for (; i < (bag + 1) * length; ++i) {
        const float* coming = rows + ids[std::min(i + kAhead, count - 1)] * width;
        float* row = rows + ids[i] * width;
        float* to = scatters ? row : output + bag * stride;
        const float* from = scatters ? gradient + bag * stride : row;
        for (std::int64_t first = 0; first < width; first += kLine) {
          __builtin_prefetch(coming + first);
          float sums[kLine];
          for (int k = 0; k < kLine; ++k) sums[k] = to[first + k] + from[first + k];
          std::copy_n(sums, kLine, to + first);
        }
      }
    }
  }
}

}  // namespace

extern "C" {

/// The floor of a step: adds each id's row to its bag, and then its bag's gradient to the row, with
/// no checks and no optimizer. The width is a multiple of 16.
void gather_and_scatter(float* weights, int tables, int rows, int width, const std::int64_t* ids,
                        int bags, int length, int threads, float* output, const float* gradient) {
  const auto share = [=](int first) {
    for (std::int64_t t = first; t < tables; t += threads) {
      move_rows(weights + t * rows * width, width, ids + t * bags * length, bags, length,
                std::int64_t{tables} * width, output + t * width, gradient + t * width);
    }
  };
  std::vector<std::jthread> others;
  for (int thread = 1; thread < threads; ++thread) others.emplace_back(share, thread);
  share(0);
}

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
