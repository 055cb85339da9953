"""The Triton kernels against float64 torch: on a GPU if there is one, else in Triton's interpreter."""

import math

import pytest
import torch
import torch.nn.functional as F

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
CLASSES = [2049, 8193] if DEVICE == "cpu" else [2049, 8193, 32000, 50257, 131072, 300001]


@pytest.fixture(autouse=True)
def rows_are_shared_sooner_in_the_interpreter(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr("lossd_service.engine.kernels.triton.softmax.WHOLE_ROW", 4096)


def number(value):
    return torch.tensor(value, dtype=torch.float64, device=DEVICE)


def run_softmax(logits, target, **more):
    from lossd_service.engine.kernels.triton.softmax import cross_entropy

    given = {name: number(it) if isinstance(it, float) else it.to(DEVICE) for name, it in more.items()}
    out = {
        "sum": number(0.0),
        "terms": torch.empty(len(target), device=DEVICE),
        "gradients.logits": torch.full_like(logits, math.nan, device=DEVICE),
    }
    cross_entropy(
        {"logits": logits.to(DEVICE), "target": target.to(DEVICE), "factor": number(1.0)} | given | out
    )
    return [it.cpu().double() for it in out.values()]


def assert_rows_close(got, expected, tolerance):
    """Each row is judged by its own size, so that a confident row's tiny numbers count."""
    got, expected = got.reshape(len(got), -1), expected.reshape(len(got), -1)
    assert ((got - expected).abs().amax(1) <= tolerance * expected.abs().amax(1)).all()


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float16, {"label_smoothing": 0.1}),
        (torch.bfloat16, {"class_weight": True}),
        (torch.float32, {"logit_scale": 0.7, "softcap": 20.0, "label_smoothing": 0.2}),
    ],
)
def test_cross_entropy_agrees_with_float64(classes, dtype, options):
    torch.manual_seed(classes)
    logits, target = torch.randn(4, classes) * 3, torch.tensor([0, classes - 1, 7, 9])
    logits[1, -1] = 32  # confident and right
    logits[2, 11] = 40  # confident and wrong
    logits, weight = logits.to(dtype), torch.tensor([1.5, 1, 0.25, 0])
    if "class_weight" in options:
        options = {"class_weight": torch.rand(classes) + 0.5}

    leaf = logits.double().requires_grad_()
    z = leaf * options.get("logit_scale", 1)
    z = options["softcap"] * (z / options["softcap"]).tanh() if "softcap" in options else z
    class_weight = options["class_weight"].double() if "class_weight" in options else None
    smoothing = options.get("label_smoothing", 0.0)
    expected = weight * F.cross_entropy(z, target, class_weight, reduction="none", label_smoothing=smoothing)
    expected.sum().backward()

    logits[3] = math.nan  # under weight 0
    total, terms, gradient = run_softmax(logits, target, sample_weight=weight, **options)
    assert total.item() == pytest.approx(expected.sum().item(), rel=1e-6)
    assert_rows_close(terms, expected.detach(), 2e-5)
    assert_rows_close(gradient, leaf.grad, max(2e-5, torch.finfo(dtype).eps))


@pytest.mark.parametrize("classes", CLASSES[:2])
def test_cross_entropy_at_infinities(classes):
    logits = torch.zeros(7, classes)
    logits[0, 0] = logits[1, -1] = logits[2, 0] = logits[2, -1] = math.inf
    logits[3], logits[4, 2:], logits[5, -1], logits[6, 0] = -math.inf, -math.inf, math.nan, -math.inf
    _, terms, gradient = run_softmax(logits, torch.zeros(7, dtype=torch.int64))
    expected = [0, math.inf, math.nan, math.nan, math.log(2), math.nan, math.inf]
    assert terms.tolist() == pytest.approx(expected, nan_ok=True)
    assert not gradient[0].any()
    assert gradient[1, [0, 1, -1]].tolist() == [-1, 0, 1]
    assert gradient[4, :3].tolist() == [-0.5, 0.5, 0]
