"""Each row of the manual's table for torch, in value and in gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from losses import manual, references
from losses.driver import close
from torch import nn

from lossd import InvalidArgument

ROWS = manual.rows("torch")
_RANDOM = torch.Generator().manual_seed(0)
X, Y, Z = torch.randn(3, 6, 4, dtype=torch.float64, generator=_RANDOM)
CUBE, OTHER_CUBE = torch.randn(2, 2, 5, 4, dtype=torch.float64, generator=_RANDOM)
W, CLASS_W, SIGNS = Z.exp(), Z[0].exp(), Y.sign()
LABELS, CUBE_LABELS = Y.argmax(-1), OTHER_CUBE.argmax(1)
TRANSCRIPTS = {
    "target": torch.tensor([[1, 2], [3, 0]]),
    "input_lengths": torch.tensor([5, 4]),
    "target_lengths": torch.tensor([2, 1]),
}


def by(count):
    return {"reduction": "sum", "scale": 1 / count}


def poisson_deviance(x):
    t = Y.exp()
    return 2 * (nn.PoissonNLLLoss()(x, t) + (t * t.log() - t).mean())


def ctc(x):
    return nn.CTCLoss()(x.log_softmax(-1).transpose(0, 1), *TRANSCRIPTS.values())


# torch's name, its loss of the first field, and our fields.
CHECKS = [
    ("MSELoss", lambda x: nn.MSELoss()(x, Y), {"prediction": X, "target": Y}),
    ("MSELoss", lambda x: F.mse_loss(x, Y, weight=W), {"prediction": X, "target": Y, "sample_weight": W}),
    ("L1Loss", lambda x: nn.L1Loss()(x, Y), {"prediction": X, "target": Y}),
    ("L1Loss", lambda x: F.l1_loss(x, Y, weight=W), {"prediction": X, "target": Y, "sample_weight": W}),
    ("HuberLoss", lambda x: nn.HuberLoss()(x, Y), {"prediction": X, "target": Y}),
    (
        "HuberLoss",
        lambda x: F.huber_loss(x, Y, weight=W),
        {"prediction": X, "target": Y, "sample_weight": W} | by(24),
    ),
    ("SmoothL1Loss", lambda x: nn.SmoothL1Loss()(x, Y), {"prediction": X, "target": Y}),
    (
        "CrossEntropyLoss",
        lambda x: nn.CrossEntropyLoss()(x, CUBE_LABELS),
        {"logits": CUBE, "target": CUBE_LABELS, "axis": 1},
    ),
    *[
        (
            "CrossEntropyLoss",
            lambda x, target=target: nn.CrossEntropyLoss(CLASS_W, label_smoothing=0.1)(x, target),
            {"logits": X, "target": target, "class_weight": CLASS_W, "label_smoothing": 0.1},
        )
        for target in (LABELS, Y.softmax(-1))
    ],
    (
        "NLLLoss",
        lambda x: nn.NLLLoss(CLASS_W)(x.log_softmax(-1), LABELS),
        {"logits": X.log_softmax(-1), "target": LABELS, "class_weight": CLASS_W},
    ),
    (
        "BCEWithLogitsLoss",
        lambda x: nn.BCEWithLogitsLoss(pos_weight=CLASS_W)(x, Y.sigmoid()),
        {"logits": X, "target": Y.sigmoid(), "pos_weight": CLASS_W},
    ),
    (
        "BCEWithLogitsLoss",
        lambda x: nn.BCEWithLogitsLoss(W)(x, Y.sigmoid()),
        {"logits": X, "target": Y.sigmoid(), "sample_weight": W} | by(24),
    ),
    (
        "BCELoss",
        lambda x: nn.BCELoss(W)(x, Y.sigmoid()),
        {"probabilities": X.sigmoid(), "target": Y.sigmoid(), "sample_weight": W} | by(24),
    ),
    ("SoftMarginLoss", lambda x: nn.SoftMarginLoss()(x, SIGNS), {"logits": X, "target": SIGNS}),
    *[
        (
            "KLDivLoss",
            lambda x, t=t, how=how: nn.KLDivLoss(reduction=how)(x.log_softmax(-1), t.softmax(-1)),
            {"logits": x.log_softmax(-1), "target": t.softmax(-1)} | ours,
        )
        for x, t, how, ours in [
            (X, Y, "batchmean", {}),
            (CUBE, OTHER_CUBE, "batchmean", by(2)),
            (CUBE, OTHER_CUBE, "mean", by(40)),
        ]
    ],
    (
        "MultiMarginLoss",
        lambda x: nn.MultiMarginLoss(p=2)(x, LABELS),
        {"prediction": X, "target": LABELS, "variant": "weston_watkins", "squared": True},
    ),
    (
        "MultiMarginLoss",
        lambda x: nn.MultiMarginLoss(weight=CLASS_W)(x, LABELS),
        {"prediction": X, "target": LABELS, "variant": "weston_watkins", "sample_weight": CLASS_W[LABELS]}
        | by(6),
    ),
    (
        "MarginRankingLoss",
        lambda x: nn.MarginRankingLoss()(x, Z, SIGNS),
        {"left": X, "right": Z, "target": SIGNS},
    ),
    (
        "TripletMarginLoss",
        lambda x: nn.TripletMarginLoss()(x - 1e-6, Y, Z),
        {"anchor": X, "positive": Y, "negative": Z},
    ),
    (
        "CosineEmbeddingLoss",
        lambda x: nn.CosineEmbeddingLoss()(x, Y, torch.ones(6)),
        {"prediction": X, "target": Y},
    ),
    ("PoissonNLLLoss", poisson_deviance, {"log_prediction": X, "target": Y.exp()}),
    (
        "GaussianNLLLoss",
        lambda x: nn.GaussianNLLLoss(full=True)(x, Y, W),
        {"prediction": X, "target": Y, "variance": W},
    ),
    (
        "CTCLoss",
        ctc,
        {"logits": CUBE, **TRANSCRIPTS, "sample_weight": 1 / TRANSCRIPTS["target_lengths"]} | by(2),
    ),
    # torchvision is no dependency, so its published formula stands in.
    (
        "sigmoid_focal_loss",
        lambda x: references.focal(x, SIGNS.relu(), alpha=0.25).mean(),
        {"logits": X, "target": SIGNS.relu(), "alpha": 0.25},
    ),
]


def sent(fields):
    return {name: it.numpy() if isinstance(it, torch.Tensor) else it for name, it in fields.items()}


def test_every_row_is_checked():
    assert {name for name, *_ in CHECKS} == ROWS.keys()


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize(("name", "theirs", "fields"), CHECKS, ids=[name for name, *_ in CHECKS])
def test_the_row_is_true(engine, name, theirs, fields):
    first = next(iter(fields))
    leaf = fields[first].clone().requires_grad_()
    expected, result = theirs(leaf), engine.gradient(ROWS[name], **sent(fields))
    assert result.value == pytest.approx(expected.item(), rel=1e-10)
    close(result.gradients[first], torch.autograd.grad(expected, leaf)[0], 1e-10)


def test_where_torch_clamps_or_gives_nan(engine):
    ignored, zero, one = torch.full((6,), -100), torch.zeros(1), torch.ones(1)
    assert nn.CrossEntropyLoss()(X, ignored).isnan()
    assert engine.loss("cross_entropy", logits=X.numpy(), target=ignored.numpy()).value == 0
    assert nn.BCELoss()(zero, one) == 100
    assert engine.loss("binary_cross_entropy", probabilities=[0], target=[1]).value == math.inf
    floored = nn.GaussianNLLLoss(full=True)(zero, zero, 1e-9 * one).item()
    ours = [
        engine.loss("gaussian_nll", prediction=[0], target=[0], variance=[it]).value for it in (1e-6, 1e-9)
    ]
    assert floored == pytest.approx(ours[0]) and ours[1] < floored - 3


def test_zero_infinity_gives_torch_s_sum(engine):
    fields = TRANSCRIPTS | {"input_lengths": torch.tensor([1, 4])}
    expected = nn.CTCLoss(reduction="sum", zero_infinity=True)(
        CUBE.log_softmax(-1).transpose(0, 1), *fields.values()
    )
    with pytest.raises(InvalidArgument, match="no possible alignment"):
        engine.loss("ctc", logits=CUBE.numpy(), **sent(fields))
    result = engine.loss("ctc", logits=CUBE.numpy(), **sent(fields), zero_infinity=True)
    assert result.sum == pytest.approx(expected.item())
