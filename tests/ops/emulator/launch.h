// Follows a kernel's source, and runs its blocks one after another.

namespace emulator {

static Args arguments;
static bool started[MAX_THREADS], ended[MAX_THREADS];

static void thread_main() {
  kernel(arguments);
  ended[threadIdx.x] = progressed = true;
  _longjmp(scheduler, 1);
}

static void resume() {
  static char* stacks = static_cast<char*>(malloc(size_t{MAX_THREADS} * STACK_BYTES));
  static ucontext_t fresh;
  if (_setjmp(scheduler)) return;
  if (started[threadIdx.x]) _longjmp(contexts[threadIdx.x], 1);
  started[threadIdx.x] = true;
  getcontext(&fresh);
  fresh.uc_stack = {.ss_sp = stacks + size_t{threadIdx.x} * STACK_BYTES, .ss_size = STACK_BYTES};
  makecontext(&fresh, thread_main, 0);
  setcontext(&fresh);
}

static void run_block() {
  memset(shared, 0xFF, sizeof shared), memset(started, 0, sizeof started), memset(ended, 0, sizeof ended);
  memset(warps, 0, sizeof warps), memset(named, 0, sizeof named);
  copies.count = 0;
  for (bool running = true; running && !fault;) {
    progressed = running = false;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x && !fault; threadIdx.x++)
      if (!ended[threadIdx.x]) running = true, resume();
    if (running && !progressed && !fault && !copies.land_some()) fault = "deadlock";
  }
  if (copies.count && !fault) fault = "a block ended with copies in flight";
}

}  // namespace emulator

extern "C" const char* emulate(unsigned grid, unsigned threads, int shared_bytes, const void* args, size_t size) {
  using namespace emulator;
  if (size != (sizeof(Args) + 7) / 8 * 8) return "the arguments do not match Args";
  if (threads > max_threads || shared_bytes > int{sizeof shared}) return "the block is too large";
  memcpy(&arguments, args, sizeof(Args));
  gridDim.x = grid, blockDim.x = threads, emulator::shared_bytes = shared_bytes, fault = nullptr;
  for (blockIdx.x = 0; blockIdx.x < grid && !fault; blockIdx.x++) run_block();
  return fault;
}
