// After this kernel, all that the ranks' earlier kernels wrote to one another's memory can be read.
//
// It does not let the next kernel start early, since some read their inputs before they wait.
#include <peers.cuh>

struct Args {
  const Mailboxes<1>* mailboxes;
};

KERNEL(32, 1) {
  Channel<RANKS, 1> channel(*args.mailboxes, 0);
  await_inputs();
  channel.open();
  __threadfence_system();
  uint4 nothing[RANKS][1] = {};
  channel.trade(nothing);
  __threadfence_system();
  channel.close();
}
