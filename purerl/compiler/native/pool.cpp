// Threads that take shares of a loop. Unlike with OpenMP, nobody waits for a thread that has no
// core: the caller takes back each share that has not begun. Who runs a share changes no bit.

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <thread>

using Clock = std::chrono::steady_clock;
enum State { IDLE, OFFERED, TAKEN };
constexpr auto SPIN = std::chrono::milliseconds(1);  // Longer than most gaps between two loops.
static thread_local bool within_a_share;

static void relax(int& spins) {
  if (++spins % 256 == 0) std::this_thread::yield();
}

struct alignas(128) Worker {
  std::atomic<State> state = IDLE;
  const Share* share;
  std::exception_ptr error;
  std::atomic<bool> asleep = false;
  std::condition_variable alarm;
  std::mutex mutex;

  void attempt(int64_t index) {
    State offered = OFFERED;
    if (!state.compare_exchange_strong(offered, TAKEN)) return;
    within_a_share = true;
    try {
      (*share)(index);
    } catch (...) {
      error = std::current_exception();
    }
    within_a_share = false;
    state.store(IDLE, std::memory_order_release);
  }

  void serve(int64_t index) {
    for (std::unique_lock lock(mutex);; attempt(index)) {
      auto until = Clock::now() + SPIN;
      for (int spins = 0; state != OFFERED; relax(spins))
        if (spins % 256 == 255 && Clock::now() > until) {
          asleep = true;
          alarm.wait(lock);  // If it misses a call, the next offer wakes it.
          asleep = false;
          break;
        }
    }
  }
};

// Each calling thread has its own, which is never freed. A fork has none of its threads.
static thread_local std::deque<Worker>* pool;
static int forgetting = pthread_atfork(nullptr, nullptr, [] { pool = nullptr; });
// Between torch's own operations, OpenMP's threads are spinning on the cores.
static thread_local bool beside_torch;
// A thread can also lose its core within a share. The caller then works alone for 20 times as long
// as it had to wait.
static thread_local Clock::time_point alone_until;

extern "C" void purerl_share_out(int64_t count, const Share& share) {
  if (count == 1 || within_a_share || Clock::now() < alone_until) {
    for (int64_t k = 0; k < count; k++) share(k);
    return;
  }
  auto began = Clock::now();
  auto& workers = *(pool ? pool : pool = new std::deque<Worker>);
  for (int64_t k = 0; k < count; k++) {
    if (k == int64_t(workers.size())) {
      Worker& added = workers.emplace_back();
      if (k) std::thread(&Worker::serve, &added, k).detach();
    }
    workers[k].share = &share;
    workers[k].state.store(OFFERED, std::memory_order_release);
    if (workers[k].asleep && !beside_torch) workers[k].alarm.notify_one();
  }
  if (beside_torch) {
#pragma omp parallel for
    for (int64_t k = 0; k < count; k++) workers[k].attempt(k);
  }
  for (int64_t k = 0; k < count; k++)
    if (workers[k].state == OFFERED) workers[k].attempt(k);
  auto done = Clock::now();
  std::exception_ptr error;
  for (int64_t k = 0; k < count; k++) {
    for (int spins = 0; workers[k].state != IDLE;) relax(spins);
    if (workers[k].error) error = std::exchange(workers[k].error, nullptr);
  }
  auto waited = Clock::now() - done;
  if (waited > SPIN + (done - began)) alone_until = done + 20 * waited;
  if (error) std::rethrow_exception(error);
}
