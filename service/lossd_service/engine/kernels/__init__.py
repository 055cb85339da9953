"""Three ways to run one definition: eager, compiled by Inductor, and hand-written Triton."""
