#include "id_laws.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "rowstow/cost_model/miss_curve.hpp"
#include "rowstow/runtime/internal/hash.hpp"
#include "rowstow/spec/capacity.hpp"
#include "rowstow/spec/row_order.hpp"

namespace rowstow::driver {
namespace {

using std::int64_t;

/// Independent draws, exactly by Zipf's law: Hörmann and Derflinger's rejection-inversion.
class ZipfLaw final : public IdLaw {
 public:
  ZipfLaw(int64_t rows, double exponent, RowMap spread)
      : rows_(static_cast<double>(rows)),
        exponent_(exponent),
        low_(integral(1.5) - 1),
        high_(integral(rows_ + 0.5)),
        sure_(2 - inverse(integral(2.5) - std::pow(2, -exponent))),
        spread_(spread) {}

  void draw(std::span<int64_t> ids, Random& random) override {
    for (int64_t& id : ids) id = spread_.position_of(draw_rank(random) - 1);
  }

 private:
  int64_t draw_rank(Random& random) const {
    if (exponent_ == 0) return 1 + random.below(static_cast<int64_t>(rows_));
    while (true) {
      const double area = high_ + random.unit() * (low_ - high_);
      const double x = inverse(area);
      const double rank = std::clamp(std::floor(x + 0.5), 1.0, rows_);
      if (rank - x <= sure_ || area >= integral(rank + 0.5) - std::pow(rank, -exponent_)) {
        return static_cast<int64_t>(rank);
      }
    }
  }

  /// Of t^-exponent from 1 to x.
  double integral(double x) const {
    const double power = 1 - exponent_;
    return power == 0 ? std::log(x) : std::expm1(power * std::log(x)) / power;
  }
  double inverse(double area) const {
    const double power = 1 - exponent_;
    return std::exp(power == 0 ? area : std::log1p(std::max(power * area, -1.0)) / power);
  }

  double rows_, exponent_, low_, high_, sure_;
  RowMap spread_;
};

/// Rows by how recently they were used, as a Fenwick tree over the times of use.
class RecencyStack {
 public:
  int64_t size() const { return size_; }

  /// Removes the row that has `depth` more recent ones.
  int64_t take(int64_t depth) {
    int64_t older = size_ - 1 - depth;
    std::size_t time = 0;
    for (std::size_t stride = std::bit_floor(counts_.size() - 1); stride > 0; stride /= 2) {
      if (time + stride < counts_.size() && counts_[time + stride] <= older) {
        older -= counts_[time += stride];
      }
    }
    count(time, -1);
    return std::exchange(rows_[time], -1);
  }

  std::vector<int64_t> oldest_first() const {
    std::vector<int64_t> rows = rows_;
    std::erase(rows, -1);
    return rows;
  }

  void push(int64_t row) {
    if (rows_.size() + 1 >= counts_.size()) compact();
    count(rows_.size(), 1);
    rows_.push_back(row);
  }

 private:
  void count(std::size_t time, int change) {
    size_ += change;
    for (++time; time < counts_.size(); time += time & -time) counts_[time] += change;
  }

  void compact() {
    std::erase(rows_, -1);
    counts_.assign(2 * rows_.size() + 1024, 0);
    size_ = 0;
    for (std::size_t time = 0; time < rows_.size(); ++time) count(time, 1);
  }

  std::vector<int64_t> rows_, counts_;
  int64_t size_ = 0;
};

/// Draws each distinct row's reuse distance from a miss curve, so LRU misses what the curve says.
/// The other ids repeat those rows evenly.
class CurveLaw final : public IdLaw {
 public:
  CurveLaw(int64_t rows, MissCurve curve, RowMap spread)
      : rows_(rows), curve_(std::move(curve)), spread_(spread) {}

  void draw(std::span<int64_t> ids, Random& random) override {
    if (ids.empty()) return;
    const auto distinct =
        std::clamp<int64_t>(static_cast<int64_t>(curve_.unique_lookups() + random.unit()), 1,
                            std::min<int64_t>(rows_, std::ssize(ids)));
    for (int64_t i = 0; i < distinct; ++i) {
      // The i most recent rows are this batch's.
      const int64_t depth = std::clamp(distance(random.unit()), i, rows_ - 1);
      const int64_t row = depth < used_.size() ? used_.take(depth) : used_.size();
      used_.push(row);
      ids[i] = spread_.position_of(row);
    }
    for (int64_t i = distinct; i < std::ssize(ids); ++i) ids[i] = ids[random.below(distinct)];
    for (int64_t i = 1; i < std::ssize(ids); ++i) std::swap(ids[i], ids[random.below(i + 1)]);
  }

  std::vector<int64_t> memory() const override { return used_.oldest_first(); }

  void remember(std::span<const int64_t> memory) override {
    used_ = {};
    for (const int64_t row : memory) {
      if (row >= 0 && row < rows_ && used_.size() < rows_) used_.push(row);
    }
  }

 private:
  /// The size of the cache that misses this share.
  int64_t distance(double share) const {
    const std::vector<MissPoint>& points = curve_.points();
    const auto after = std::ranges::partition_point(
        points, [&](const MissPoint& point) { return point.miss_share > share; });
    if (after == points.begin()) return 0;
    if (after == points.end()) return rows_;
    const MissPoint& before = after[-1];
    const double along = (before.miss_share - share) / (before.miss_share - after->miss_share);
    return static_cast<int64_t>(std::lerp(before.load_factor, after->load_factor, along) *
                                static_cast<double>(rows_));
  }

  int64_t rows_;
  MissCurve curve_;
  RowMap spread_;
  RecencyStack used_;
};

/// Turns another law's ids, one to one, into keys from all over the 64-bit range.
class KeyLaw final : public IdLaw {
 public:
  KeyLaw(std::unique_ptr<IdLaw> ids, std::uint64_t salt) : ids_(std::move(ids)), salt_(salt) {}

  void draw(std::span<int64_t> ids, Random& random) override {
    ids_->draw(ids, random);
    for (int64_t& id : ids) id = static_cast<int64_t>(ops::mix(salt_ + id));
  }
  std::vector<int64_t> memory() const override { return ids_->memory(); }
  void remember(std::span<const int64_t> memory) override { ids_->remember(memory); }

 private:
  std::unique_ptr<IdLaw> ids_;
  std::uint64_t salt_;
};

}  // namespace

std::unique_ptr<IdLaw> make_id_law(const Spec& spec, const Table& table, bool sorted_ids) {
  if (table.hashing) {
    // The k-th most frequent key is the same whatever the capacity and the number of keys.
    auto law = make_id_law(spec, with_a_row_for_each_key(table), /*sorted_ids=*/true);
    if (sorted_ids) return law;
    return std::make_unique<KeyLaw>(std::move(law), runtime::hash_of(qualified_name(table)));
  }
  const int64_t rows = table.num_embeddings;
  const RowMap spread(sorted_ids ? RowOrder::kIdentity : RowOrder::kScrambled, rows,
                      "ids of " + qualified_name(table));
  if (table.access && !table.access->zipf) {
    return std::make_unique<CurveLaw>(rows, miss_curve(spec, table), spread);
  }
  return std::make_unique<ZipfLaw>(rows, table.access ? *table.access->zipf : 0, spread);
}

}  // namespace rowstow::driver
