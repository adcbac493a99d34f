#include "cpu/simd.hpp"

// Highway compiles this file once for each instruction set. Sums are held in arrays of vectors,
// which the scalable sets do not allow; the old x86 sets would only lengthen the build.
#define HWY_DISABLED_TARGETS \
  (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV | HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd.cpp"
#include <hwy/foreach_target.h>  // must precede highway.h
#include <hwy/highway.h>

#include "cpu/simd_keys.hpp"
#include "cpu/simd_lookup.hpp"
#include "cpu/simd_update.hpp"

HWY_BEFORE_NAMESPACE();
namespace rowstow::cpu::HWY_NAMESPACE {

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace rowstow::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rowstow::cpu {

HWY_EXPORT(find_keys);
HWY_EXPORT(sum_bag_groups);
HWY_EXPORT(pool);
HWY_EXPORT(gather);
HWY_EXPORT(sum_groups);
HWY_EXPORT(find_overflow);
HWY_EXPORT(update);
HWY_EXPORT(send_gradients);
HWY_EXPORT(target_name);

void run_simd(const ops::FindKeys& op, int group, std::int64_t begin, std::int64_t end) {
  HWY_DYNAMIC_DISPATCH(find_keys)(op, group, begin, end);
}
void run_simd(const ops::SumBagGroups& op, int group, std::int64_t begin, std::int64_t end) {
  HWY_DYNAMIC_DISPATCH(sum_bag_groups)(op, group, begin, end);
}
void run_simd(const ops::Pool& op, int group, std::int64_t begin, std::int64_t end) {
  HWY_DYNAMIC_DISPATCH(pool)(op, group, begin, end);
}
void run_simd(const ops::Gather& op, int group, std::int64_t begin, std::int64_t end) {
  HWY_DYNAMIC_DISPATCH(gather)(op, group, begin, end);
}
void run_simd(const ops::SumGroups& op, int group, std::int64_t begin, std::int64_t end) {
  HWY_DYNAMIC_DISPATCH(sum_groups)(op, group, begin, end);
}
void run_simd(const ops::FindOverflow& op, int group, std::int64_t begin, std::int64_t end) {
  HWY_DYNAMIC_DISPATCH(find_overflow)(op, group, begin, end);
}
void run_simd(const ops::Update& op, int group, std::int64_t begin, std::int64_t end) {
  HWY_DYNAMIC_DISPATCH(update)(op, group, begin, end);
}
void run_simd(const ops::SendGradients& op, int group, std::int64_t begin, std::int64_t end) {
  HWY_DYNAMIC_DISPATCH(send_gradients)(op, group, begin, end);
}
const char* instruction_set() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace rowstow::cpu
#endif
