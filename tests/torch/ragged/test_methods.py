"""A model's other methods, inside `lengths` and after `attach`."""

import contextlib
import copy
import functools
import inspect
import pickle

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rfpad.torch import attach, lengths, lengths_of
from tests.support.batches import joined, padded

N = [5, 8, 4]
X = padded((3, 2, 8), N)


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Conv1d(2, 3, 2), nn.GroupNorm(1, 3)).double()
        self.head = nn.Linear(3, 1).double()
        self.pool = nn.AdaptiveAvgPool1d(1)
        self.register_buffer("window", torch.hann_window(4).double())
        self.calls = 0

    def forward(self, x, n=None):
        return self.encoder(x)

    def encode(self, x, n=None):
        return self.encoder(x - x.mean(2, True))

    def decode(self, z):
        return self.head(z.amax(2) - z.mean(2))

    def classify(self, pooled):
        return self.head(pooled)

    @torch.no_grad()
    def embed(self, x, n=None):
        return self.encode(x * x.std(2, keepdim=True)).mean(2)

    def predict(self, x, n=None):
        return self(x - x.mean(2, True), n).mean(2)

    def by_weight(self, x, n=None):
        return F.conv1d(x, self.encoder[0].weight).mean(2)

    def by_forward(self, x, n=None):
        return self.encoder[0].forward(x).mean(2)

    def by_scaled_weight(self, x, n=None):
        return F.conv1d(x, F.normalize(self.encoder[0].weight)).mean(2)

    def by_buffer(self, x, n=None):
        return torch.stft(x[:, 0], 4, window=self.window, return_complex=True).abs().mean(2)

    def by_part_without_weights(self, x, n=None):
        return self.pool.forward(x)

    def by_product(self, x, n=None):
        return self.head.weight @ x.mean(2)[:, [0, 1, 0], None]

    def by_own_forward(self, x, n=None):
        return self.forward(x).mean(2)

    def forgiving(self, x, n=None):
        with contextlib.suppress(BaseException):
            x = self.encoder(x)
        return x.mean(2)

    def of_array(self, x, n=None):
        return self.encoder(torch.from_numpy(x))

    def scale_and_embed(self, x, n=None):
        self.calls += 1
        return self.encoder(x.mul_(2)).mean(2) + x.amax((1, 2))[:, None]

    def prepare(self, x, n=None, log=None):
        log.append(x)
        return x.flip(2)

    def step(self, x, n=None):
        self(x, n).square().sum().backward()

    def step_of_encoder(self, x, n=None):
        self.encoder(x).sum().backward()

    def with_own_lengths(self, x):
        return self.head(self(x, N).sum(2))

    def _pooled(self, x, n=None, gain=1):
        return self.encoder(x).mean(2) * gain

    by_partial = functools.partialmethod(_pooled, gain=2)

    def in_frames(self, x, n=None):
        return self._pooled(torch.cat(x.split(4, 2)))

    def stream(self, x, n=None):
        yield self.encoder(x)


@contextlib.contextmanager
def attached(model, n):
    yield attach(model, "n")


@pytest.fixture(params=[lengths, attached])
def scope(request):
    return request.param


@pytest.mark.parametrize(
    "name",
    [
        "embed",
        "_pooled",
        "predict",
        "forgiving",
        *(name for name in vars(Codec) if name.startswith("by_")),
    ],
)
def test_a_method_gives_each_sequence_its_result_alone(scope, name):
    model = Codec()
    with scope(model, N):
        y = getattr(model, name)(X, n=N)
    torch.testing.assert_close(y, joined(getattr(Codec(), name), X, N))


def test_what_a_method_does_before_its_first_layer_is_done_once(scope):
    model = Codec()
    with scope(model, N):
        y = model.scale_and_embed(X.clone(), N)
    torch.testing.assert_close(y, joined(Codec().scale_and_embed, X, N))
    assert model.calls == 1


def test_a_method_that_reaches_no_layer_runs_once_and_untouched(scope):
    model, log = Codec(), []
    with scope(model, N):
        assert torch.equal(model.prepare(X, N, log), X.flip(2))
    assert [x is X for x in log] == [True]


def test_a_method_that_gets_a_result_takes_the_lengths_of_that_result(scope):
    model, plain = Codec(), Codec()
    with scope(model, N):
        z = model.encode(X, N)
        found = model.decode(z), model.classify(model.embed(X, N))
    assert lengths_of(z).tolist() == [4, 7, 3]
    alone = [lambda x: plain.decode(plain.encode(x)), lambda x: plain.classify(plain.embed(x))]
    torch.testing.assert_close(list(found), [joined(function, X, N) for function in alone])


