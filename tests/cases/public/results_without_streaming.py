from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


@dataclass
class Result:
    frame: np.ndarray
    boxes: list


@torch.inference_mode()
def detect(model, count):
    for number in range(count):
        frame = np.full((480, 640, 3), number % 255, dtype=np.uint8)
        yield Result(frame, model(torch.tensor(frame[0, :, 0]) / 255).tolist())


def track(model, count, stream=False):
    results = detect(model, count)
    return results if stream else list(results)


print(len(track(nn.Linear(640, 4).eval(), 160)))
