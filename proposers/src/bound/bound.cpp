// Branch and bound over mixes of corners. A mix cheats in two ways, and a branch rules one out. It
// may keep half a table in HBM, so one branch has the table's plans in HBM and the other the rest.
// And it sees only means, so one branch has the plans whose slowest shard is above some time, and
// the other drops the corners that have such a shard.

#include "rowstow/proposers/internal/bound.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>
#include <set>

#include "mixing.hpp"

namespace rowstow::internal {
namespace {

constexpr std::int64_t kMaxBoundWork = 120'000'000;
/// A cheat that gains less than this share of the bound is left alone.
constexpr double kNegligible = 5e-4;
constexpr std::size_t kMaxHints = 8;

/// What a branch tells corners apart by.
enum class Trait { kKernel, kExchange, kShape, kSize };

/// Keeps a table's corners whose trait is at most `value`, or else those above it.
struct Cut {
  int table = 0;
  Trait trait{};
  double value = 0;
  bool above = false;
};

struct Node {
  std::vector<Cut> cuts;
  /// The range of the largest excess on each side.
  Sides low{};
  Sides high{HUGE_VAL, HUGE_VAL, HUGE_VAL};
  Mix mix;
};

class Brancher {
 public:
  explicit Brancher(const Search& search)
      : search_(search),
        envelope_(search.envelope()),
        lines_(envelope_.lines),
        rating_(search.space.model().rating()),
        mixer_(envelope_, rating_.cover_ms, search.scale_ms()),
        corners_(envelope_.tables.size()) {}

  Bound run() {
    open({});
    while (!open_.empty() && mixer_.work() < kMaxBoundWork) {
      search_.report("bounding", 0.02);
      auto halves = branch(open_.begin()->second);
      if (halves.empty()) break;
      open_.erase(open_.begin());
      for (Node& half : halves) open(std::move(half));
    }
    if (open_.empty()) return {HUGE_VAL};
    // Sums in another order may differ in their last digits.
    const Node best = open_.begin()->second;
    Bound bound{std::max(best.mix.bound_ms, colocation_bound()) * (1 - 1e-12), prices_of(best.mix)};
    add_hints(bound.hints);
    if (search_.space.spec().cost_model == CostModelKind::kNative)
      add_finer_hints(best, bound.hints);
    return bound;
  }

 private:
  double trait_of(int table, int index, Trait trait) const {
    const TableEnvelope& own = envelope_.tables[table];
    const Corner& corner = own.corners[index];
    const Split& split = own.shapes[corner.shape].split;
    switch (trait) {
      case Trait::kKernel: return static_cast<double>(split.compute_kernel);
      case Trait::kExchange: return static_cast<double>(split.exchange);
      case Trait::kShape: return corner.shape;
      case Trait::kSize: break;
    }
    return corner.size;
  }

  void open(Node node) {
    for (int table = 0; table < std::ssize(corners_); ++table) {
      const std::vector<Corner>& all = envelope_.tables[table].corners;
      corners_[table].clear();
      for (int index = 0; index < std::ssize(all); ++index) {
        if (std::ranges::equal(all[index].excess_ms, node.high, std::less_equal{}))
          corners_[table].push_back(index);
      }
    }
    for (const Cut& cut : node.cuts) {
      std::erase_if(corners_[cut.table], [&](int index) {
        const double trait = trait_of(cut.table, index, cut.trait);
        return cut.above ? trait < cut.value : trait > cut.value;
      });
    }
    raise_lows(node);
    const double parent_ms = node.mix.bound_ms;
    node.mix = mixer_.solve(corners_, node.low, node.mix.prices);
    node.mix.bound_ms = std::max(node.mix.bound_ms, parent_ms);
    // Of equal bounds the newest goes first, to end a plateau soon.
    const double bound_ms = node.mix.bound_ms;
    if (std::isfinite(bound_ms))
      open_.emplace_hint(open_.lower_bound(bound_ms), bound_ms, std::move(node));
  }

