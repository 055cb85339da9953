"""The commands that need the engine. `lossd` starts each as a process, and never imports them."""
