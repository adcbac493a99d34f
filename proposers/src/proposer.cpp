#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "proposers.hpp"
#include "rowstow/base/internal/text.hpp"
#include "rowstow/proposers/internal/bound.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace {

struct Entry {
  const char* name;
  Proposal (*propose)(const Search&);
};

constexpr std::array<Entry, 4> kProposers{{{"auto", internal::propose_auto},
                                           {"greedy", internal::propose_greedy},
                                           {"scaleup", internal::propose_scaleup},
                                           {"exhaustive", internal::propose_exhaustive}}};

class BuiltInProposer final : public Proposer {
 public:
  explicit BuiltInProposer(Entry entry) : entry_(entry) {}
  std::string name() const override { return entry_.name; }
  Proposal propose(const Search& search) const override {
    // Only `auto` can go on where some table has no listed option that fits.
    const bool listed = std::isfinite(search.relaxation.lower_bound_ms);
    return listed || entry_.propose == internal::propose_auto ? entry_.propose(search) : Proposal{};
  }

 private:
  Entry entry_;
};

}  // namespace

std::vector<double> effort_levels(double effort) {
  std::vector<double> levels{0, 0.01, 0.1, 1};
  while (levels.back() < effort) levels.push_back(2 * levels.back());
  std::erase_if(levels, [&](double level) { return level > effort; });
  return levels;
}

Search::Search(const SearchSpace& search_space, const SearchOptions& search_options)
    : space(search_space), options(search_options), relaxation(relax(search_space)) {}

double Search::scale_ms() const {
  if (std::isfinite(relaxation.lower_bound_ms)) return std::max(relaxation.lower_bound_ms, 1e-9);
  double all_ms = space.fixed().exposed_ms;
  for (int table = 0; table < space.table_count(); ++table) {
    all_ms += space.candidates(table).front().footprints.front().exposed_ms;
  }
  return std::max(all_ms / space.rank_count(), 1e-9);
}

const internal::Envelope& Search::envelope() const {
  std::call_once(envelope_once_, [this] {
    envelope_ = std::make_shared<internal::Envelope>(
        internal::envelope_of(space, scale_ms(), options.threads));
  });
  return *envelope_;
}

const internal::Bound& Search::bound() const {
  std::call_once(bound_once_,
                 [this] { bound_ = std::make_shared<internal::Bound>(internal::bound_of(*this)); });
  return *bound_;
}

void Search::report(std::string_view stage, double done) const {
  if (options.progress && !cancelled_ && std::this_thread::get_id() == owner_) {
    done_ = std::max(done_, done);
    cancelled_ = !options.progress(stage, done_);
  }
  if (cancelled_) throw Cancelled();
}

std::vector<std::string> proposer_names() {
  std::vector<std::string> names;
  names.reserve(kProposers.size());
  for (const Entry& entry : kProposers) names.emplace_back(entry.name);
  return names;
}

std::shared_ptr<const Proposer> make_proposer(const std::string& name) {
  for (const Entry& entry : kProposers) {
    if (entry.name == name) return std::make_shared<BuiltInProposer>(entry);
  }
  throw InputError(fmt::format("unknown proposer \"{}\"", name),
                   internal::suggestion(name, proposer_names()));
}

}  // namespace rowstow
