#pragma once

// The hot operations for some items of one group, on the best instruction set of this machine.
// Every instruction set gives the same bits as a GPU's forms of them.

#include "ops/keys.hpp"
#include "ops/rows_exchange.hpp"

namespace rowstow::cpu {

void run_simd(const ops::FindKeys& op, int group, std::int64_t begin, std::int64_t end);
void run_simd(const ops::SumBagGroups& op, int group, std::int64_t begin, std::int64_t end);
void run_simd(const ops::Pool& op, int group, std::int64_t begin, std::int64_t end);
void run_simd(const ops::Gather& op, int group, std::int64_t begin, std::int64_t end);
void run_simd(const ops::SumGroups& op, int group, std::int64_t begin, std::int64_t end);
void run_simd(const ops::FindOverflow& op, int group, std::int64_t begin, std::int64_t end);
void run_simd(const ops::Update& op, int group, std::int64_t begin, std::int64_t end);
void run_simd(const ops::SendGradients& op, int group, std::int64_t begin, std::int64_t end);

const char* instruction_set();

}  // namespace rowstow::cpu
