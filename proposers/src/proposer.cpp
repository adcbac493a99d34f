#include <fmt/format.h>

#include <algorithm>

#include "proposers.hpp"
#include "rowstow/base/internal/text.hpp"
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
  Proposal propose(const Search& search) const override { return entry_.propose(search); }

 private:
  Entry entry_;
};

}  // namespace

bool SearchOptions::uses(Technique technique) const {
  return std::ranges::count(disabled, technique) == 0;
}

Search::Search(const SearchSpace& search_space, const SearchOptions& search_options)
    : space(search_space), options(search_options), relaxation(relax(search_space)) {}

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
