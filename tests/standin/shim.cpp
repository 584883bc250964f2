// Wraps torch's CPU allocator, and logs every allocation and free in order.
#include <ATen/ThreadLocalState.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <vector>

namespace {

struct Event {
  int64_t address, size, device;  // a free has size 0
};

std::mutex lock;
auto* events = new std::vector<Event>;  // never destroyed: tensors are freed during exit too
std::atomic<bool> logging{false};
std::atomic<int64_t> device{0};
// Hears of an allocation as it happens, and returns an error message to refuse it.
std::atomic<const char* (*)(int64_t)> hook{nullptr};
// Some callers, such as a storage's clone(), go past SetCPUAllocator to the default allocator.
// That object is only a pointer to its virtual functions, so it is that pointer which is replaced.
void* real_functions = nullptr;
auto* const real = reinterpret_cast<c10::Allocator*>(&real_functions);

void become(const c10::Allocator* model) {
  std::memcpy(static_cast<void*>(c10::GetDefaultCPUAllocator()), model, sizeof(void*));
}

void append(void* memory, size_t size) {
  std::lock_guard<std::mutex> held(lock);
  events->push_back({reinterpret_cast<int64_t>(memory), static_cast<int64_t>(size), device});
}

void release(void* memory) {
  if (memory && logging) append(memory, 0);
  real->raw_deallocate(memory);
}

struct LoggingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* memory = real->raw_allocate(size);
    c10::DataPtr owner{memory, memory, release, c10::Device(c10::kCPU)};
    if (memory && logging && device >= 0) {
      append(memory, size);
      auto ask = hook.load();
      const char* refusal = ask ? ask(reinterpret_cast<int64_t>(memory)) : nullptr;
      TORCH_CHECK_WITH(OutOfMemoryError, !refusal, refusal);
    }
    return owner;
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

extern "C" {

void start() {
  static auto* ours = new LoggingAllocator;
  if (!real_functions) {
    std::memcpy(&real_functions, c10::GetDefaultCPUAllocator(), sizeof(void*));
    pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] {
      logging = false;
      lock.unlock();
    });
  }
  std::lock_guard<std::mutex> held(lock);
  events->clear();
  device = 0;
  logging = true;
  become(ours);
}

void stop() {
  logging = false;
  hook = nullptr;
  become(real);
}

int64_t swap_device(int64_t index) { return device.exchange(index); }

void set_hook(const char* (*function)(int64_t)) { hook = function; }

// Returns the log so far, which stays valid until the next call.
const Event* take(int64_t* count) {
  static std::vector<Event> taken;
  std::lock_guard<std::mutex> held(lock);
  taken.clear();
  taken.swap(*events);
  *count = static_cast<int64_t>(taken.size());
  return taken.data();
}

// Autograd hands grad mode, autocast and the like to its device threads in the same way.
at::ThreadLocalState* copy_thread_state() { return new at::ThreadLocalState; }

void adopt_thread_state(at::ThreadLocalState* state) {
  at::ThreadLocalState::setThreadLocalState(*state);
  delete state;
}
}