def test_a_training_step_runs_its_backward_pass_once(scope):
    model, plain, passes = Codec(), Codec(), []
    model.encoder[0].weight.register_hook(passes.append)
    with scope(model, N):
        model.step(X, N)
        with pytest.raises(ValueError, match=r"Codec.step_of_encoder calls backward\(\)"):
            model.step_of_encoder(X, N)
    for row, n in enumerate(N):
        plain.step(X[row : row + 1, :, :n])
    torch.testing.assert_close(passes, [plain.encoder[0].weight.grad])


def test_a_method_of_a_part_takes_that_parts_lengths():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = Codec()

        def forward(self, x, other):
            return self.part.embed(other) + x.sum()

    model = Outer()
    with lengths(model, [1, 2, 2]), lengths(model.part, N):
        y = model(torch.zeros(3, 6), X)
    torch.testing.assert_close(y, joined(Codec().embed, X, N))


def test_a_block_leaves_the_class_and_its_other_instances_as_they_were():
    class Child(Codec):
        def embed(self, x):
            return super().embed(x)

    before, parent, child = (dict(vars(Codec)), dict(vars(Child))), Codec(), Child()
    expected = parent.embed(X)
    with lengths(parent, [2, 2, 2]), lengths(child, N):
        torch.testing.assert_close(child.embed(X), joined(Codec().embed, X, N))
        assert torch.equal(Codec().embed(X), expected)
    assert (dict(vars(Codec)), dict(vars(Child))) == before


def test_forward_of_a_model_with_no_submodule_is_refused():
    model = nn.Softmax(2)
    with lengths(model, N), pytest.raises(ValueError, match=r"not model.forward\(x\)"):
        model.forward(X)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_a_method_with_its_lengths_after_the_block(reentrant):
    model, plain, x = Codec(), Codec(), X.clone().requires_grad_()
    with lengths(model, N):
        y = checkpoint(lambda x: model.predict(x), x, use_reentrant=reentrant)
    y.square().sum().backward()
    joined(plain.predict, X, N).square().sum().backward()
    torch.testing.assert_close(model.encoder[0].weight.grad, plain.encoder[0].weight.grad)


def test_a_method_that_was_looked_up_before_the_block_is_refused():
    model = Codec()
    method = model.encode
    with pytest.raises(ValueError, match="inside the block"), lengths(model, N):
        method(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(X), r"Codec.forward is attached, and got 3 rows, but no n. It got x"),
        (lambda model: model.embed(X), "Codec.encode is attached"),
        (lambda model: model.predict(X), "Codec.forward is attached"),
        (lambda model: model.decode(X[:, [0, 1, 1]]), "it has no argument n. Call it inside"),
    ],
)
def test_an_attached_model_refuses_rows_without_lengths_unless_they_are_not_required(call, message):
    model = Codec()
    attach(model, "n")
    with pytest.raises(ValueError, match=message):
        call(model)
    attach(model, "n", required=False)
    assert torch.equal(call(model), call(Codec()))


def test_one_row_needs_no_lengths_and_a_block_can_give_them():
    model = Codec()
    attach(model, "n")
    assert torch.equal(model.embed(X[:1]), Codec().embed(X[:1]))
    with lengths(model, N):
        torch.testing.assert_close(model.embed(X), joined(Codec().embed, X, N))


@pytest.mark.parametrize("source", ["n", lambda args, kwargs: args[1]])
def test_a_method_may_make_the_lengths_itself(source):
    model, plain = Codec(), Codec()
    attach(model, source)
    expected = joined(lambda x: plain.head(plain(x).sum(2)), X, N)
    torch.testing.assert_close(model.with_own_lengths(X), expected)


def test_a_function_gives_a_methods_lengths_too():
    model = Codec()
    attach(model, lambda args, kwargs: args[1])
    torch.testing.assert_close(model.embed(X, N), joined(Codec().embed, X, N))
    with pytest.raises(ValueError, match="function of attach, which raises IndexError"):
        model.encode(X)


def test_lengths_may_be_shares_of_the_padded_size():
    model, shares = Codec(), torch.tensor(N) / 8
    attach(model, "n")
    with pytest.raises(ValueError, match="Say which axis"):
        model.embed(X, shares)
    attach(model, "n", axes=2)
    torch.testing.assert_close(model.embed(X, shares), joined(Codec().embed, X, N))


def test_a_generator_is_refused():
    model = Codec()
    attach(model, "n")
    with pytest.raises(ValueError, match="is a generator"):
        model.stream(X, N)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_the_methods_of_a_copy_are_attached_and_use_its_weights(clone):
    model = Codec()
    attach(model, "n")
    twin = clone(model)
    nn.init.zeros_(model.encoder[0].weight)
    torch.testing.assert_close(twin.embed(X, N), joined(Codec().embed, X, N))


def test_methods_keep_their_signatures_and_remove_leaves_no_trace():
    model = Codec()
    scope = attach(model, "n")
    assert inspect.signature(model.embed) == inspect.signature(Codec().embed)
    scope.remove()
    assert vars(model).keys() == vars(Codec()).keys()


