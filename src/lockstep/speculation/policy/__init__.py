"""Choosing each request's speculation depth from measured gains and costs. It imports no PyTorch.

The scheduler asks a `DepthPolicy` how to draft each step, and the answer travels in the step's plan. The runner follows
it, shortens the proposals with a `Cutter` where it can see them, and reports a `Measurement` for the policy to learn
from. Nothing else in this package is used from outside.
"""

from lockstep.speculation.policy.cut import Cutter
from lockstep.speculation.policy.depth import DepthPolicy
from lockstep.speculation.policy.measurement import Measurement

__all__ = ["Cutter", "DepthPolicy", "Measurement"]
