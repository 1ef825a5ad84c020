"""Creates the Vulkan instance, and collects the validation layer's reports."""

from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.errors import NoDeviceError, VulkanError
from torch_vkops.runtime import api, physical
from torch_vkops.runtime.adapters import DRIVER_HELP

_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"  # without it the loader hides MoltenVK


class _NoLayer(Exception):
    """The validation layer is missing. Unlike a missing driver, this must not lead to a CPU fallback."""


class Instance:
    """The VkInstance, with its physical devices and an `Adapter` that describes each."""

    def __init__(self, validate: bool, disabled: frozenset[str]) -> None:
        self._reports: list[str] = []
        if not hasattr(lib, "vkGetBufferDeviceAddress"):  # Vulkan 1.2 functions are called as the loader's exports
            raise NoDeviceError(f"The Vulkan loader is older than 1.2.\n{DRIVER_HELP}")
        try:
            self.handle = self._create(validate)
            devices = api.listed("VkPhysicalDevice", lib.vkEnumeratePhysicalDevices, self.handle)
        except _NoLayer:
            raise VulkanError(
                f"VKOPS_VALIDATE=1 needs {_LAYER}, which the loader cannot load. "
                "Install vulkan-validationlayers or the Vulkan SDK, or set VK_LAYER_PATH."
            ) from None
        except VulkanError as error:
            raise NoDeviceError(f"No Vulkan driver is installed or working ({error}).\n{DRIVER_HELP}") from None
        if validate:
            self._listen()
        # A layer that hides devices may return fewer handles than the count that it gave.
        self.devices = [physical.PhysicalDevice(self.handle, device) for device in devices if device != ffi.NULL]
        self.adapters = [device.describe(index, disabled) for index, device in enumerate(self.devices)]

    @staticmethod
    def _create(validate: bool) -> api.Handle:
        offered = api.listed("VkExtensionProperties", lib.vkEnumerateInstanceExtensionProperties, ffi.NULL)
        portability = any(api.text(e.extensionName) == _PORTABILITY for e in offered)
        layers = [_LAYER] * validate
        extensions = [_PORTABILITY] * portability + ["VK_EXT_debug_utils", "VK_EXT_validation_features"] * validate
        checks = vk.VkValidationFeaturesEXT(
            pEnabledValidationFeatures=[vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
        )
        info = vk.VkInstanceCreateInfo(
            pNext=checks if validate else None,
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * portability,
            pApplicationInfo=vk.VkApplicationInfo(pEngineName="torch_vkops", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0)),
            ppEnabledLayerNames=layers,
            ppEnabledExtensionNames=extensions,
        )
        handle = ffi.new("VkInstance*")
        result = lib.vkCreateInstance(ffi.addressof(info), ffi.NULL, handle)
        if validate and result == vk.VK_ERROR_LAYER_NOT_PRESENT:
            raise _NoLayer
        api.check(result, "vkCreateInstance")
        return handle[0]

    def _listen(self) -> None:
        """Installs the callback that collects the validation layer's errors."""

        def report(severity: int, kind: int, data: Any, user: Any) -> int:
            self._reports.append(api.text(data.pMessage))
            return 0

        self._callback = ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", report)
        info = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
        )
        info.pfnUserCallback = self._callback
        function = lib.vkGetInstanceProcAddr(self.handle, b"vkCreateDebugUtilsMessengerEXT")
        function = ffi.cast("PFN_vkCreateDebugUtilsMessengerEXT", function)
        api.create("VkDebugUtilsMessengerEXT", function, self.handle, info)

    def raise_reports(self) -> None:
        """Raises `VulkanError` if the validation layer has reported anything since the last call."""
        if self._reports:
            reports, self._reports = self._reports, []
            raise VulkanError("the validation layer reports:\n" + "\n".join(reports))
