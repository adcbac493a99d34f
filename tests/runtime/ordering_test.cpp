#include <sstream>

#include "support/catch.hpp"
#include "support/child.hpp"

using namespace rowstow;
using namespace rowstow::testing;

TEST_CASE("leaving out any one kind of wait for an event is noticed", "[no-gpu][long]") {
  const CommandResult whole = run_child({"train-without", "nothing"});
  INFO(whole.err);
  REQUIRE(whole.status == 0);
  std::istringstream lines(whole.out);
  int waits = 0;
  for (std::string wait; std::getline(lines, wait); ++waits) {
    INFO(wait);
    // A wrong result, an error, a sanitizer's report or a crash.
    CHECK(run_child({"train-without", wait}).status != 0);
  }
  CHECK(waits >= 22);
}
