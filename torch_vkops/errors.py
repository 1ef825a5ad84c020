"""Exceptions and warnings. Bad arguments raise the built-in types that PyTorch raises for them."""


class VulkanError(RuntimeError):
    """A Vulkan call failed, or the validation layer reported a fault."""


class NoDeviceError(VulkanError):
    """There is no Vulkan loader, no driver, or no device that meets our needs."""


class AllocationError(VulkanError):
    """The driver has no memory left. Callers of the tensor layer see `torch.OutOfMemoryError`."""


class FallbackError(RuntimeError):
    """Work meant for Vulkan would have run on the CPU, and `VKOPS_FALLBACK=error` forbids that."""


class FallbackWarning(UserWarning):
    """Work meant for Vulkan ran on the CPU."""
