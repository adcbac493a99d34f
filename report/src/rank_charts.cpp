// Memory and time, as stacked columns.

#include <fmt/format.h>

#include "chart.hpp"
#include "figures.hpp"
#include "summary_text.hpp"

namespace rowstow::internal {
namespace {

using Boxes = std::vector<std::pair<Point, Point>>;

struct Series {
  LegendEntry key;
  std::vector<double> values;
};

struct Columns {
  std::vector<Series> stacked;
  /// Drawn as a narrow column beside the stack, or as a line where there is no room for that.
  std::optional<Series> beside;
  /// For each column, the height of the dashed line, and a tooltip.
  std::vector<double> limits;
  std::vector<std::string> tooltips;

  double height_of(std::size_t column) const {
    double height = 0;
    for (const Series& series : stacked) height += series.values[column];
    return height;
  }
  double tallest() const {
    double high = 0;
    for (std::size_t i = 0; i < limits.size(); ++i) {
      high = std::max({high, height_of(i), limits[i], beside ? beside->values[i] : 0});
    }
    return high;
  }
};

/// A line that is level across each column.
std::vector<Point> steps_of(const std::vector<double>& heights) {
  std::vector<Point> line;
  for (std::size_t i = 0; i < heights.size(); ++i) {
    const auto x = static_cast<double>(i);
    if (i > 0 && heights[i] == heights[i - 1]) {
      line.pop_back();
    } else {
      line.push_back({x, heights[i]});
    }
    line.push_back({x + 1, heights[i]});
  }
  return line;
}

std::string column_figure(const Columns& columns, const std::string& heading, const char* item,
                          const Axis& y, const std::string& limit, const std::string& caption,
                          double height) {
  const int count = static_cast<int>(columns.limits.size());
  Chart chart({.height = height}, index_axis(count, item), y);
  // A few columns stay columns instead of filling the page.
  const double half = std::min(count > 200 ? 0.5 : 0.4, 0.05 * count);
  const bool side_by_side = columns.beside && count <= 32;
  const double split = side_by_side ? 0.3 * half : half;
  std::vector<LegendEntry> legend;
  std::vector<double> floors(count);
  const auto draw = [&](const Series& series, double from, double to) {
    if (std::ranges::max(series.values) <= 0) return;
    Boxes boxes;
    for (int i = 0; i < count; ++i) {
      boxes.push_back({{i + 0.5 + from, floors[i]}, {i + 0.5 + to, floors[i] + series.values[i]}});
      floors[i] += series.values[i];
    }
    chart.boxes(boxes, series.key.look);
    legend.push_back(series.key);
  };
  for (const Series& series : columns.stacked) draw(series, -half, split);
  std::ranges::fill(floors, 0);
  if (side_by_side) {
    draw(*columns.beside, split, half);
  } else if (columns.beside) {
    chart.line(steps_of(columns.beside->values), "line c5");
    legend.push_back({"line c5", columns.beside->key.label});
  }
  chart.line(steps_of(columns.limits), "limit");
  legend.push_back({"limit", limit});
  for (int i = 0; i < count; ++i) {
    chart.hover({i + 0.0, 0}, {i + 1.0, y.high},
                fmt::format("{} {}: {}", item, i, columns.tooltips[i]));
  }
  return figure(heading, legend, chart.svg(heading + ". " + caption), caption);
}

std::string memory_figure(const std::vector<std::pair<TierBytes, Bytes>>& holders,
                          const std::string& memory, const char* item, double height) {
  Columns columns{{{{"solid c0", "weights"}},
                   {{"solid c1", "optimizer state"}},
                   {{"solid c3", "caches"}},
                   {{"solid c6", "buffers"}}}};
  const auto maps = [](const TierBytes& used) { return used.pruning + used.keys; };
  if (std::ranges::any_of(holders, [&](const auto& holder) { return maps(holder.first) > 0; }))
    columns.stacked.push_back({{"solid c2", "keys and id maps"}});
  for (const auto& [used, capacity] : holders) {
    const std::array parts{used.weights, used.optimizer_state,
                           used.cache_lines + used.cache_metadata,
                           used.pipeline + used.exchange + used.workspace, maps(used)};
    for (std::size_t i = 0; i < columns.stacked.size(); ++i)
      columns.stacked[i].values.push_back(parts[i]);
    columns.limits.push_back(static_cast<double>(capacity));
    columns.tooltips.push_back(usage(used.total(), capacity));
  }
  const auto fullest = std::ranges::min_element(
      holders, {}, [](const auto& holder) { return holder.second - holder.first.total(); });
  const auto index = fullest - holders.begin();
  return column_figure(columns, fmt::format("{} per {}", memory, item), item,
                       bytes_axis(columns.tallest() * 1.02, "in use"), "capacity, less reserves",
                       holders.size() == 1 ? columns.tooltips[0] + " is in use."
                                           : fmt::format("The fullest is {} {}, with {}.", item,
                                                         index, columns.tooltips[index]),
                       height);
}

}  // namespace

std::string memory_figures(const Evaluation& evaluation) {
  const MemoryTotals totals = memory_totals(evaluation);
  std::string html;
  std::vector<std::pair<TierBytes, Bytes>> holders;
  for (const RankEstimate& rank : evaluation.ranks) {
    holders.emplace_back(rank.cost.memory.hbm, rank.usable_hbm);
  }
  if (totals.hbm > 0) html += memory_figure(holders, "HBM", "rank", 220);
  holders.clear();
  for (const PoolEstimate& pool : evaluation.pools) holders.emplace_back(pool.used, pool.capacity);
  // A few buffers would be an empty chart.
  if (totals.host > totals.host_capacity / 200 || totals.hbm == 0) {
    html += memory_figure(holders, "Host memory",
                          evaluation.pools.front().ranks > 1 ? "host" : "rank", 170);
  }
  return html;
}

std::string time_figure(const Explanation& explanation) {
  constexpr std::array<const char*, kTimeTerms> kLooks{"solid c6", "solid c3", "solid c0",
                                                       "solid c2", "solid c4", "solid c1"};
  const Evaluation& evaluation = explanation.evaluation;
  const std::vector<PhaseBound>& phases = explanation.bottleneck.phases;
  Columns columns;
  for (const PhaseBound& phase : phases) {
    for (TimeTerm term : phase.terms) {
      Series series{{kLooks[static_cast<std::size_t>(term)], spaced(name_of(term))}};
      for (const RankEstimate& rank : evaluation.ranks) series.values.push_back(rank.cost[term]);
      if (!phase.overlapped) {
        columns.stacked.push_back(series);
      } else if (columns.beside) {
        std::ranges::transform(columns.beside->values, series.values,
                               columns.beside->values.begin(), std::plus{});
        columns.beside->key = {series.key.look,
                               columns.beside->key.label + " and " + series.key.label};
      } else {
        columns.beside = series;
      }
    }
  }
  if (columns.beside) columns.beside->key.label += ", alongside the rest";
  for (const RankEstimate& rank : evaluation.ranks) {
    columns.limits.push_back(evaluation.cost_ms);
    columns.tooltips.push_back(format_ms(rank.ms) + ", " + counted(rank.shards, "shard"));
  }
  std::string caption = slowest_rank_sentence(evaluation) + ".";
  if (std::ranges::count(phases, false, &PhaseBound::overlapped) > 1) {
    caption +=
        " Each phase waits for its own slowest rank, so a step can take longer than the tallest "
        "column.";
  }
  return column_figure(columns, "", "rank", linear_axis(columns.tallest() * 1.02, "time (ms)"),
                       "the step: " + format_ms(evaluation.cost_ms), caption, 220);
}

std::string shortage_figure(const Diagnosis& diagnosis) {
  if (diagnosis.shortfall() <= 0) return {};
  const auto needed = static_cast<double>(diagnosis.needed);
  const auto available = static_cast<double>(std::max<Bytes>(0, diagnosis.available));
  const char* memory = diagnosis.resource == Resource::kHbm ? "HBM" : "host memory";
  Chart chart({.height = 130, .left = 190, .right = 30}, bytes_axis(needed, memory), {.high = 2});
  chart.boxes({{{0, 1.15}, {available, 1.85}}}, "solid c0");
  chart.boxes({{{available, 1.15}, {needed, 1.85}}}, "solid red");
  chart.boxes({{{0, 0.15}, {available, 0.85}}}, "solid c6");
  chart.text({180, chart.pixel({0, 1.5}).y + 4}, "needed: " + format_bytes(diagnosis.needed), "end",
             "strong");
  chart.text({180, chart.pixel({0, 0.5}).y + 4}, "available: " + format_bytes(diagnosis.available),
             "end", "strong");
  return figure("", {{"solid red", "short by " + format_bytes(diagnosis.shortfall())}},
                chart.svg(diagnosis.reason));
}

}  // namespace rowstow::internal
