"""A trainer's side of the group, made with the PyTorch helpers and the arguments that slime uses."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.parallel.ports import free_port

TIMEOUT = timedelta(seconds=120)


class Trainer:
    """Its work runs on a thread, so that the test's own can call the engine meanwhile."""

    def __init__(self, num_engine_ranks, backend="gloo"):
        self.port = free_port()
        self._backend = backend
        self.name = f"slime-pp_{self.port}"  # A process may have only one group of each name.
        self.world_size = 1 + num_engine_ranks
        self._thread = ThreadPoolExecutor(1)
        self._pending = self._thread.submit(self._connect)

    def _connect(self):
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        store, _, _ = next(dist.rendezvous(f"tcp://127.0.0.1:{self.port}", 0, self.world_size, timeout=TIMEOUT))
        store = dist.PrefixStore(self.name, store)
        self._group, _ = c10d._new_process_group_helper(
            self.world_size, 0, [], dist.Backend(self._backend), store, self.name, timeout=TIMEOUT
        )
        c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(self.world_size)}

    def send(self, tensors, *, then_die=False):
        def broadcast():
            for tensor in tensors:
                if self._backend == "nccl":
                    tensor = tensor.cuda()
                dist.broadcast(tensor.flatten().view(torch.uint8) if tensor.itemsize == 1 else tensor, 0, self._group)
            if then_die:
                self._die()

        self.wait()
        self._pending = self._thread.submit(broadcast)

    def wait(self):
        self._pending.result()

    def die(self):
        self.wait()
        self._die()

    close = die

    def _die(self):
        if hasattr(self, "_group"):
            dist.destroy_process_group(self._group)
            del self._group
