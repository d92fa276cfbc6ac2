"""How an architecture of the survey is built, fed and called."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers as hf

BATCHES = 5
ROWS = 3
VOCABULARY = 40


@dataclass(frozen=True)
class Batch:
    """A padded batch. Its padding is noise, so that no leak hides behind zeros."""

    x: torch.Tensor
    n: torch.Tensor  # [batch], or [batch, 2] for images
    axes: tuple[int, ...]
    side: str
    masks: dict[str, torch.Tensor]  # Keyword arguments of shape [batch, *ragged sizes]
    others: dict[str, torch.Tensor]  # Keyword arguments with a row for each input and no padding

    @property
    def kwargs(self):
        return self.masks | self.others

    def alone(self, row):
        """The input and the keyword arguments of one row, cropped, as a batch of one."""
        x, masks = self.x[row : row + 1], {k: v[row : row + 1] for k, v in self.masks.items()}
        for i, size in enumerate(self.n[row].reshape(-1).tolist()):
            x = crop(x, self.axes[i], size, self.side)
            masks = {k: crop(v, i + 1, size, self.side) for k, v in masks.items()}
        others = {k: v[row : row + 1] for k, v in self.others.items()}
        return x.clone(), masks | others


def crop(x, axis, size, side):
    return x.narrow(axis, 0 if side == "right" else x.shape[axis] - size, size)


@dataclass(frozen=True)
class Input:
    """The shape of one input, with None for each ragged axis, and the range of those sizes."""

    shape: tuple[int | None, ...]
    shortest: int
    longest: int
    tokens: bool = False
    multiple: int = 1  # For a model that rejects other sizes


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str
    input: Input
    config: dict
    model: str = ""  # The class in transformers, if it is not f"{name}Model"
    mask: str = ""  # The argument that takes a mask, if one is passed
    side: str = "right"
    dtype: torch.dtype = torch.float64
    options: dict = field(default_factory=dict)  # Constant keyword arguments of each call
    decoder: bool = False  # Whether it is given `decoder_input_ids`
    adjust: Callable | None = None  # Changes the random weights, in place

    @property
    def tolerance(self):
        """Relative to a tensor's largest value. Many float64 models use float32 for some steps."""
        return 1e-6 if self.dtype == torch.float64 else 1e-4

    def build(self):
        """The model in eval mode. Each call gives the same weights."""
        kind = getattr(hf, self.model or f"{self.name}Model")
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            model = kind(kind.config_class(**copy.deepcopy(self.config)))
            randomize(model)
            if self.adjust:
                self.adjust(model)
            self._calibrate(model.to(self.dtype).eval())
        return model.eval()

    def _calibrate(self, model):
        """Take the running statistics from a batch, or a deep network would forget its input."""
        kinds = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d)
        norms = {each: each.momentum for each in model.modules() if isinstance(each, kinds)}
        for norm in norms:
            norm.train().momentum = 1.0
        if norms:
            self.call(model, self.batch(seed=100, rows=8))
        for norm, momentum in norms.items():
            norm.momentum = momentum

    def batches(self):
        return [self.batch(seed) for seed in range(BATCHES)]

    def batch(self, seed, rows=ROWS):
        """A batch in which no two rows have the same size on a ragged axis."""
        random = torch.Generator().manual_seed(seed)
        spec = self.input
        axes = tuple(i + 1 for i, size in enumerate(spec.shape) if size is None)
        choices = torch.arange(spec.shortest, spec.longest + 1, spec.multiple)
        picks = [choices[torch.randperm(len(choices), generator=random)[:rows]] for _ in axes]
        n = torch.stack(picks, 1)
        longest = iter(n.amax(0).tolist())
        shape = [rows, *(next(longest) if size is None else size for size in spec.shape)]
        if spec.tokens:
            x = torch.randint(4, VOCABULARY, shape, generator=random)
        else:
            x = torch.randn(shape, generator=random, dtype=self.dtype)
        masks = {self.mask: mask_of(n, self.side).long()} if self.mask else {}
        others = {}
        if self.decoder:
            others["decoder_input_ids"] = torch.randint(4, VOCABULARY, (rows, 4), generator=random)
        return Batch(x, n.squeeze(1), axes, self.side, masks, others)

    def call(self, model, batch):
        """Call the model on the padded batch."""
        return model(batch.x.clone(), **batch.kwargs, **self.options)

    def alone(self, model, batch):
        """The model's result for each row alone."""
        rows = [batch.alone(row) for row in range(len(batch.x))]
        return [model(x, **kwargs, **self.options) for x, kwargs in rows]


def mask_of(n, side):
    mask = torch.ones(len(n), dtype=torch.bool)
    for sizes in n.T:
        real = torch.arange(sizes.max()) < sizes[:, None]
        real = real if side == "right" else real.flip(1)
        mask = mask[..., None] & real.view(len(n), *[1] * (mask.dim() - 1), -1)
    return mask


def randomize(model):
    """Give every weight a value that matters: the stock ones are zeros, ones or tiny."""
    for name, weight in model.named_parameters():
        if sum(size > 1 for size in weight.shape) > 1:
            weight.normal_(0, (weight[0].numel() if len(weight) > 1 else 16) ** -0.5)
        elif name.endswith(("bias", "beta")):
            weight.normal_(0, 0.2)
        elif name.endswith("weight") and weight.dim() > 1 and len(weight) == 1:
            weight.normal_(0, weight.numel() ** -0.5)
        else:
            weight.uniform_(0.6, 1.4)
    for name, buffer in model.named_buffers():
        if name.endswith("running_var"):
            buffer.uniform_(0.5, 1.5)
        elif name.endswith("running_mean"):
            buffer.normal_(0, 0.2)
        elif name.endswith((".embed", ".embed_sum")):  # A codec's codebook
            buffer.normal_(0, 0.5)
