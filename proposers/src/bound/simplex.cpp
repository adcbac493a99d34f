#include "simplex.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

namespace rowstow::internal {

Simplex::Simplex(const std::vector<double>& costs) : costs_(costs), free_(costs.size()) {
  std::iota(free_.begin(), free_.end(), 0);
  costs_.push_back(0);
}

int Simplex::add_limit(const std::vector<double>& factors, double limit) {
  const int variables = static_cast<int>(free_.size());
  std::vector<double> row(variables + 1);
  row.back() = limit;
  for (int j = 0; j < variables; ++j) row[j] = free_[j] < variables ? factors[free_[j]] : 0;
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    if (basic_[i] >= variables) continue;
    for (int j = 0; j <= variables; ++j) row[j] -= factors[basic_[i]] * rows_[i][j];
  }
  basic_.push_back(variables + static_cast<int>(rows_.size()));
  rows_.push_back(std::move(row));
  return basic_.back() - variables;
}

bool Simplex::solve() {
  for (int turn = 0; turn < 200; ++turn) {
    const auto worst =
        std::ranges::min_element(rows_, {}, [](const auto& row) { return row.back(); });
    if (worst->back() > -1e-9) return true;
    std::size_t entering = free_.size();
    double least = std::numeric_limits<double>::infinity();
    for (std::size_t j = 0; j < free_.size(); ++j) {
      if ((*worst)[j] > -1e-10) continue;
      // The margin favours a large pivot among those that are nearly tied.
      const double ratio = (std::max(costs_[j], 0.0) + 1e-13) / -(*worst)[j];
      if (ratio >= least) continue;
      least = ratio;
      entering = j;
    }
    if (entering == free_.size()) return false;
    pivot(worst - rows_.begin(), entering);
  }
  return false;
}

void Simplex::pivot(std::size_t row, std::size_t column) {
  std::vector<double>& leaving = rows_[row];
  const double scale = 1 / std::exchange(leaving[column], 1);
  for (double& entry : leaving) entry *= scale;
  const auto eliminate = [&](std::vector<double>& other) {
    const double factor = std::exchange(other[column], 0);
    for (std::size_t j = 0; factor != 0 && j < other.size(); ++j) other[j] -= factor * leaving[j];
  };
  for (std::vector<double>& other : rows_) {
    if (&other != &leaving) eliminate(other);
  }
  eliminate(costs_);
  std::swap(basic_[row], free_[column]);
}

std::vector<double> Simplex::solution() const {
  std::vector<double> values(free_.size());
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    if (basic_[i] < std::ssize(values)) values[basic_[i]] = std::max(rows_[i].back(), 0.0);
  }
  return values;
}

double Simplex::price_of(int limit) const {
  const auto found = std::ranges::find(free_, limit + static_cast<int>(free_.size()));
  return found == free_.end() ? 0 : std::max(costs_[found - free_.begin()], 0.0);
}

}  // namespace rowstow::internal
