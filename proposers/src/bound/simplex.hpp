#pragma once

#include <vector>

namespace rowstow::internal {

/// A small linear program whose limits arrive one by one, solved by the dual simplex method:
/// minimise costs . x for x >= 0. No cost is negative, so x = 0 is where it starts.
class Simplex {
 public:
  explicit Simplex(const std::vector<double>& costs);

  /// Requires factors . x <= limit, and returns the limit's index.
  int add_limit(const std::vector<double>& factors, double limit);
  /// Returns false if rounding kept it from ending.
  bool solve();

  std::vector<double> solution() const;
  /// What the optimum would gain if the limit were one higher.
  double price_of(int limit) const;

 private:
  void pivot(std::size_t row, std::size_t column);

  /// Each row is one basic variable: its last entry, less the others times the free variables.
  /// The limits' slacks are numbered after the program's own variables.
  std::vector<std::vector<double>> rows_;
  std::vector<double> costs_;
  std::vector<int> basic_;
  std::vector<int> free_;
};

}  // namespace rowstow::internal
