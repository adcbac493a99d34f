#include "rowstow/proposers/line_search.hpp"

#include <algorithm>
#include <cmath>

#include "random.hpp"

namespace rowstow {
namespace {

class Prober {
 public:
  Prober(const std::function<double(double)>& function, double first, int max_probes)
      : function_(function),
        max_probes_(max_probes),
        best_{first, function(first)},
        probes_{best_} {}

  bool done() const { return std::ssize(probes_) >= max_probes_; }
  const Probe& best() const { return best_; }
  const std::vector<Probe>& probes() const { return probes_; }

  bool improves_at(double at) {
    const Probe& probe = probes_.emplace_back(Probe{at, function_(at)});
    if (!(probe.value < best_.value)) return false;
    best_ = probe;
    return true;
  }

 private:
  const std::function<double(double)>& function_;
  int max_probes_;
  Probe best_;
  std::vector<Probe> probes_;
};

void luus_jaakola(Prober& prober, double low, double high, const LineSearchOptions& options) {
  internal::Random random(options.seed);
  double distance = high - low;
  bool high_probed = false;
  // Ends early only if the distance has shrunk below what a double can tell apart.
  for (int rejected = 0; !prober.done() && rejected < 100;) {
    const double at =
        std::clamp(prober.best().at + (2 * random.uniform() - 1) * distance, low, high);
    if (at == low || (at == high && high_probed)) {
      ++rejected;
      continue;
    }
    rejected = 0;
    high_probed = high_probed || at == high;
    // Until some point is defined there is nothing to close in on.
    if (!prober.improves_at(at) && std::isfinite(prober.best().value)) distance *= options.shrink;
  }
}

void binary(Prober& prober, double low, double high) {
  while (!prober.done()) {
    const double middle = (low + high) / 2;
    if (middle <= low || middle >= high) return;
    (prober.improves_at(middle) ? low : high) = middle;
  }
}

}  // namespace

std::vector<Probe> search_line(const std::function<double(double)>& function, double low,
                               double high, const LineSearchOptions& options) {
  Prober prober(function, low, high > low ? options.probes : 1);
  switch (options.method) {
    case LineSearch::kLuusJaakola: luus_jaakola(prober, low, high, options); break;
    case LineSearch::kBinary: binary(prober, low, high); break;
    case LineSearch::kGrid:
      for (int i = 1; !prober.done(); ++i) {
        prober.improves_at(std::lerp(low, high, i / (options.probes - 1.0)));
      }
  }
  return prober.probes();
}

}  // namespace rowstow
