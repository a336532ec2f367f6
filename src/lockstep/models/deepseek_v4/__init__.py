"""DeepSeek-V4, with its MTP layer or its DSpark drafter."""

from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.deepseek_v4.drafters import Dspark, Mtp, find_own_drafter
from lockstep.models.deepseek_v4.model import DeepseekV4
from lockstep.models.family import Family

V4 = Family(
    config=V4Config,
    build=DeepseekV4,
    kv_cache_dtype="fp8_e4m3",  # V4 was trained with its cache so rounded.
    build_nextn=Mtp,
    build_dspark=Dspark,
    find_own_drafter=find_own_drafter,
)
