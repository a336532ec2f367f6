"""llama.cpp's placement flags, which count the model's layers, as a number of layers of experts."""

from lockstep.protocol.errors import SettingsError
from lockstep.startup.declare import Models


def count_host_layers(models: Models) -> int:
    """How many of the target's first layers of experts must stay in host memory. A model's dense layers come first."""
    settings = models.settings
    num_layers = models.model.config.num_hidden_layers
    num_asked = num_layers if settings.cpu_moe_layers == -1 else settings.cpu_moe_layers or 0
    if settings.gpu_layers is not None:
        num_asked = max(num_asked, num_layers - settings.gpu_layers)
    num_dense_layers = num_layers - len(models.target.expert_layers)
    num_host_layers = max(min(num_asked, num_layers) - num_dense_layers, 0)
    if num_host_layers and settings.kernel_backend == "reference":
        raise SettingsError("experts in host memory need kernels that read it: drop --kernel-backend reference")
    return num_host_layers
