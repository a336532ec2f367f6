"""Drives rank 0's `Control` as the worker's loop does, with the other ranks as threads."""

from collections import defaultdict
from contextlib import closing, contextmanager

from lockstep.engine.control import Control
from lockstep.protocol import rollouts, wire
from lockstep.protocol.messages import LogprobQuery
from tests.engine.driving import Reply, request
from tests.parallel.threads import ranks
from tests.updates.trainer import Trainer

PROMPT = [(7 * index) % 200 + 20 for index in range(150)]  # More than a page of V4's.


def probes(name):
    greedy = request(f"{name} greedy", PROMPT, max_new_tokens=6, first_draft=True)
    scores = LogprobQuery(prompt_start=0)
    sampled = request(f"{name} sampled", PROMPT[:9], max_new_tokens=6, temperature=1.0, seed=3, logprobs=scores)
    return [greedy, sampled]


class Driven:
    def __init__(self, core):
        self.core = core
        self.replies = defaultdict(Reply)
        self.state = rollouts.ServingState(fingerprint=core.info.fingerprint, model_path="")
        self.trainer = None
        self._answers = []
        self.control = Control(core, self._hear, core._leader)

    def _hear(self, report):
        match report:
            case wire.Stepped(updates):
                for update in updates:
                    if update.output or update.prompt or update.finish:
                        self.replies[update.id].add(update)
            case wire.Changed(state):
                self.state = state
            case wire.Reply():
                self._answers.append(report)

    def attempt(self, operation):
        """The error's message, if there is one."""
        self.control.handle(wire.Call(1, operation))
        while not self._answers:
            self.control.advance()
        return self.take_answer()

    def take_answer(self):
        answer = self._answers.pop()
        if answer.ok:
            return None
        return answer.error.message if answer.error else "refused"

    def perform(self, *operations):
        for operation in operations:
            assert self.attempt(operation) is None

    def submit(self, *requests):
        for item in requests:
            self.replies.pop(item.id, None)
            self.control.handle(wire.Submit(item))

    def advance_until(self, condition):
        for _ in range(100_000):
            if condition():
                return
            self.control.advance()
        raise AssertionError("the engine stands still")

    def finish(self, *requests):
        self.advance_until(lambda: all(self.replies[item.id].finish for item in requests))
        return [self.replies[item.id] for item in requests]

    def run(self, *requests):
        self.submit(*requests)
        return self.finish(*requests)

    def behaviour(self):
        """All that must equal a fresh engine's. The first draft shows the drafter's weights."""
        replies = self.run(*probes("probe"))
        assert [reply.finish.reason for reply in replies] == ["length"] * 2, replies[0].finish
        return replies, replies[0].first_draft, self.state.fingerprint

    def connect(self):
        self.close()
        trainer = Trainer(self.core.info.settings.world_size)
        self.perform(rollouts.JoinGroup(trainer.name, "127.0.0.1", trainer.port, 1, trainer.world_size, "gloo"))
        self.trainer = trainer

    def send(self, tensors, **fields):
        """One bucket. Returns the error's message, if there is one."""
        self.trainer.send(tensors.values())
        return self.attempt(self.bucket(tensors, **fields))

    def send_all(self, tensors, bucket_size=23):
        """In an order that scatters the parts of fused matrices, and codes and their scales, over the buckets."""
        names = sorted(tensors, key=lambda name: name[::-1])
        for start in range(0, len(names), bucket_size):
            assert self.send({name: tensors[name] for name in names[start : start + bucket_size]}) is None

    def close(self):
        if self.trainer:
            self.trainer.die()

    def bucket(self, tensors, **fields):
        specs = [
            rollouts.TensorSpec(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
            for name, tensor in tensors.items()
        ]
        return rollouts.ReceiveBucket(self.trainer.name, specs, **fields)


@contextmanager
def driven(folder, **settings):
    with ranks(folder, **settings) as core, closing(Driven(core)) as engine:
        yield engine


def fresh(folder, **settings):
    with driven(folder, **settings) as engine:
        return engine.behaviour()
