"""RemoteLoss against torch's own losses, through a real server."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.autograd import forward_ad
from torch.testing import assert_close

import lossd
from lossd.torch import RemoteLoss


class Watched(lossd.Client):
    """Notes which gradients each call asks for."""

    def __init__(self, url):
        super().__init__(url)
        self.asked = []

    def loss(self, loss, **fields):
        self.asked.append([])
        return super().loss(loss, **fields)

    def gradient(self, loss, **fields):
        self.asked.append(fields["wrt"])
        return super().gradient(loss, **fields)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def agree(ours, theirs, *leaves, upstream=None):
    assert_close(ours, theirs)
    upstream = torch.randn_like(theirs) if upstream is None else upstream
    assert_close(*(torch.autograd.grad(it, leaves, upstream, retain_graph=True) for it in (ours, theirs)))


def test_a_network_follows_local_training_step_for_step(client):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    local = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10))
    remote, criterion = copy.deepcopy(local), RemoteLoss(client, "cross_entropy", label_smoothing=0.1)
    optimiser = torch.optim.SGD([*local.parameters(), *remote.parameters()], lr=0.2, momentum=0.9)
    for _ in range(80):
        rows = torch.randint(len(x), (64,))
        batch = x[rows].float() / 16
        ours = criterion(logits=remote(batch), target=y[rows])
        theirs = F.cross_entropy(local(batch), y[rows], label_smoothing=0.1)
        optimiser.zero_grad()
        (ours + theirs).backward()
        optimiser.step()
        assert_close(ours, theirs)
    assert_close(remote.state_dict(), local.state_dict())
    assert (remote(x.float() / 16).argmax(1) == y).float().mean() > 0.9


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_reduction_has_torch_s_backward(client, reduction):
    def remote(loss, **fields):
        return RemoteLoss(client, loss, reduction=reduction)(**fields)

    z, y, weight = leaf(3, 3, 3, 3), torch.randint(3, (3, 3, 3)), torch.rand(3, dtype=torch.float64)
    y[0, 0] = -100
    agree(
        remote("cross_entropy", logits=z, target=y, axis=1, class_weight=weight),
        F.cross_entropy(z, y, weight, reduction=reduction),
        z,
    )
    agree(remote("softmax_loss", logits=z, target=y), F.cross_entropy(z, y, reduction=reduction), z)
    p, t = leaf(4, 1), torch.randn(4, dtype=torch.float64)
    agree(remote("huber", prediction=p, target=t), F.huber_loss(p[:, 0], t, reduction=reduction), p)
    a, b, c = leaf(4, 4), leaf(4, 4), leaf(4, 4)
    theirs = F.triplet_margin_loss(a, b, c, eps=0, reduction=reduction)
    agree(remote("triplet", anchor=a, positive=b, negative=c), theirs, a, b, c)
    x, w, bias, labels = leaf(5, 4), leaf(3, 4), leaf(3), torch.randint(3, (5,))
    theirs = F.cross_entropy(F.linear(x, w, bias), labels, reduction=reduction)
    agree(
        remote("cross_entropy", features=x, coefficients=w, intercept=bias, target=labels), theirs, x, w, bias
    )


@pytest.mark.parametrize("upstream", [[1, 2, 3], [1, 0, 0], [-1, 2, 0], [0, 0, 0]])
def test_terms_whose_rows_interact(client, upstream):
    left, right = leaf(3, 4), leaf(3, 4)
    ours = RemoteLoss(client, "info_nce", reduction="none", temperature=0.5)(left=left, right=right)
    theirs = F.cross_entropy(
        F.normalize(left) @ F.normalize(right).T / 0.5, torch.arange(3), reduction="none"
    )
    agree(ours, theirs, left, right, upstream=torch.tensor(upstream, dtype=torch.float64))


def test_it_asks_only_for_what_autograd_needs(server):
    with Watched(server.http) as client:
        criterion, left, right = RemoteLoss(client, "contrastive"), leaf(2, 3), leaf(2, 3)
        criterion(left=left, right=right, target=[1, 0]).backward()
        criterion(left=left.detach(), right=right, target=[1, 0]).backward()
        with torch.no_grad():
            assert not criterion(left=left, right=right, target=[1, 0]).requires_grad
        assert client.asked == [["left", "right"], ["right"], []]


def test_loss_scaling_saves_small_float16_entries(client):
    logits = torch.tensor([[20.0, 0.0]], dtype=torch.float16, requires_grad=True)
    value = RemoteLoss(client, "cross_entropy")(logits=logits, target=[0])
    (value * 2**16).backward()
    assert value.dtype is torch.float32
    assert_close(logits.grad, (torch.tensor([[-1, 1]]) * 2**16 * math.exp(-20)).half(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "row", [[math.nan, 0], [math.inf, 0], [0, math.inf], [-math.inf] * 2, [0, -math.inf]]
)
def test_a_non_finite_output_gives_torch_s_nan(client, row, reduction):
    logits, target = torch.tensor([[1, -math.inf], row, [1, 2]], requires_grad=True), torch.tensor([0, 0, 1])
    ours = RemoteLoss(client, "cross_entropy", reduction=reduction)(logits=logits, target=target)
    theirs = F.cross_entropy(logits, target, reduction=reduction)
    assert_close(ours, theirs, equal_nan=True)
    gradients = [torch.autograd.grad(it.sum(), logits)[0] for it in (ours, theirs)]
    assert_close(gradients[0][1], gradients[1][1], equal_nan=True)


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy"])
def test_a_grad_scaler_skips_the_step_after_an_overflow(client, loss):
    weight = torch.nn.Parameter(torch.tensor([[1.0, 0.0]]))
    optimiser, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler("cpu", init_scale=8)
    for size, moved in [(1e5, False), (1, True)]:
        optimiser.zero_grad()
        scaler.scale(RemoteLoss(client, loss)(logits=(weight * size).half(), target=[[1, 0]])).backward()
        scaler.step(optimiser)
        scaler.update()
        assert (weight[0, 0].item() > 1, scaler.get_scale()) == (moved, 4)


def test_other_faults_still_raise(client):
    criterion = RemoteLoss(client, "mse")
    with pytest.raises(lossd.InvalidArgument, match=r"target\[0\] is NaN"):
        criterion(prediction=leaf(1), target=[math.nan])
    with pytest.raises(lossd.InvalidArgument, match="shape"):
        criterion(prediction=leaf(2) * math.nan, target=[1, 2, 3])
    with pytest.raises(lossd.InvalidArgument, match="detach"):
        criterion(prediction=leaf(2), target=leaf(2))
    with pytest.raises(TypeError, match="prediction=…, target=…"):
        criterion(leaf(2), [1, 2])
    with pytest.raises(RuntimeError, match="second derivative"):
        criterion(prediction=leaf(2), target=[1, 2]).backward(create_graph=True)


def test_a_metric_has_a_value_but_no_backward(client):
    value = RemoteLoss(client, "zero_one")(logits=torch.eye(2, requires_grad=True), target=[0, 0])
    assert value.item() == 0.5
    with pytest.raises(lossd.InvalidArgument, match="no gradient"):
        value.backward()


def test_it_can_be_copied_with_its_model(client):
    criterion = pickle.loads(pickle.dumps(RemoteLoss(client, "huber", delta=2)))
    with criterion.client:
        assert criterion(prediction=torch.tensor([4.0]), target=[0]).item() == 6


def test_gradients_reach_tensors_inside_lists(client):
    a, b, c = leaf(3, 4), leaf(3, 4), leaf(3, 4)
    ours = RemoteLoss(client, "triplet")(anchor=a, positive=list(b), negative=[tuple(row) for row in c])
    agree(ours, F.triplet_margin_loss(a, b, c, eps=0), a, b, c)
    p = leaf()
    agree(RemoteLoss(client, "mse")(prediction=[0.1, p], target=[0, 0]), (0.01 + p**2) / 2, p)
    with pytest.raises(lossd.InvalidArgument, match="detach"):
        RemoteLoss(client, "mse")(prediction=a, target=list(b))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_forward_mode_and_torch_func(client, reduction):
    z, y, tangent = leaf(3, 3, 3).detach(), torch.randint(3, (3, 3)), leaf(3, 3, 3).detach()
    criterion = RemoteLoss(client, "cross_entropy", axis=1, reduction=reduction)

    def derivatives(function):
        with forward_ad.dual_level():
            forward = forward_ad.unpack_dual(function(forward_ad.make_dual(z, tangent), y)).tangent
        return (
            forward,
            torch.func.grad(lambda z, y: function(2 * z, y + 0).square().sum())(z, y),
            torch.func.jvp(lambda z: function(z, y), (z,), (tangent,)),
            torch.func.jacrev(function)(z, y),
        )

    theirs = derivatives(lambda z, y: F.cross_entropy(z, y, reduction=reduction))
    assert_close(derivatives(lambda z, y: criterion(logits=z, target=y)), theirs)


def test_torch_func_through_terms_that_share_an_input(client):
    x, w, y = leaf(5, 2).detach(), leaf(2).detach(), leaf(5).detach()
    criterion = RemoteLoss(client, "mse", reduction="none", features=x, target=y)
    ours = torch.func.grad(lambda w: criterion(coefficients=w) @ y)(w)
    assert_close(ours, torch.func.grad(lambda w: (x @ w - y).square() @ y)(w))
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda w: criterion(coefficients=w), (w,), (w,))


def test_a_derivative_that_it_cannot_give_is_an_error_and_never_0(client):
    p, criterion, func = leaf(2).detach(), RemoteLoss(client, "mse"), torch.func
    slope = func.grad(lambda p: criterion(prediction=p, target=[1, 2]))
    for second in (func.grad(lambda p: slope(p).sum()), lambda p: func.jvp(slope, (p,), (p,))):
        with pytest.raises(RuntimeError, match="second derivative"):
            second(p)
    with pytest.raises(lossd.InvalidArgument, match="detach"):
        func.jvp(lambda t: criterion(prediction=p, target=t), (p,), (p + 1,))
    with pytest.raises(lossd.InvalidArgument, match="detach"):
        func.grad(lambda t: criterion(prediction=p, target=t))(p + 1)


@pytest.mark.parametrize("option", [{"wrt": "prediction"}, {"hessian": True}, {"keep_axes": [0]}])
def test_an_option_that_cannot_act_is_refused(client, option):
    with pytest.raises(lossd.InvalidArgument, match=next(iter(option))):
        RemoteLoss(client, "mse", **option)(prediction=leaf(2), target=[1, 2])