def test_a_codecs_encode_gives_each_recording_its_codes_alone():
    torch.manual_seed(0)
    config = hf.DacConfig(
        encoder_hidden_size=2,
        decoder_hidden_size=8,
        downsampling_ratios=[2, 2],
        n_codebooks=2,
        codebook_size=16,
        codebook_dim=2,
    )
    model, n = hf.DacModel(config).double().eval(), [41, 64, 30]
    x = padded((3, 1, 64), n)
    with lengths(model, n):
        codes = model.encode(x).audio_codes
    for row, own in enumerate(n):
        alone = model.encode(x[row : row + 1, :, :own]).audio_codes
        assert lengths_of(codes)[row] == alone.shape[2]
        assert torch.equal(codes[row : row + 1, :, : alone.shape[2]], alone)


class Trimming(Codec):
    """As in the codecs of transformers, `decode` gets the mask of the recordings."""

    def forward(self, x, mask=None):
        mask = torch.ones_like(x[:, 0]) if mask is None else mask
        return self.decode(self.encode(x, mask), mask)

    def encode(self, x, mask=None):
        return self.encoder(x)

    def decode(self, z, mask=None):
        return self.head(z.mean(2))


def test_a_method_that_gets_the_mask_of_another_tensor_goes_by_its_own_input():
    model, mask = Trimming(), torch.arange(8) < torch.tensor(N)[:, None]
    attach(model, "mask")
    expected = joined(Trimming(), X, N)
    torch.testing.assert_close(model.decode(model.encode(X, mask), mask), expected)
    torch.testing.assert_close(model(X[1:2]), expected[1:2])


def test_a_batch_in_an_array_is_refused(scope):
    model = Codec()
    with scope(model, N), pytest.raises(ValueError, match="Pass a tensor"):
        model.of_array(X.numpy(), N)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_an_attached_model_cannot_be_scripted():
    model = Codec()
    attach(model, "n")
    with pytest.raises(ValueError, match="with_lengths"):
        torch.jit.script(model)


class Centring(nn.Conv1d):
    def forward(self, x, n=None):
        return super().forward(x)

    def __call__(self, x, n=None):
        return super().__call__(x - x.mean(-1, keepdim=True), n)


class Averaging(nn.Conv1d):
    def forward(self, x, n=None):
        return super().forward(x)

    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs).mean(-1, keepdim=True)


@pytest.mark.parametrize("kind", [Centring, Averaging])
@pytest.mark.parametrize("is_attached", [False, True])
def test_a_call_method_of_the_models_own_does_not_read_the_padding(kind, is_attached):
    model, x, n = kind(2, 3, 1), torch.randn(2, 2, 9), torch.tensor([9, 4])
    alone, stock = model(x[1:, :, :4]), model(x)
    if is_attached:
        scope = attach(model, "n")
        y = model(x, n)
        scope.remove()
    else:
        with lengths(model, n):
            y = model(x)
    torch.testing.assert_close(y[1:, :, : alone.shape[-1]], alone)
    torch.testing.assert_close(model(x), stock)


def test_a_partial_method_in_an_attribute_is_attached_and_comes_back():
    model = Codec()
    model.doubled = own = functools.partial(model._pooled, gain=2)
    scope = attach(model, "n")
    for twin in model, copy.copy(model), copy.deepcopy(model):
        torch.testing.assert_close(twin.doubled(X, N), joined(Codec().by_partial, X, N))
    scope.remove()
    assert model.doubled is own


def test_a_partial_method_in_an_attribute_gets_the_lengths_of_a_block():
    model, before = Codec(), dict(vars(Codec))
    model.doubled = own = functools.partial(model._pooled, gain=2)
    with lengths(model, N):
        y = model.doubled(X)
        assert not hasattr(Codec(), "doubled")
    torch.testing.assert_close(y, joined(own, X, N))
    assert (model.doubled, dict(vars(Codec))) == (own, before)


def test_a_private_method_is_a_mere_step_of_a_call_that_needs_no_lengths():
    class Framing(Codec):
        forward = Codec.in_frames

    model = Framing()
    attach(model, "n")
    assert torch.equal(model(X[1:2]), Framing()(X[1:2]))


class Scaling(Centring):
    gain = 1

    def forward(self, x, n=None):
        return super().forward(x).amax(2) * self.gain


def test_a_shallow_copy_has_an_attachment_and_attributes_of_its_own():
    model = Scaling(2, 3, 1).double()
    wanted, scope = joined(model, X, N), attach(model, "n")
    twin = copy.copy(model)
    twin.gain = 2
    torch.testing.assert_close([model(X, N), twin(X, N)], [wanted, 2 * wanted])
    scope.remove()
    torch.testing.assert_close(twin(X, N), 2 * wanted)
