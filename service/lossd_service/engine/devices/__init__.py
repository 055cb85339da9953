"""Where blocks run, and how their arrays get there and back."""
