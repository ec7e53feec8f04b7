// A team is the threads that run one kernel call. All run the same code, and `wait` is their barrier.
//
// OpenMP only starts the threads. Its own barriers sleep in the OS once a process has more OpenMP threads than cores,
// which happens as soon as two threads have used torch. A decode step has about two hundred barriers.
#pragma once
#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <new>
#include <vector>

// Working memory that is kept from call to call, aligned to a cache line.
class Scratch {
 public:
  template <class T>
  T* take(long count) {
    if (bytes_.size() < count * sizeof(T) + 64) bytes_.resize(count * sizeof(T) + 64);
    return (T*)(((long)bytes_.data() + 63) / 64 * 64);
  }

 private:
  std::vector<char> bytes_;
};

// With fewer tasks of uneven cost than this, threads would wait long for the last one.
constexpr long kTasksPerThread = 8;

struct Part {
  long first, last;
};

// Returns one of `parts` even shares of `count` items.
inline Part share_of(long count, long part, long parts) { return {count * part / parts, count * (part + 1) / parts}; }

class Team {
 public:
  // `common_bytes` is the size of `common()`.
  template <class Work>
  static void run(long threads, long common_bytes, Work work) {
    static thread_local Scratch scratch;
    Board board;
    char* const common = scratch.take<char>(common_bytes);
#pragma omp parallel num_threads(threads)
    {
      Team team(board, common);
      try {
        work(team);
      } catch (const std::bad_alloc&) {  // An exception that left the parallel region would abort the process.
        board.out_of_memory = true;
      }
    }
    if (board.out_of_memory) throw std::bad_alloc();
  }

  long size() const { return size_; }
  bool is_first() const { return index_ == 0; }
  void* common() const { return common_; }

  // Returns this thread's even share of `count` items.
  Part part(long count) const { return share_of(count, index_, size_); }

  void wait() {
    if (size_ == 1) return;
    arrivals_ += size_;
    board_.arrivals.fetch_add(1, std::memory_order_release);
    for (long spins = 0; board_.arrivals.load(std::memory_order_acquire) < arrivals_; ++spins) {
      if (spins < kSpins)
        __builtin_ia32_pause();
      else if (board_.out_of_memory)
        throw std::bad_alloc();
      else  // The late thread may need this core, or the container's CPU quota.
        spins < kYields ? sched_yield() : usleep(100);
    }
  }

  // Returns the same memory to every thread. All must have passed a barrier since they last used an earlier result.
  template <class T>
  T* allocate(long count) {
    static thread_local Scratch scratch;
    if (index_ == 0) board_.allocated = scratch.take<T>(count);
    wait();
    return (T*)board_.allocated;
  }

  // Runs `count` tasks of uneven cost, each on the next free thread, and waits for them all.
  template <class Task>
  void deal(long count, Task task) {
    for (long next; (next = board_.claims.fetch_add(1, std::memory_order_relaxed) - claims_) < count;) task(next);
    claims_ += count + size_;  // Each thread's last claim found no task.
    wait();
  }

 private:
  static constexpr long kSpins = 1000, kYields = 10000;

  struct Board {
    alignas(64) std::atomic<long> arrivals{0};
    alignas(64) std::atomic<long> claims{0};
    std::atomic<bool> out_of_memory{false};
    void* allocated = nullptr;
  };

  Team(Board& board, char* common)
      : board_(board), common_(common), index_(omp_get_thread_num()), size_(omp_get_num_threads()) {}

  Board& board_;
  char* const common_;
  const long index_, size_;
  long arrivals_ = 0, claims_ = 0;
};
