"""Which ranks share out what."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from lockstep.parallel.exchange import Exchange
from lockstep.parallel.group import Group, Transport
from lockstep.parallel.share import Share
from lockstep.protocol.errors import EngineError
from lockstep.protocol.settings import Settings

Connect = Callable[[str, list[int]], Transport]  # Joins the named group, of these ranks of the world.


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The groups that one rank belongs to. A layer names the group that it is cut over, and never `world`."""

    world: Group = field(default_factory=Group)  # Every process. Start-up uses it to make them agree.
    # The ranks of this rank's DP rank, which hold the same requests. Without DP attention that is all of them.
    tensor: Group = field(default_factory=Group)
    data: Group = field(default_factory=Group)  # This rank and those with its place in the other DP ranks.
    exchange: Exchange | None = None  # Under DP attention, it takes rows to the experts of the ranks of `data`.
    attention: Group = field(default_factory=Group)  # Cuts attention's heads.
    context: Group = field(default_factory=Group)  # Divides attention's query rows.
    experts: Group = field(default_factory=Group)  # Cuts routed experts, shared experts and dense MLPs.
    vocabulary: Group = field(default_factory=Group)  # Cuts the embedding and the output head.
    cp_strategy: Literal["zigzag", "interleave"] = "zigzag"
    # Routed experts are dealt whole to so many teams of consecutive ranks of `experts`, and cut by width in a team.
    ep_size: int = 1

    @classmethod
    def of(cls, settings: Settings, rank: int, connect: Connect) -> "Layout":
        world_size = settings.world_size
        world = Group(rank, world_size, connect("world", list(range(world_size))))

        def join(name: str, members: range) -> Group:
            if len(members) == 1:
                return Group()
            if len(members) == world_size:
                return world
            return Group(members.index(rank), len(members), connect(name, list(members)))

        tensor_size = settings.ranks_per_dp_rank
        tensor_rank = rank % tensor_size
        tensor_ranks = range(rank - tensor_rank, rank - tensor_rank + tensor_size)
        tensor = join(f"tensor{tensor_ranks[0]}", tensor_ranks)
        data = join(f"data{tensor_rank}", range(tensor_rank, world_size, tensor_size))

        def join_within(name: str, members: range) -> Group:
            return tensor if members == tensor_ranks else join(f"{name}{members[0]}", members)

        attention_size = tensor_size // settings.attn_cp_size
        attention_rank = rank % attention_size
        first = rank - attention_rank
        return cls(
            world=world,
            tensor=tensor,
            data=data,
            exchange=None if data.is_alone else Exchange.of(data, settings),
            attention=join_within("attention", range(first, first + attention_size)),
            context=join_within("context", tensor_ranks[attention_rank::attention_size]),
            experts=tensor,
            vocabulary=tensor,
            cp_strategy=settings.cp_strategy,
            ep_size=settings.ep_size_per_dp_rank,
        )

    @property
    def groups(self) -> list[Group]:
        """Each once: a group of all ranks is `world` itself."""
        groups = self.world, self.tensor, self.data, self.attention, self.context, self.experts, self.vocabulary
        return list(dict.fromkeys(groups))

    @contextmanager
    def naming_silent_ranks(self) -> Iterator[None]:
        """A kernel that gives up on a peer fails every later call to the GPU. This says why."""
        try:
            yield
        except RuntimeError as error:
            for group in self.groups:
                if group.peers and group.peers.silent_rank is not None:
                    raise EngineError(
                        f"rank {self.world.rank} waited longer than --dist-timeout for rank {group.peers.silent_rank} "
                        f"of a group of {group.size}. If no rank was stuck, pass --disable-custom-all-reduce"
                    ) from error
            raise

    @property
    def ep_rank(self) -> int:
        """This rank's team."""
        return self.experts.rank // self._team_size

    def share_experts(self, num_experts: int, width: int, unit: int) -> tuple[Share, Share]:
        """This rank's experts, and its part of each one's width."""
        own_experts = Share.of(num_experts, self.ep_size, self.ep_rank)
        own_width = Share.of(width, self._team_size, self.experts.rank % self._team_size, unit)
        return own_experts, own_width

    @property
    def _team_size(self) -> int:
        return self.experts.size // self.ep_size
