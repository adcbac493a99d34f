#pragma once

// The cheapest plan if each table could be a mix of its corners: a linear program, solved by
// cutting planes in the prices of the lines. Any prices give a true bound, so rounding in the
// solver can only weaken it.

#include <cstdint>
#include <vector>

#include "rowstow/proposers/internal/envelope.hpp"

namespace rowstow::internal {

/// A corner for each table.
struct Selection {
  std::vector<int> corners;
  /// By line, with the offsets.
  std::vector<double> amounts;
  /// Its share in the mix.
  double weight = 0;
};

struct Mix {
  /// Infinite if nothing fits.
  double bound_ms = 0;
  /// By line: those that prove the bound.
  std::vector<double> prices;
  /// The heaviest first.
  std::vector<Selection> selections;
};

class Mixer {
 public:
  Mixer(const Envelope& envelope, double cover_ms, double scale_ms);

  /// Of the plans that use only these corners of each table, in rising order, and whose slowest
  /// rank bears at least `excess_ms` above what every rank does. It starts from `prices`, which may
  /// be empty.
  Mix solve(const std::vector<std::vector<int>>& corners, const Sides& excess_ms,
            std::vector<double> prices);

  /// The corner's amounts at these prices.
  double price_of(int table, int corner, const std::vector<double>& prices) const;
  /// In numbers read.
  std::int64_t work() const { return work_; }

 private:
  int cheapest_line(const Share& share, const std::vector<double>& prices, double& amount) const;
  Selection select(const std::vector<std::vector<int>>& corners, const Sides& excess_ms,
                   const std::vector<double>& prices);
  double value_of(const Selection& selection, const std::vector<double>& prices) const;
  /// Scales them down until the sides' weights are those of some step.
  void normalise(std::vector<double>& prices) const;

  const Envelope& envelope_;
  const Lines& lines_;
  double cover_ms_;
  double scale_ms_;
  /// By line: an amount that counts as 1 in the program.
  std::vector<double> units_;
  /// By table, the corners that some pass has found the cheapest.
  std::vector<std::vector<int>> chosen_;
  std::int64_t work_ = 0;
};

}  // namespace rowstow::internal
