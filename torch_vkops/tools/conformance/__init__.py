"""The cases that `check` and `demo` run on a device, and how they are judged."""
