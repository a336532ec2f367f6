"""The keys that DeepSeek-V4.1's config.json adds to V4's, or changes."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from lockstep.layers.rope import NonNegative
from lockstep.models.config import Count, Size, require
from lockstep.models.config_keys import Keys, settle, take
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.deepseek_v41.ngrams import hash_multipliers, table_primes

ROUNDED_CHANNELS = 32  # The most that share a scale in a cache or a table.
_MAX_TABLE_ROWS = 2**31 - 1


class V41Config(V4Config, frozen=True, kw_only=True):
    rms_norm_eps: NonNegative = 1e-20
    compress_ratios: list[Literal[0, 1, 2]]  # type: ignore[assignment]
    num_hash_layers: Literal[0] = 0

    kv_source_layer_ids: tuple[Count, ...]
    index_source_layer_ids: tuple[Count, ...]
    candidate_source_layer_id: Count | None = None
    candidate_topk_blocks: Size = 2048
    candidate_block_size: Literal[1, 2, 4, 8, 16] = 8

    engram_layer_ids: tuple[Count, ...]
    engram_num_embeddings: tuple[Size, ...] | None = None  # They follow from the other sizes.
    engram_max_ngram_size: Annotated[int, Meta(ge=2)]
    engram_vocab_size: Annotated[int, Meta(ge=2, le=_MAX_TABLE_ROWS)]
    engram_n_heads: Size
    engram_head_dim: Size
    engram_pad_token_id: Count
    engram_compressed_vocab_size: Size
    engram_multipliers: tuple[int, ...] | None = None  # A GGUF file lists them. They follow from the sizes too.

    dspark_n_routed_experts: Size | None = None
    dspark_num_experts_per_tok: Size | None = None

    @classmethod
    def respell(cls, keys: Keys) -> None:
        text_keys = take(keys, "text_config", dict[str, Any]) or {}
        text_keys.pop("model_type", None)
        for name, value in text_keys.items():
            settle(keys, name, value, f"text_config.{name}")
            keys.setdefault(name, value)  # An override may set a key to null.
        if "engram_vocab_size" in keys:  # So that an override of it alone shortens the tables.
            keys.setdefault("engram_num_embeddings", None)
        super().respell(keys)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("head_dim", "index_head_dim", "engram_head_dim"):
            require(getattr(self, name) % ROUNDED_CHANNELS == 0, f"{name} must be a multiple of {ROUNDED_CHANNELS}")
        require(
            (self.dspark_num_experts_per_tok or self.num_experts_per_tok)
            <= (self.dspark_n_routed_experts or self.n_routed_experts),
            "dspark_num_experts_per_tok exceeds dspark_n_routed_experts",
        )
        self._check_sources()
        self._check_candidates()
        self._check_engram()

    @property
    def num_dspark_stages(self) -> int:
        return max(self.num_nextn_predict_layers, 1)

    @property
    def first_late_layer(self) -> int | None:
        """The last layer that makes entries. From its attention on, rows reach one another through windows alone."""
        return max((layer for layer in self.kv_source_layer_ids if layer < self.num_hidden_layers), default=None)

    @property
    def num_engram_hashes(self) -> int:
        """In each Engram layer: one for each length of n-gram and head."""
        return (self.engram_max_ngram_size - 1) * self.engram_n_heads

    def engram_primes(self, layer: int) -> tuple[int, ...]:
        """How many rows of the layer's table each of its hashes owns."""
        count = self.num_engram_hashes
        first = self.engram_layer_ids.index(layer) * count
        return table_primes(self.engram_vocab_size, len(self.engram_layer_ids) * count)[first : first + count]

    def _check_sources(self) -> None:
        require(
            set(self.kv_source_layer_ids) <= set(self.index_source_layer_ids),
            "every layer in kv_source_layer_ids must be in index_source_layer_ids",
        )
        source_ratio = None
        for layer, ratio in enumerate(self.compress_ratios[: self.num_hidden_layers]):
            if layer in self.kv_source_layer_ids:
                source_ratio = ratio
            require(
                ratio or layer not in self.index_source_layer_ids,
                f"layer {layer} is in index_source_layer_ids, but compress_ratios gives it no entries",
            )
            require(
                ratio in (0, source_ratio),
                f"layer {layer} has the compress ratio {ratio}, unlike the last of kv_source_layer_ids up to it",
            )

    def _check_candidates(self) -> None:
        layer = self.candidate_source_layer_id
        if layer is None:
            return
        require(layer in self.index_source_layer_ids, "candidate_source_layer_id is not in index_source_layer_ids")
        require(
            all(source <= layer for source in self.kv_source_layer_ids),
            "candidate_source_layer_id may not come before a layer of kv_source_layer_ids",
        )
        fewest_entries = (self.candidate_topk_blocks - 1) * self.candidate_block_size + 1
        require(fewest_entries >= self.index_topk, "candidate_topk_blocks may hold fewer entries than index_topk")

    def _check_engram(self) -> None:
        layers = self.engram_layer_ids
        require(len(set(layers)) == len(layers), "engram_layer_ids names a layer twice")
        require(self.engram_pad_token_id < self.vocab_size, "engram_pad_token_id is outside the vocabulary")
        num_rows = tuple(sum(self.engram_primes(layer)) for layer in layers)
        require(max(num_rows, default=0) <= _MAX_TABLE_ROWS, "engram_vocab_size gives a table 2^31 rows or more")
        require(
            self.engram_num_embeddings in (None, num_rows),
            f"engram_num_embeddings must be {list(num_rows)}, which Engram's other sizes imply",
        )
        sizes = self.engram_max_ngram_size, self.engram_compressed_vocab_size
        multipliers = tuple(multiplier for layer in layers for multiplier in hash_multipliers(layer, *sizes))
        require(self.engram_multipliers in (None, multipliers), "engram_multipliers are not those that DeepSeek draws")
