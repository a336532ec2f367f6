"""DeepSeek-V4.1, as far as it differs from V4. Its vision tower is not loaded."""

from lockstep.models.deepseek_v41.config import V41Config
from lockstep.models.deepseek_v41.drafter import V41Dspark, find_own_drafter
from lockstep.models.deepseek_v41.model import DeepseekV41
from lockstep.models.family import Family

V41 = Family(
    config=V41Config,
    build=DeepseekV41,
    kv_cache_dtype="fp4_e2m1",  # V4.1 was trained with its cache so rounded.
    page_tokens=128,  # All pages have one size, and a smaller one would not hold even one position of the windows.
    build_dspark=V41Dspark,
    find_own_drafter=find_own_drafter,
)
