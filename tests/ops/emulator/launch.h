// Follows a kernel's source, and runs its clusters one after another.

namespace emulator {

static Args arguments;
static bool started[MAX_THREADS], ended[MAX_THREADS];

static void thread_main() {
  kernel(arguments);
  require(!boxes[self].count, "a thread ended with stores in flight");
  ended[self] = progressed = true;
  _longjmp(scheduler, 1);
}

static void resume() {
  static char* stacks = static_cast<char*>(malloc(size_t{MAX_THREADS} * STACK_BYTES));
  static ucontext_t fresh;
  if (_setjmp(scheduler)) return;
  if (started[self]) _longjmp(contexts[self], 1);
  started[self] = true;
  getcontext(&fresh);
  fresh.uc_stack = {.ss_sp = stacks + size_t(self) * STACK_BYTES, .ss_size = STACK_BYTES};
  makecontext(&fresh, thread_main, 0);
  setcontext(&fresh);
}

static void run_cluster(unsigned first_block) {
  memset(cluster_memory, 0xFF, cluster_size * MAX_SHARED_BYTES);
  memset(started, 0, sizeof started), memset(ended, 0, sizeof ended);
  memset(warps, 0, sizeof warps), memset(named, 0, sizeof named);
  memset(boxes, 0, sizeof boxes), whole_cluster = {}, copies.count = 0;
  for (bool running = true; running && !fault;) {
    progressed = running = false;
    for (self = 0; self < cluster_size * blockDim.x && !fault; self++) {
      threadIdx.x = self % blockDim.x, blockIdx.x = first_block + own_block(), shared = cluster_memory[own_block()];
      if (!ended[self]) running = true, resume();
    }
    if (running && !progressed && !fault && !copies.land_some()) fault = "deadlock";
  }
  if (copies.count && !fault) fault = "a block ended with copies in flight";
}

}  // namespace emulator

extern "C" const char* emulate(unsigned grid, unsigned threads, int shared_bytes, const void* args, size_t size) {
  using namespace emulator;
  if (size != (sizeof(Args) + 7) / 8 * 8) return "the arguments do not match Args";
  if (threads > max_threads || shared_bytes > MAX_SHARED_BYTES) return "the block is too large";
  if (grid % cluster_size) return "the grid is not of whole clusters";
  memcpy(&arguments, args, sizeof(Args));
  gridDim.x = grid, blockDim.x = threads, emulator::shared_bytes = shared_bytes, fault = nullptr;
  for (unsigned block = 0; block < grid && !fault; block += cluster_size) run_cluster(block);
  return fault;
}
