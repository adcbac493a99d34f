// The first byte picks the options, and the rest is the file.

#include <algorithm>
#include <array>
#include <numeric>

#include "fuzzer.hpp"
#include "rowstow/profiler/trace_reader.hpp"

void rowstow::testing::fuzz(const std::string& input) {
  static const ScratchFolder folder;
  if (input.empty()) return;
  constexpr std::int64_t kRows = 1000;
  constexpr std::array kColumns{"", "1", "2-", "id"};
  constexpr std::array kFormats{TraceFormat::kAuto, TraceFormat::kText, TraceFormat::kInt32,
                                TraceFormat::kUint64};
  const auto choice = static_cast<unsigned char>(input[0]);
  const bool raw_keys = choice >= 160;
  TraceReader reader(
      folder.write("trace", input.substr(1)),
      {{.name = kColumns[choice % 4], .num_embeddings = kRows, .raw_keys = raw_keys}},
      {.format = kFormats[choice / 4 % 4], .ids = static_cast<IdEncoding>(choice / 16 % 5)});
  std::vector<ColumnIds> columns;
  while (const std::size_t samples = reader.read(64, columns)) {
    const auto& [ids, lengths] = columns.at(0);
    expect(lengths.size() == samples, "each sample has a length");
    expect(std::reduce(lengths.begin(), lengths.end()) == std::ssize(ids), "lengths add up");
    expect(raw_keys || std::ranges::all_of(ids, [](auto id) { return id >= 0 && id < kRows; }),
           "ids are rows of the table");
  }
}
