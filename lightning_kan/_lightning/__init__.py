"""All that leans on Lightning itself: base modules, loop subclasses, and the few uses of its private names."""
