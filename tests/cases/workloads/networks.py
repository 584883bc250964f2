"""Four steps of a well-known network on a GPU: `networks.py NAME [ROOM]`.

Between them, these use cuDNN's convolutions, recurrent layers and attention, cuFFT and cuSOLVER.
ROOM caps the bytes that the allocator may reserve.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


def vision(name, batch, size=224, layout=torch.contiguous_format, **options):
    import torchvision

    model = torchvision.models.get_model(name, **options).to(memory_format=layout)
    images = torch.randn(batch, 3, size, size).to(memory_format=layout)
    return model, lambda: model(images)


def language(kind, batch, length, is_padded=False, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
    head = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}
    model = getattr(transformers, head.get(kind, "AutoModelForCausalLM")).from_config(config)
    tokens = torch.randint(1000, (batch, length))
    mask = torch.ones(batch, length, dtype=torch.long, device="cpu")
    mask[0, length // 2 :] = 0
    mask = mask.cuda() if is_padded else None
    return model, lambda: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


class UNet(nn.Module):
    def __init__(self, dims, widths):
        super().__init__()
        conv, up, norm = (
            getattr(nn, f"{k}{dims}d") for k in ("Conv", "ConvTranspose", "BatchNorm")
        )

        def block(a, b):
            layers = [(conv(c, b, 3, padding=1), norm(b), nn.ReLU(True)) for c in (a, b)]
            return nn.Sequential(*layers[0], *layers[1])

        self.pool = getattr(nn, f"MaxPool{dims}d")(2)
        self.down = nn.ModuleList(map(block, (1, *widths), widths))
        self.grow = nn.ModuleList(up(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * w, w) for w in widths[-2::-1])

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.down[-1](x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return x


class Spectral(nn.Module):
    """A layer of a Fourier neural operator."""

    def __init__(self, width, size):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width, size, size // 2 + 1))

    def forward(self, x):
        return F.gelu(torch.fft.irfft2(torch.fft.rfft2(x) * self.gain))


class Whitening(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        values, vectors = torch.linalg.eigh(x.T @ x / len(x))
        return x @ vectors * values.abs().rsqrt()


def plain(make, *shape):
    model, batch = make(), torch.randn(shape)
    return model, lambda: model(batch)


def dilated():
    layers = [nn.Conv1d(128, 128, 3, padding=2**n, dilation=2**n) for n in range(10)]
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))


LLAMA = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
BF16, FP16 = torch.bfloat16, torch.float16
# How each is built, and its autocast type. One that is named "-inference" does not train.
NETWORKS = {
    "resnet50": (partial(vision, "resnet50", 64), None),
    "resnet50-amp": (partial(vision, "resnet50", 128), FP16),
    "resnet50-channels-last": (partial(vision, "resnet50", 128, 224, torch.channels_last), BF16),
    "resnet50-inference": (partial(vision, "resnet50", 256), None),
    "resnet18": (partial(vision, "resnet18", 32), None),
    "vgg16": (partial(vision, "vgg16", 32), None),
    "mobilenet": (partial(vision, "mobilenet_v2", 64), None),
    "convnext": (partial(vision, "convnext_tiny", 64), BF16),
    "deeplab": (partial(vision, "deeplabv3_resnet50", 4, 512, weights_backbone=None), None),
    "vit": (partial(vision, "vit_b_16", 64), BF16),
    "unet": (partial(plain, partial(UNet, 2, (64, 128, 256, 512)), 4, 1, 512, 512), None),
    "unet-inference": (partial(plain, partial(UNet, 2, (64, 128, 256)), 1, 1, 2048, 2048), FP16),
    "unet3d": (partial(plain, partial(UNet, 3, (32, 64, 128)), 2, 1, 128, 128, 128), FP16),
    "dilated": (partial(plain, dilated, 16, 128, 16000), None),
    "lstm": (partial(plain, partial(nn.LSTM, 512, 1024, 3), 400, 64, 512), None),
    "lstm-inference": (partial(plain, partial(nn.LSTM, 256, 512, 2), 1000, 256, 256), None),
    "gru": (partial(plain, partial(nn.GRU, 256, 512, 2, bidirectional=True), 500, 64, 256), FP16),
    "gpt2": (partial(language, "gpt2", 4, 1024), BF16),
    "llama": (partial(language, "llama", 4, 2048, **LLAMA), BF16),
    "llama-padded": (partial(language, "llama", 4, 2048, True, **LLAMA), BF16),
    "bert": (partial(language, "bert", 16, 512, True), FP16),
    "t5": (partial(language, "t5", 8, 512, True, decoder_start_token_id=0), None),
    "fourier": (
        partial(
            plain, lambda: nn.Sequential(*(Spectral(32, 250) for _ in "1234")), 32, 32, 250, 250
        ),
        None,
    ),
    "whitening": (partial(plain, partial(Whitening, 2048, 2048), 16384, 2048), None),
}


def run(name, steps=4):
    build, precision = NETWORKS[name]
    with torch.device("cuda"):
        model, forward = build()
    trains = not name.endswith("-inference")
    model.train(trains)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for _ in range(steps):
        with torch.set_grad_enabled(trains), torch.autocast("cuda", precision, bool(precision)):
            output = forward()
        if trains:
            output = output["out"] if isinstance(output, dict) else output
            output = (output[0] if isinstance(output, tuple) else output).mean()
            output.backward()
            optimizer.step()
            optimizer.zero_grad()
        del output


if __name__ == "__main__":
    for room in sys.argv[2:]:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(int(room) / total)
    run(sys.argv[1])
