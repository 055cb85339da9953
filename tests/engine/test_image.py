"""Which torch the Dockerfile installs. deploy/check-image builds and runs the whole image."""

import re
import subprocess
from pathlib import Path

import pytest

DOCKERFILE = (Path(__file__).parents[2] / "Dockerfile").read_text().replace("\\\n", " ")


@pytest.mark.parametrize(
    ("arguments", "only_index"),
    [
        ({}, "/whl/cpu"),
        ({"TORCH_INDEX": ""}, "/whl/cpu"),
        ({"TORCH_INDEX": "https://mirror.example/cpu"}, "https://mirror.example/cpu"),
        ({"DEVICE": "cuda"}, None),
        ({"CUDA_VERSION": "13.0"}, None),  # set by a CUDA base image
    ],
)
def test_only_a_cuda_image_can_get_cuda_s_libraries(arguments, only_index):
    (step,) = re.findall(r"^RUN (.*\btorch\b.*)$", DOCKERFILE, re.M)
    pip = subprocess.check_output(
        ["/bin/sh", "-c", f'pip() {{ echo "$@"; }}; {step}'], env=arguments, text=True
    )
    if only_index:
        assert re.search(rf"--no-deps --index-url \S*{only_index} torch", pip)
    else:
        assert "index-url" not in pip and "--no-deps" not in pip
