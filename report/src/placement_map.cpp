#include <fmt/format.h>

#include "chart.hpp"
#include "figures.hpp"
#include "page.hpp"
#include "summary_text.hpp"

namespace rowstow::internal {
namespace {

constexpr std::size_t kMaxTables = 32;
constexpr double kRowHeight = 16;
constexpr double kLabelWidth = 190;

/// In the order of `ComputeKernel`.
const std::array<LegendEntry, 4> kKernels{{{"solid c2", "replicated in HBM"},
                                           {"solid c0", "in HBM"},
                                           {"solid c4", "in host memory"},
                                           {"solid c3", "in host memory, cached"}}};

/// Those with the largest share of all work or of all memory.
std::vector<std::size_t> weightiest(const Evaluation& evaluation) {
  const auto bytes = [](const Cost& cost) {
    return static_cast<double>(cost.memory.hbm.total() + cost.memory.host.total());
  };
  Cost total;
  for (const TableEstimate& table : evaluation.tables) total += table.cost;
  return largest(evaluation.tables, kMaxTables, [&](const TableEstimate& table) {
    return std::max(table.cost.total_ms() * bytes(total), bytes(table.cost) * total.total_ms());
  });
}

}  // namespace

std::string placement_figure(const Spec& spec, const Plan& plan, const Evaluation& evaluation) {
  const Topology& topology = spec.topology;
  const int ranks = topology.world_size;
  const std::vector<std::size_t> shown = weightiest(evaluation);
  const std::size_t others = evaluation.tables.size() - shown.size();
  // The other tables share the lowest rows, as a histogram.
  const double base = others > 0 ? 3 : 0;
  const double rows = base + static_cast<double>(shown.size());
  Chart chart({.height = kRowHeight * rows + 44, .left = kLabelWidth, .top = 4},
              index_axis(ranks, "rank"), {.high = rows});
  std::vector<std::pair<Point, Point>> bands;
  for (int first = 0; first < ranks; first += 2 * topology.local_world_size) {
    bands.push_back({{first + 0.0, 0}, {first + 0.0 + topology.local_world_size, rows}});
  }
  chart.boxes(bands, "band");

  const double gap = ranks > 200 ? 0 : std::min(0.1, 0.002 * ranks);
  std::vector<int> other_shards(ranks);
  for (int rank = 0; rank < ranks; ++rank) other_shards[rank] = evaluation.ranks[rank].shards;
  std::array<bool, kKernels.size()> used{};
  std::vector<std::string> names;
  names.reserve(shown.size());
  for (std::size_t index : shown) {
    names.push_back(qualified_name(evaluation.tables[index].module, evaluation.tables[index].name));
  }
  const std::vector<std::string> labels = short_names(names, 24);
  for (std::size_t row = 0; row < shown.size(); ++row) {
    const double top = rows - static_cast<double>(row);
    const TableEstimate& rated = evaluation.tables[shown[row]];
    const TablePlan& table = *find_table(plan, rated.name, rated.module);
    std::vector<std::pair<Point, Point>> cells;
    for (const Shard& shard : table.shards) {
      --other_shards[shard.rank];
      if (shard.size.rows == 0) continue;
      cells.push_back({{shard.rank + gap, top - 0.12}, {shard.rank + 1 - gap, top - 0.88}});
    }
    const bool on_cpu = topology.compute_device == ComputeDevice::kCpu;
    const auto kernel =
        static_cast<std::size_t>(on_cpu ? ComputeKernel::kFusedUvm : table.compute_kernel);
    used[kernel] = true;
    chart.boxes(cells, kKernels[kernel].look);

    chart.text({kLabelWidth - 8, chart.pixel({0, top - 0.5}).y + 4}, labels[row], "end");
    chart.hover(
        {0, top}, {ranks + 0.0, top - 1},
        fmt::format("{}: {} on {}", names[row], option_in_words(table), ranks_in_words(table)));
  }

  std::vector<LegendEntry> legend;
  for (std::size_t kernel = 0; kernel < kKernels.size(); ++kernel) {
    if (used[kernel]) legend.push_back(kKernels[kernel]);
  }
  std::string caption =
      "Each row is a table, with a cell on every rank that holds part of it. Those with the most "
      "work or memory come first.";
  if (topology.host_count() > 1) caption += " The stripes are hosts.";
  if (others > 0) {
    const int max_shards = std::max(1, std::ranges::max(other_shards));
    std::vector<std::pair<Point, Point>> bars;
    bars.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      bars.push_back(
          {{rank + gap, 0}, {rank + 1 - gap, (base - 0.4) * other_shards[rank] / max_shards}});
    }
    chart.boxes(bars, "solid c6");
    chart.text({kLabelWidth - 8, chart.pixel({0, 1}).y}, counted(others, "other table"), "end",
               "strong");
    legend.push_back(
        {"solid c6", fmt::format("shards of the other tables, up to {} on a rank", max_shards)});
  }
  return figure("", legend, chart.svg("Which ranks hold which tables"), caption);
}

}  // namespace rowstow::internal
