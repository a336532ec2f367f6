"""DeepSeek-V4.1's DSpark. Its stages are V4.1's blocks, with fewer experts than the target's."""

import dataclasses

from msgspec import structs

from lockstep.layers.rope import Rotary
from lockstep.models.deepseek_v4 import drafters
from lockstep.models.deepseek_v4.blocks import Block, Readout
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.deepseek_v41.attention import Attention
from lockstep.models.deepseek_v41.blocks import ShiftedBlock, plan_readout
from lockstep.models.deepseek_v41.config import V41Config
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan


def find_own_drafter(checkpoint: Checkpoint, config: V41Config) -> str | None:
    return drafters.find_own_drafter(checkpoint, config) if config.dspark_block_size else None


class V41Dspark(drafters.Dspark):
    remedy = "use NGRAM"
    markov_names = "markov_head.embed", "markov_head.head"

    def plan_stage(self, plan: WeightPlan, config: V4Config, rotary: Rotary) -> Block:
        assert isinstance(config, V41Config)
        with_own_experts = structs.replace(
            config,
            n_routed_experts=config.dspark_n_routed_experts or config.n_routed_experts,
            num_experts_per_tok=config.dspark_num_experts_per_tok or config.num_experts_per_tok,
        )
        # With more teams of ranks than it has experts, teams join, and cut their experts by width.
        ep_size = plan.layout.ep_size
        sizes = [size for size in range(1, with_own_experts.n_routed_experts + 1) if ep_size % size == 0]
        plan.layout = dataclasses.replace(plan.layout, ep_size=max(sizes))
        return ShiftedBlock(plan, with_own_experts, Attention(plan / "attn", config, rotary, block_rows=self.num_rows))

    def plan_readout(self, plan: WeightPlan, config: V4Config) -> Readout:
        return plan_readout(plan, config)
