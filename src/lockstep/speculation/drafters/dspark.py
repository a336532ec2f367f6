"""DSpark: a few blocks draft a whole run of tokens at once, and a Markov head chains them."""

from collections.abc import Sequence

from torch import Tensor

from lockstep.layers.step import Step
from lockstep.protocol.errors import CheckpointError
from lockstep.speculation.drafters.base import Drafts, Observation, Stage
from lockstep.speculation.drafters.request import DrafterRequest


class DsparkDrafter:
    """The block's rows see one another, so below the trained size the whole block still runs and fewer are drawn.

    Their window entries lie past the committed length, where `observe` later writes the real ones.
    """

    carry_width = 0
    observes = True

    def __init__(self, request: DrafterRequest) -> None:
        target = request.target
        build = request.target_family.build_dspark
        if build is None:
            raise CheckpointError(f"DSpark is supported for DeepSeek-V4 and V4.1, not for {target.config.model_type}")
        depth = request.settings.speculative_num_steps
        self._network = build(request.plan, request.read_config_for_target(), target, depth)
        self._target = target
        self.lookup = request.lookup
        self.taps = [self._network.tap]
        self.depth = depth or self._network.block_size
        self.num_rows = self._network.num_rows

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        self._network.remember(step, seen.taps[self._network.tap])

    def stages(self) -> Sequence[Stage]:
        return [self._propose]

    def _propose(self, step: Step, drafts: Drafts) -> None:
        num_slots = len(step.rows)
        block_step = step.expanded("dspark.rows", run_length=self.num_rows, filler=self._network.noise_token)
        num_block_rows = len(block_step.rows)
        states, normed = self._network.forward(block_step)
        logits = self._target.logits(block_step, normed, drafts.logits[:num_block_rows])
        biased = drafts.logits[num_block_rows : num_block_rows + num_slots]

        # The confidence head reads a row's state, and then the Markov head's embedding of the token before.
        hidden = states.shape[1]
        joined = block_step.buffer("dspark.joined", hidden + self._network.markov_w1.width)
        step.ops.copy(states, joined[:, :hidden])
        joined = joined.view(num_slots, self.num_rows, -1)
        logits = logits.view(num_slots, self.num_rows, -1)
        for index in range(self.depth):
            self._draw(step, drafts, joined[:, index], logits[:, index], biased)

    def _draw(self, step: Step, drafts: Drafts, joined: Tensor, logits: Tensor, biased: Tensor) -> None:
        """One draft for each slot, from its row's `logits` and the Markov head's bias for the token before."""
        network = self._network
        previous = network.markov_w1.look_up(step, joined[:, -network.markov_w1.width :])
        network.markov_w2.project(step, previous, biased)
        step.ops.add(logits, biased)
        drafts.draw(step, biased, network.confidence_head(step, joined)[:, 0])