  /// Some corner of every table is used.
  void raise_lows(Node& node) const {
    for (int table = 0; table < std::ssize(corners_); ++table) {
      Sides least{HUGE_VAL, HUGE_VAL, HUGE_VAL};
      for (int index : corners_[table]) {
        std::ranges::transform(least, envelope_.tables[table].corners[index].excess_ms,
                               least.begin(), std::ranges::min);
      }
      std::ranges::transform(node.low, least, node.low.begin(), std::ranges::max);
    }
  }

  /// Two nodes that hold all the plans of this one; none if its mix hardly cheats.
  std::vector<Node> branch(const Node& node) const {
    const auto [side, threshold_ms, excess_gain] = largest_excess(node);
    const auto [cut, mixing_gain] = largest_mixing(node.mix);
    if (std::max(excess_gain, mixing_gain) <= kNegligible * node.mix.bound_ms) return {};
    std::vector<Node> halves(
        2, {node.cuts, node.low, node.high, {node.mix.bound_ms, node.mix.prices}});
    if (excess_gain >= mixing_gain) {
      halves[0].high[side] = halves[1].low[side] = threshold_ms;
    } else {
      for (Node& half : halves) half.cuts.push_back(cut);
      halves[1].cuts.back().above = true;
    }
    return halves;
  }

  struct Excess {
    int side = 0;
    double threshold_ms = 0;
    double gain_ms = 0;
  };

  /// The side on which the mix's slowest shard would add most to the cost.
  Excess largest_excess(const Node& node) const {
    std::vector<double> mean(lines_.count());
    Sides slowest{};
    for (const Selection& selection : node.mix.selections) {
      for (int line = 0; line < lines_.count(); ++line)
        mean[line] += selection.weight * selection.amounts[line];
      for (std::size_t table = 0; table < corners_.size(); ++table) {
        std::ranges::transform(slowest,
                               envelope_.tables[table].corners[selection.corners[table]].excess_ms,
                               slowest.begin(), std::ranges::max);
      }
    }
    Sides ms{};
    for (int line = 0; line < lines_.count(); ++line) {
      if (const int side = lines_.side_of(line); side >= 0)
        ms[side] = std::max(ms[side], mean[line]);
    }
    Excess largest;
    for (int side = 0; side < kSides; ++side) {
      const double floor_ms = mean[lines_.floor(side)] - node.low[side];
      Sides with = ms;
      with[side] = std::max(ms[side], floor_ms + slowest[side]);
      const double gain = rating_(with[0] + with[1], with[2]) - rating_(ms[0] + ms[1], ms[2]);
      // Up to here, the excess costs this mix nothing.
      const double free_ms = slowest[side] - gain;
      const double threshold =
          std::min(std::midpoint(free_ms, slowest[side]), 2 * free_ms + 0.1 * node.mix.bound_ms);
      if (gain > largest.gain_ms) largest = {side, threshold, gain};
    }
    return largest;
  }

  /// The table whose mixed corners differ most in what they put on the lines.
  std::pair<Cut, double> largest_mixing(const Mix& mix) const {
    std::pair<Cut, double> largest{{}, 0};
    const Selection& main = mix.selections.front();
    for (const Selection& other : mix.selections) {
      for (int table = 0; table < std::ssize(corners_); ++table) {
        const int a = main.corners[table];
        const int b = other.corners[table];
        const auto cut = a == b ? std::nullopt : cut_between(table, a, b);
        if (!cut) continue;
        const double gain = std::min(other.weight + 0.05, 0.5) * distance(table, a, b, mix.prices);
        if (gain > largest.second) largest = {*cut, gain};
      }
    }
    return largest;
  }

