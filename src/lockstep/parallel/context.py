"""Context parallelism: when a step's query rows are divided among ranks, and how many each gets.

Every rank still writes the cache for all rows, so no keys are exchanged. A row's attention does not depend on which
rank computes it, so prefill and decode agree whether or not they are divided.
"""

import math

from lockstep.parallel.layout import Layout

_MIN_ROWS_PER_RANK = 2


def splits_rows(layout: Layout, num_rows: int) -> bool:
    return not layout.context.is_alone and num_rows >= _MIN_ROWS_PER_RANK * layout.context.size


def rows_per_rank(layout: Layout, num_rows: int) -> int:
    """Even, for zigzag's two blocks. What is left over is padding."""
    return 2 * math.ceil(num_rows / (2 * layout.context.size))
