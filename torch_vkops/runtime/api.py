"""Helpers for calling the `vulkan` binding's raw cffi library, which is several times faster than its wrappers."""

from collections.abc import Callable
from typing import Any, TypeVar

import vulkan as vk
from vulkan import ffi

from torch_vkops import errors, runtime
from torch_vkops.errors import AllocationError, VulkanError

Handle = Any  # a cffi pointer
_Result = TypeVar("_Result")

_OUT_OF_MEMORY = (vk.VK_ERROR_OUT_OF_HOST_MEMORY, vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_TOO_MANY_OBJECTS)


def check(result: int, call: str, vital: bool = False) -> None:
    """Raises if `result` is a Vulkan error code.

    With `vital`, any failure other than running out of memory marks the device as lost.
    """
    if result < 0:
        message = f"{call} failed with {ffi.string(ffi.cast('VkResult', result))}"
        if result in _OUT_OF_MEMORY:
            raise AllocationError(message)
        raise runtime.lost(message) if vital or result == vk.VK_ERROR_DEVICE_LOST else VulkanError(message)


def retrying(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls `function`. If the driver is out of memory, frees what can be freed and calls it once more.

    Freeing takes the context's lock. A second failure raises `torch.OutOfMemoryError`.
    """
    try:
        return function(*arguments)
    except AllocationError:
        pass
    context = runtime.opened()
    if context:
        context.free_memory()
    try:
        return function(*arguments)
    except AllocationError as error:
        raise errors.OutOfMemoryError(
            f"Vulkan is out of memory: {error}. {context.usage() if context else ''}"
        ) from None


def create(kind: str, function: Callable[..., int], owner: Handle, info: Any) -> Handle:
    """Calls a function of the form `vkCreateX(owner, &info, allocator, &handle)`, and returns the handle."""
    handle = ffi.new(f"{kind}*")
    check(function(owner, ffi.addressof(info), ffi.NULL, handle), f"creating a {kind}")
    return handle[0]


def listed(kind: str, function: Callable[..., int | None], *arguments: Any, s_type: int | None = None) -> Any:
    """Calls a function of the form `vkGetX(..., &count, array)` twice, and returns the array."""
    count = ffi.new("uint32_t*")
    check(function(*arguments, count, ffi.NULL) or 0, f"listing {kind}")
    items = ffi.new(f"{kind}[]", count[0])
    if s_type is not None:
        for item in items:
            item.sType = s_type
    check(function(*arguments, count, items) or 0, f"listing {kind}")
    return items


def chain(*structs: Any) -> Any:
    """Links structs through `pNext` and returns a pointer to the first. The caller must keep them alive."""
    following = ffi.NULL
    for struct in reversed(structs):
        pointer = struct if ffi.typeof(struct).kind == "array" else ffi.addressof(struct)
        ffi.cast("VkBaseOutStructure*", pointer).pNext = ffi.cast("VkBaseOutStructure*", following)
        following = pointer
    return following


def text(characters: Any) -> str:
    """Decodes a C string."""
    return ffi.string(characters).decode(errors="replace")
