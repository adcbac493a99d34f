#include "scheduler.hpp"

#include <sys/mman.h>

namespace emulator {
namespace {

Scheduler& the_scheduler() {
  // Never destroyed: devices in other statics may outlive any order of destruction.
  static auto* const scheduler = new Scheduler;
  return *scheduler;
}

struct ThreadsStream {
  ~ThreadsStream() {
    const Scheduler::Access machine;
    queue->destroyed = true;
  }

  StreamQueue* queue;
};

/// Only a host whose call has failed acquires it.
constexpr char kAllWork = 0;

struct Turn {
  StreamQueue* stream;
  const Task* task;
};

/// It lies on the stack of a host thread, with which no stream is ordered.
Turn read_turn(const void* argument) {
  const Unobserved unobserved;
  return *static_cast<const Turn*>(argument);
}

void begin_task(const void* argument) {
  const auto [stream, task] = read_turn(argument);
  acquire(task);
  if (task->awaited) acquire(task->awaited.get());
  if (task->block_threads > 0) {
    release(&stream->started);
    Fiber::yield();
    acquire(&stream->ended);
  } else if (task->work) {
    task->work();
  }
  if (task->fires) release(task->fires.get());
  release(&kAllWork);
}

}  // namespace

Scheduler::Access::Access() : scheduler_(&the_scheduler()), lock_(scheduler_->mutex_) {}

void Scheduler::Access::await(const Signal& signal) {
  while (!signal.fired) {
    if (!scheduler_->run_one()) scheduler_->changed_.wait(lock_);
  }
  acquire(&signal);
}

void Scheduler::configure(const Settings& chosen) {
  drain();
  settings = chosen;
  failed = false;
  observations = {};
  random_.seed(chosen.seed);
  constexpr unsigned kEagerness[] = {0, 2, 4, 7};
  eagerness_ = kEagerness[chosen.seed % 4];
}

StreamQueue* Scheduler::create_stream() {
  streams_.remove_if(
      [](const StreamQueue& stream) { return stream.destroyed && stream.tasks.empty(); });
  StreamQueue& stream = streams_.emplace_back();
  stream.priority = random_();
  // Streams that shared fibers would hide their races.
  if (!shared_warps_) shared_warps_ = std::make_shared<Warps>(32);
  stream.warps = checks_races() ? std::make_shared<Warps>(33 + random_() % 12) : shared_warps_;
  return &stream;
}

void Scheduler::enqueue(StreamQueue* stream, Task task) {
  if (stream == nullptr) {
    StreamQueue*& own = default_streams_[current_device()];
    stream = own = own != nullptr ? own : create_stream();
  } else if (stream == kStreamPerThread) {
    thread_local const ThreadsStream own{create_stream()};
    stream = own.queue;
  }
  release(&stream->tasks.emplace_back(std::move(task)));
  changed_.notify_all();
  while (random_() % 8 < eagerness_ && run_one()) {
  }
}

bool Scheduler::Access::poll(const Signal& signal) {
  thread_local const Signal* last_unfired = nullptr;
  const bool again = last_unfired == &signal;
  auto turns = scheduler_->random_() % 8;
  while (!signal.fired && (again || turns-- > 0) && scheduler_->run_one()) {
  }
  if (again && !signal.fired) scheduler_->changed_.wait_for(lock_, std::chrono::milliseconds(5));
  last_unfired = signal.fired ? nullptr : &signal;
  if (signal.fired) acquire(&signal);
  return signal.fired;
}

void Scheduler::fire(Signal& signal) {
  signal.fired = true;
  changed_.notify_all();
}

void Scheduler::drain() {
  while (run_one()) {
  }
}

bool Scheduler::fails_now() {
  if (settings.fail_after < 0 || settings.fail_after-- > 0) return false;
  // A device that has failed leaves nothing running.
  drain();
  acquire(&kAllWork);
  return failed = true;
}

/// The stream with the highest priority runs as far ahead as it can, which is what finds a missing
/// event; priorities change now and then.
bool Scheduler::run_one() {
  StreamQueue* chosen = nullptr;
  for (StreamQueue& stream : streams_) {
    if (stream.tasks.empty()) continue;
    const Task& task = stream.tasks.front();
    if (task.awaited && !task.awaited->fired) continue;
    if (chosen == nullptr || stream.priority > chosen->priority) chosen = &stream;
  }
  if (chosen == nullptr) return false;
  run_front(*chosen);
  if (random_() % 24 == 0) chosen->priority = random_();
  return true;
}

void Scheduler::run_front(StreamQueue& stream) {
  const Task& task = stream.tasks.front();
  if (task.work) protect(PROT_READ | PROT_WRITE);
  const Turn turn{&stream, &task};
  stream.fiber.start(begin_task, &turn);
  if (task.block_threads > 0) {
    if (settings.tracer != nullptr) settings.tracer->begin_kernel(task.name);
    stream.warps->run(task.blocks, task.block_threads, task.work, &stream.started, &stream.ended,
                      random_, settings.tracer);
    if (settings.tracer != nullptr) settings.tracer->end_kernel();
    stream.fiber.resume();
  }
  if (task.work) protect(PROT_NONE);
  if (task.fires) fire(*task.fires);
  stream.tasks.pop_front();
}

void Scheduler::protect(int access) {
  for (const auto& [data, block] : device_memory) {
    if (block.second) mprotect(data, block.first, access);
  }
}

void configure(const Settings& settings) { Scheduler::Access()->configure(settings); }
Observations observations() { return Scheduler::Access()->observations; }
bool has_failed() { return Scheduler::Access()->failed; }

}  // namespace emulator