  std::optional<Cut> cut_between(int table, int a, int b) const {
    for (Trait trait : {Trait::kKernel, Trait::kExchange, Trait::kShape, Trait::kSize}) {
      const double first = trait_of(table, a, trait);
      const double second = trait_of(table, b, trait);
      if (first == second) continue;
      const double middle = std::floor((first + second) / 2);
      if (trait != Trait::kSize) return Cut{table, trait, middle + 0.5};
      // A cache may lie between two neighbouring sizes, so both halves keep the middle one. Sizes
      // are counted within a shape, and any count divides every shape's sizes truly.
      if (std::abs(first - second) > 1) return Cut{table, trait, middle};
    }
    return std::nullopt;
  }

  double distance(int table, int a, int b, const std::vector<double>& prices) const {
    double sum = 0;
    for (int side = -1; side < kSides; ++side) {
      std::vector<double> own = prices;
      for (int line = 0; line < lines_.count(); ++line)
        own[line] *= lines_.side_of(line) == side ? 1 : 0;
      sum += std::abs(mixer_.price_of(table, a, own) - mixer_.price_of(table, b, own));
    }
    return sum;
  }

  /// Tables that share a rank add up on it.
  double colocation_bound() const {
    std::map<int, double> by_group;
    for (int table = 0; table < std::ssize(corners_); ++table) {
      const std::vector<int>& group = search_.space.colocated(table);
      if (group.empty()) continue;
      double least = HUGE_VAL;
      for (const Corner& corner : envelope_.tables[table].corners) {
        least = std::min(least, corner.excess_ms[0] + corner.excess_ms[1]);
      }
      by_group[group.front()] += least;
    }
    double bound = 0;
    for (const auto& [first, ms] : by_group) bound = std::max(bound, ms);
    return bound + lines_.offsets()[lines_.floor(0)] + lines_.offsets()[lines_.floor(1)];
  }

  Prices prices_of(const Mix& mix) const {
    Prices prices;
    for (int line = 0; line < lines_.count(); ++line) {
      if (lines_.side_of(line) == 2) prices.overlap += mix.prices[line];
    }
    for (int group = 0; group < lines_.group_count(); ++group) {
      prices.per_hbm_byte += mix.prices[lines_.hbm(group)] * lines_.groups()[group].ranks;
      prices.per_ddr_byte += mix.prices[lines_.ddr(group)] * lines_.groups()[group].ranks;
    }
    return prices;
  }

  /// Shards that take up a whole side pack badly, so some hints have smaller ones.
  void add_finer_hints(const Node& best, std::vector<std::vector<Hint>>& hints) {
    for (double share : {0.12, 0.25}) {
      open_.clear();
      open({.high = {share * best.mix.bound_ms, share * best.mix.bound_ms,
                     0.7 * (best.mix.bound_ms + rating_.cover_ms)},
            .mix = {0, best.mix.prices}});
      std::vector<std::vector<Hint>> finer;
      add_hints(finer);
      hints.insert(hints.begin() + (search_.space.table_count() > 30 ? 0 : 1), finer.begin(),
                   finer.end());
    }
  }

  void add_hints(std::vector<std::vector<Hint>>& found) const {
    std::set<std::vector<ComputeKernel>> seen;
    for (const auto& [bound_ms, node] : open_) {
      std::vector<Hint> hints;
      std::vector<ComputeKernel> kernels;
      for (std::size_t table = 0; table < corners_.size(); ++table) {
        const TableEnvelope& own = envelope_.tables[table];
        const Corner& corner = own.corners[node.mix.selections.front().corners[table]];
        hints.push_back({own.shapes[corner.shape].split, corner.cache_load_factor});
        kernels.push_back(hints.back().split.compute_kernel);
      }
      if (seen.insert(kernels).second) found.push_back(std::move(hints));
      if (found.size() == kMaxHints) break;
    }
  }

  const Search& search_;
  const Envelope& envelope_;
  const Lines& lines_;
  Rating rating_;
  Mixer mixer_;
  /// Of the node that is being opened.
  std::vector<std::vector<int>> corners_;
  /// By bound.
  std::multimap<double, Node> open_;
};

}  // namespace

Bound bound_of(const Search& search) { return Brancher(search).run(); }

}  // namespace rowstow::internal
