"""Collects and runs the conformance cases that `vkops check` and `vkops demo` use."""
