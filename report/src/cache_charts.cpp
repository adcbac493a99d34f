// Miss curves, and cost against cache budget.

#include <fmt/format.h>

#include <cmath>

#include "chart.hpp"
#include "figures.hpp"
#include "page.hpp"
#include "summary_text.hpp"

namespace rowstow::internal {
namespace {

constexpr std::size_t kMaxCurves = 8;
constexpr int kCurvePoints = 48;

std::string share_label(double share) { return fmt::format("{:g}%", 100 * share); }

std::string miss_chart(const Spec& spec, const Table& table, double load_factor,
                       const std::string& label) {
  const MissCurve curve = miss_curve(spec, table);
  const double smallest =
      std::clamp(std::pow(10, std::floor(std::log10(load_factor / 3))), 1e-12, 1e-3);
  Chart chart({.width = 234, .height = 172, .left = 40, .right = 18, .top = 44, .bottom = 26},
              log_axis(smallest, 1, "", share_label, 3), linear_axis(1, "", share_label, 2));
  std::vector<Point> points;
  for (int i = 0; i <= kCurvePoints; ++i) {
    const double size = std::pow(smallest, 1 - static_cast<double>(i) / kCurvePoints);
    points.push_back({size, curve.miss_share(size)});
  }
  chart.line(points, "line c0");
  chart.dot({load_factor, curve.miss_share(load_factor)}, 5.5, "dot c3");
  const std::string name = qualified_name(table);
  const std::string chosen = fmt::format("{:.3g}% cached, {} miss", 100 * load_factor,
                                         percent(curve.miss_share(load_factor), 1));
  chart.text({40, 13}, label, "start", "strong");
  chart.text({40, 28}, chosen, "start");
  return chart.svg(name + ": " + chosen);
}

template <class Height>
void draw_curve(Chart& chart, const std::vector<CachePoint>& curve, const char* look,
                Height height) {
  std::vector<Point> points;
  points.reserve(curve.size());
  for (const CachePoint& point : curve)
    points.push_back({static_cast<double>(point.budget), height(point)});
  chart.line(points, look);
}

}  // namespace

std::string miss_curve_figure(const Spec& spec, const Plan& plan, const Evaluation& evaluation) {
  const std::vector<std::size_t> order = table_order(spec);
  std::vector<std::pair<const Table*, double>> shown;
  std::vector<std::string> names;
  for (std::size_t index : largest(evaluation.tables, kMaxCurves, [](const TableEstimate& table) {
         return std::pair(table.misses.has_value(), table.cost[TimeTerm::kPrefetch]);
       })) {
    const Table& table = spec.tables[order[index]];
    if (const auto factor = find_table(plan, table.name, table.module)->cache_load_factor) {
      shown.emplace_back(&table, *factor);
      names.push_back(qualified_name(table));
    }
  }
  if (shown.empty()) return {};
  const std::vector<std::string> labels = short_names(names, 22);
  std::string charts;
  for (std::size_t i = 0; i < shown.size(); ++i) {
    charts += miss_chart(spec, *shown[i].first, shown[i].second, labels[i]);
  }
  const auto cached = static_cast<std::size_t>(
      std::ranges::count(plan.tables, ComputeKernel::kFusedUvmCaching, &TablePlan::compute_kernel));
  std::string caption =
      "The share of a batch's distinct rows that miss, against the cache's share of the table's "
      "rows.";
  if (cached > kMaxCurves) {
    caption +=
        fmt::format(" These {} of {} cached tables take longest to prefetch.", kMaxCurves, cached);
  }
  return figure("Miss curves", {{"line c0", "misses under LRU"}, {"dot c3", "the chosen size"}},
                "<div class=\"multiples\">" + charts + "</div>", caption);
}

std::string tradeoff_figure(const CacheTradeoff& tradeoff) {
  if (tradeoff.curve.empty()) return {};
  double slowest = tradeoff.chosen.cost_ms();
  for (const CachePoint& point : tradeoff.curve) {
    slowest = std::max({slowest, point.parts.cost_ms(), point.stressed_ms.value_or(0)});
  }
  const auto chosen_budget = static_cast<double>(tradeoff.chosen_budget);
  const Axis y = linear_axis(1.1 * slowest, "time (ms)");
  Chart chart({.height = 290, .right = 24},
              bytes_axis(std::max(chosen_budget, static_cast<double>(tradeoff.curve.back().budget)),
                         "HBM for caches beyond their minimum, over all ranks"),
              y);
  draw_curve(chart, tradeoff.curve, "line c4",
             [](const CachePoint& p) { return p.parts.imbalance_ms; });
  draw_curve(chart, tradeoff.curve, "line c3",
             [](const CachePoint& p) { return p.parts.prefetch_delay_ms; });
  draw_curve(chart, tradeoff.curve, "line c0",
             [](const CachePoint& p) { return p.parts.cost_ms(); });
  std::vector<LegendEntry> legend{{"line c0", "cost"},
                                  {"line c3", "prefetch delay"},
                                  {"line c4", "packing imbalance"},
                                  {"ring c0", "Luus-Jaakola probe"},
                                  {"dot c2", "this plan"}};
  if (tradeoff.curve.front().stressed_ms) {
    draw_curve(chart, tradeoff.curve, "line c1",
               [](const CachePoint& p) { return p.stressed_ms.value_or(0); });
    legend.insert(legend.begin() + 1, {"line c1", "cost under stress"});
  }
  std::string caption =
      "Along the curve only cache sizes change; the shards stay where the plan has them.";
  const auto beyond = std::ranges::find(tradeoff.curve, false, &CachePoint::fits);
  if (beyond != tradeoff.curve.end()) {
    chart.cross({static_cast<double>(beyond->budget), beyond->parts.cost_ms()}, "red",
                format_bytes(beyond->budget) + ": needs more HBM");
    caption += " From the cross on, the devices would need more HBM.";
  }
  for (const BudgetProbe& probe : tradeoff.probes) {
    if (!probe.cost_ms) continue;
    chart.dot({static_cast<double>(probe.budget), *probe.cost_ms}, 3.5, "ring c0",
              fmt::format("probe {}: {} at {}", &probe - tradeoff.probes.data() + 1,
                          format_ms(*probe.cost_ms), format_bytes(probe.budget)));
  }
  const Point chosen{chosen_budget, tradeoff.chosen.cost_ms()};
  chart.dot(chosen, 7, "dot c2", "this plan, at " + format_bytes(tradeoff.chosen_budget));
  chart.label(chosen, format_ms(chosen.y));
  return figure("The cache trade-off", legend, chart.svg("Cost against cache budget"), caption);
}

}  // namespace rowstow::internal
