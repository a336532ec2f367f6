"""Watching the ops that a step calls: to count them, to compare them with a reference, or to size their memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

from lockstep.ops.interface import A, B, Ops, norm_then_linear

P = ParamSpec("P")
T = TypeVar("T")

# Called as observer(name, op, *args, **kwargs) in place of each op. It decides whether to call the op.
Observer = Callable[..., Any]


class ObservedOps:
    """A back end whose ops all go through an observer."""

    normed_linear = norm_then_linear  # The observer sees its two halves.

    def __init__(self, ops: Ops, observer: Observer) -> None:
        self.name = ops.name
        self.hardware = ops.hardware
        self.device = ops.device
        self.activation_dtype = ops.activation_dtype
        self.layout = ops.layout
        self.fnuz = ops.fnuz
        self.pack = ops.pack
        self.empty = ops.empty
        self.reserve_workspaces = ops.reserve_workspaces
        self.record = ops.record
        self.compile = ops.compile
        self._ops = ops
        self._observer = observer

        def observed(name: str, op: Callable[P, T]) -> Callable[P, T]:
            return partial(observer, name, op)

        self.run_torch = observed("run_torch", ops.run_torch)
        self.embed = observed("embed", ops.embed)
        self.linear = observed("linear", ops.linear)
        self.gated_linear = observed("gated_linear", ops.gated_linear)
        self.route = observed("route", ops.route)
        self.experts = observed("experts", ops.experts)
        self.expert_terms = observed("expert_terms", ops.expert_terms)
        self.add_terms = observed("add_terms", ops.add_terms)
        self.rms_norm = observed("rms_norm", ops.rms_norm)
        self.add_up = observed("add_up", ops.add_up)
        self.rotate = observed("rotate", ops.rotate)
        self.store = observed("store", ops.store)
        self.hyper_read = observed("hyper_read", ops.hyper_read)
        self.hyper_mix = observed("hyper_mix", ops.hyper_mix)
        self.hyper_write = observed("hyper_write", ops.hyper_write)
        self.hyper_step = observed("hyper_step", ops.hyper_step)
        self.attention = observed("attention", ops.attention)
        self.latent_attention = observed("latent_attention", ops.latent_attention)
        self.sparse_attention = observed("sparse_attention", ops.sparse_attention)
        self.select = observed("select", ops.select)
        self.compress = observed("compress", ops.compress)
        self.sample = observed("sample", ops.sample)
        self.score = observed("score", ops.score)
        self.survey = observed("survey", ops.survey)
        self.conclude = observed("conclude", ops.conclude)
        self.match_ngram = observed("match_ngram", ops.match_ngram)
        self.lay_out = observed("lay_out", ops.lay_out)
        self.pick = observed("pick", ops.pick)
        self.accept = observed("accept", ops.accept)
        self.copy = observed("copy", ops.copy)
        self.add = observed("add", ops.add)
        self.hyper_mean = observed("hyper_mean", ops.hyper_mean)
        self.hash_ngrams = observed("hash_ngrams", ops.hash_ngrams)
        self.fetch_rows = observed("fetch_rows", ops.fetch_rows)
        self.engram_write = observed("engram_write", ops.engram_write)
        self.pool_pairs = observed("pool_pairs", ops.pool_pairs)
        self.expand_rows = observed("expand_rows", ops.expand_rows)
        self.split_rows = observed("split_rows", ops.split_rows)
        self.next_tokens = observed("next_tokens", ops.next_tokens)
        self.begin_drafts = observed("begin_drafts", ops.begin_drafts)
        self.append_draft = observed("append_draft", ops.append_draft)
        self.append_lookup = observed("append_lookup", ops.append_lookup)

    def both(self, first: Callable[[], A], second: Callable[[], B], *, second_can_wait: bool = False) -> tuple[A, B]:
        results: tuple[A, B] = self._observer("both", self._ops.both, first, second, second_can_wait=second_can_wait)
        return results
