"""The `vulkan` device as torch sees it. This is the only package that uses torch's private names."""
