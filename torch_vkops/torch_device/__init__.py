"""Implements the `vulkan` device for torch. This is the only subpackage that uses torch's private names."""
