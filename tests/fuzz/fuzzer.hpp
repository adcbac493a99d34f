#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "rowstow/spec/error.hpp"
#include "support/files.hpp"

namespace rowstow::testing {

/// Each fuzzer defines it. It may throw InputError; anything else is a finding.
void fuzz(const std::string& input);

inline void expect(bool holds, const std::string& property) {
  if (!holds) throw std::logic_error(property);
}

/// For steps after the reading, where a refusal would be a finding too.
template <class Step>
void without_refusal(const Step& step) {
  try {
    step();
  } catch (const InputError& error) {
    throw std::logic_error(error.what());
  }
}

}  // namespace rowstow::testing

// NOLINTNEXTLINE(readability-identifier-naming,misc-definitions-in-headers): libFuzzer's entry
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    rowstow::testing::fuzz({reinterpret_cast<const char*>(data), size});
  } catch (const rowstow::InputError& error) {
    rowstow::testing::expect(*error.what() != '\0', "a refusal has a message");
  }
  return 0;
}
