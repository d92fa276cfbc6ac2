"""Run a pretrained model once, as an input for `rfpad snapshot`.

    rfpad snapshot --output old.snapshot examples/upgrade_transformers.py wav2vec2
    pip install --upgrade transformers
    rfpad snapshot --output new.snapshot examples/upgrade_transformers.py wav2vec2
    rfpad compare old.snapshot new.snapshot

`--set MODULE.ATTRIBUTE=VALUE` changes one layer, to show what a silent change looks like.
"""

import argparse
import ast

import torch
import transformers


def load(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """A model, and a seeded input: one image, or 10 s of sound."""
    torch.manual_seed(0)  # wav2vec2 has a weight that its checkpoint lacks.
    noise = torch.Generator().manual_seed(0)
    if name == "resnet":
        model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
        return model, torch.randn(1, 3, 224, 224, generator=noise)
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return model, torch.randn(1, 160_000, generator=noise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet", "wav2vec2"])
    parser.add_argument("--set", metavar="MODULE.ATTRIBUTE=VALUE")
    args = parser.parse_args()
    model, x = load(args.model)
    if args.set:
        path, _, value = args.set.partition("=")
        module, _, attribute = path.rpartition(".")
        setattr(model.get_submodule(module), attribute, ast.literal_eval(value))
    with torch.no_grad():
        model(x)


if __name__ == "__main__":
    main()
