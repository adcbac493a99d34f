#pragma once

#include <functional>

namespace rowstow::internal {

/// `threads`, or for 0 the cores that this process may use.
int thread_count(int threads);

/// Calls `work(i)` for each i in [0, count), on the calling thread and others. After a call
/// throws no more are started, and the exception is rethrown.
void parallel_for(int count, int threads, const std::function<void(int)>& work);

}  // namespace rowstow::internal
