"""Which ranks share out what."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from lockstep.parallel.group import Group, Transport
from lockstep.parallel.share import Share
from lockstep.protocol.settings import Settings

Connect = Callable[[str, list[int]], Transport]  # Joins the named group, of these ranks of the world.


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Every rank holds every row between sublayers. Within them:

    - the vocabulary, dense MLPs and unfused shared experts are cut over `world`;
    - attention's heads are cut over `heads`, and its query rows over `context`;
    - routed experts are dealt whole to `ep_size` runs of consecutive ranks, and cut by width within a run.
    """

    world: Group = field(default_factory=Group)
    heads: Group = field(default_factory=Group)
    context: Group = field(default_factory=Group)
    cp_strategy: Literal["zigzag", "interleave"] = "zigzag"
    ep_size: int = 1

    @classmethod
    def of(cls, settings: Settings, rank: int, connect: Connect) -> "Layout":
        size, width = settings.tp_size, settings.tp_size // settings.attn_cp_size

        def group(name: str, members: range) -> Group:
            if len(members) == size:
                return world
            return Group(members.index(rank), len(members), connect(name, list(members))) if members[1:] else Group()

        world = Group(rank, size, connect("world", list(range(size))))
        first = rank - rank % width
        return cls(
            world=world,
            heads=group(f"heads{first}", range(first, first + width)),
            context=group(f"context{rank % width}", range(rank % width, size, width)) if width < size else Group(),
            cp_strategy=settings.cp_strategy,
            ep_size=settings.ep_size,
        )

    @property
    def groups(self) -> list[Group]:
        """Each once: a group of all ranks is `world` itself."""
        return list(dict.fromkeys((self.world, self.heads, self.context)))

    @property
    def ep_rank(self) -> int:
        return self.world.rank // (self.world.size // self.ep_size)

    def share_experts(self, num_experts: int, width: int, unit: int) -> tuple[Share, Share]:
        """This rank's experts, and its part of each one's width."""
        run = self.world.size // self.ep_size
        return Share.of(num_experts, self.ep_size, self.ep_rank), Share.of(width, run, self.world.rank % run, unit)
