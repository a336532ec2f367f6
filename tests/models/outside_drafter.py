"""A drafter that Lockstep does not have: it draws each draft from a table's row for the token before."""

from lockstep.layers.basic import Embedding


class BigramDrafter:
    num_rows = 0
    carry_width = 0
    observes = False
    taps = ()

    def __init__(self, request):
        vocab_size = request.target.config.vocab_size
        self._table = Embedding(request.plan, "bigrams", vocab_size, vocab_size)
        self.depth = request.chain_depth
        self.lookup = request.lookup

    def observe(self, step, drafts, seen):
        """It keeps no state."""

    def stages(self):
        return [self._draft] * self.depth

    def _draft(self, step, drafts):
        drafts.draw(step, self._table.look_up(step, drafts.logits[: len(step.rows)]))
