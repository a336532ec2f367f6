"""Engram: a memory that is looked up by the last few tokens, and added to the residual streams under a gate."""

from pathlib import Path

import torch
from torch import Tensor

from lockstep.layers.basic import Linear
from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.blocks import NUM_STREAMS
from lockstep.models.deepseek_v41.config import V41Config
from lockstep.models.deepseek_v41.ngrams import fold_vocabulary, hash_multipliers
from lockstep.models.deepseek_v41.tables import HashTables
from lockstep.ops.types import NgramHashes
from lockstep.protocol.errors import CheckpointError
from lockstep.protocol.streams import Retention, Stream
from lockstep.system.hub import find_model
from lockstep.weights.loader import Loader
from lockstep.weights.plan import WeightPlan
from lockstep.weights.weight import Weight


class TokenHistory:
    """What all Engram layers read: the last few tokens of each sequence, and the folded vocabulary."""

    def __init__(self, plan: WeightPlan, config: V41Config) -> None:
        recent = Retention(config.engram_max_ngram_size - 1)
        self.stream = plan.stream(Stream(1, retention=recent, float32=True, replicated=True))
        self._stored = None
        if plan.has("folded_tokens"):  # A GGUF file brings them.
            self._stored = plan.source("folded_tokens", (config.vocab_size,), torch.int32, "constant", 0)
        self.folded = plan.declare([self._stored] if self._stored else [], self._fold)
        self._config = config
        needs_tokenizer = plan.checkpoint.headers is not None and not self._stored
        self._tokenizer_file = _find_tokenizer(plan) if needs_tokenizer else None

    def _fold(self, loader: Loader) -> Tensor:
        if self._stored:
            return loader.read(self._stored).to(torch.int32, copy=True)
        vocab_size = self._config.vocab_size
        num_folded = self._config.engram_compressed_vocab_size
        if self._tokenizer_file is None:  # Dummy weights need no tokenizer.
            return torch.arange(vocab_size, dtype=torch.int32, device=loader.ops.device) % num_folded
        numbers = fold_vocabulary(self._tokenizer_file)
        if len(set(numbers)) != num_folded:
            raise CheckpointError(
                f"the tokens of {self._tokenizer_file} fold to {len(set(numbers))}, but engram_compressed_vocab_size "
                f"is {num_folded}: Engram needs the tokenizer that the model was trained with"
            )
        unused_ids = [0] * (vocab_size - len(numbers))
        return loader.derived("the folded vocabulary", torch.tensor(numbers + unused_ids, dtype=torch.int32))


def _find_tokenizer(plan: WeightPlan) -> Path:
    """The checkpoint's own, or else that of --tokenizer-path."""
    file = plan.checkpoint.folder / "tokenizer.json"
    if not file.is_file() and plan.tokenizer_path:
        file = find_model(plan.tokenizer_path, with_weights=False) / file.name
    if not file.is_file():
        raise CheckpointError(f"{file} is missing, and Engram's hashes are derived from it")
    return file


class Engram:
    """Each hash owns a range of the table's rows. The ranks share out the hashes, so each holds only its part."""

    def __init__(self, plan: WeightPlan, config: V41Config, layer: int, history: TokenHistory) -> None:
        self._ranks = plan.layout.vocabulary
        self._share = self._ranks.share(config.num_engram_hashes)
        primes = config.engram_primes(layer)
        width = config.engram_head_dim

        self._multipliers = plan.constant(_multipliers(config, layer)[self._share.slice])
        self._moduli = plan.constant(torch.tensor(primes[self._share.slice], dtype=torch.int32))
        self._tables = HashTables(plan, primes, self._share.span, width)
        self._wkv = Linear(plan, self._share * width, {"wkv": (NUM_STREAMS + 1) * config.hidden_size})
        self._gate_weights = _plan_gate_weights(plan, config)
        self._history = history
        self._config = config

    def recall(self, step: Step) -> Tensor:
        """This rank's term of the keys and the value. It depends on the tokens alone, so it can run ahead."""
        hashes = NgramHashes(
            folded=self._history.folded.value,
            pad_token=self._config.engram_pad_token_id,
            multipliers=self._multipliers.value,
            moduli=self._moduli.value,
            first_rows=self._tables.first_rows.value,
        )
        indices = step.buffer("engram.indices", len(self._share), dtype=torch.int32)
        found = step.buffer("engram.found", len(self._share), self._config.engram_head_dim)
        step.ops.hash_ngrams(hashes, step.caches[self._history.stream], step.rows, indices)
        self._tables.fetch(step, indices, found)
        return self._wkv(step, found.flatten(1))

    def write(self, step: Step, streams: Tensor, recalled: Tensor) -> None:
        memory = step.summed(step.reduce(self._ranks, recalled, counts=self._share.counts))
        memory = memory.view(len(streams), NUM_STREAMS + 1, -1)
        step.ops.engram_write(streams, memory, self._gate_weights.value, self._config.rms_norm_eps)


def _multipliers(config: V41Config, layer: int) -> Tensor:
    """[hashes, longest n-gram], by length and then head. A shorter n-gram has zeros for the tokens before it."""
    longest = config.engram_max_ngram_size
    of_distances = torch.tensor(hash_multipliers(layer, longest, config.engram_compressed_vocab_size))
    of_lengths = of_distances.expand(longest, longest).tril()[1:]
    return of_lengths.repeat_interleave(config.engram_n_heads, dim=0)


def _plan_gate_weights(plan: WeightPlan, config: V41Config) -> Weight[Tensor]:
    """Only the product of the two tensors is ever used."""
    shape = NUM_STREAMS, config.hidden_size
    of_queries = plan.source("q_weight", shape, fill="constant", magnitude=1.0)
    of_keys = plan.source("k_weight", shape, fill="constant", magnitude=1.0)
    return plan.declare(
        [of_queries, of_keys], lambda loader: loader.read(of_queries).float() * loader.read(of_keys).float()
    )
