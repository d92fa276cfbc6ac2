"""Times a compiled `with_lengths` model against the compiled stock model, on one padded batch.

    python -m benchmarks.deployment [wav2vec2] [resnet] [--dynamic] [--train]

The stock model gets no mask, so it does the least work that it can, and gives wrong results.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import rfpad.torch
from benchmarks.measure import Spread, in_turns


def wav2vec2() -> tuple[nn.Module, Tensor, Tensor]:
    """wav2vec2-base, on four recordings of 1.5 to 3 seconds."""
    config = transformers.Wav2Vec2Config(layerdrop=0.0, apply_spec_augment=False)
    n = torch.tensor([48000, 41003, 33517, 24000])
    return transformers.Wav2Vec2ForCTC(config), torch.randn(4, 48000), n


def resnet() -> tuple[nn.Module, Tensor, Tensor]:
    """ResNet-50, on four images of up to 224 by 224 pixels."""
    n = torch.tensor([[224, 171], [150, 224], [199, 203], [224, 224]])
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig())
    return model, torch.randn(4, 3, 224, 224), n


WORKLOADS = {"wav2vec2": wav2vec2, "resnet": resnet}


def compare(name: str, options: argparse.Namespace) -> str:
    torch.manual_seed(0)
    model, x, n = WORKLOADS[name]()
    module = rfpad.torch.with_lengths(model.train(options.train), x)
    stock, ours = (
        torch.compile(each, fullgraph=True, dynamic=options.dynamic) for each in (model, module)
    )

    def step(run: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: run().logits.sum().backward() if options.train else run()

    steps = {"stock": step(lambda: stock(x)), "with_lengths": step(lambda: ours(x, n)[0])}
    with torch.set_grad_enabled(options.train):
        for each in [*steps.values()] * 2:
            each()
        if not options.train:
            alone = model(x[(slice(1, 2), ..., *map(slice, n[1].reshape(-1)))]).logits
            found = ours(x, n)[0].logits[1:2, : alone.shape[1]]
            torch.testing.assert_close(
                found, alone, rtol=1e-3, atol=1e-3 * alone.abs().max().item()
            )
        clock = time.process_time if options.cpu_time else time.perf_counter
        times = in_turns(steps, options.rounds, 0, clock)
    ratio = Spread.of_ratios(times["with_lengths"], times["stock"])
    stock_time, our_time = (1000 * Spread.of(each).median for each in times.values())
    return (
        f"{name}: stock {stock_time:.0f} ms, with_lengths {our_time:.0f} ms, "
        f"ratio {ratio.median:.2f} (quartiles {ratio.low:.2f} to {ratio.high:.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deployment")
    parser.add_argument("names", nargs="*", metavar="MODEL", help=" or ".join(WORKLOADS))
    parser.add_argument("--dynamic", action="store_true", help="compile for any size")
    parser.add_argument("--train", action="store_true", help="time forward and backward")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown model {min(unknown)}. Choose {' or '.join(WORKLOADS)}.")
    print(f"torch {torch.__version__}, threads: {torch.get_num_threads()}")
    for name in options.names or WORKLOADS:
        print(compare(name, options), flush=True)


if __name__ == "__main__":
    main()
